"""Which of a block's objects one worker moves, and where their bytes lie in its slots."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import chain, pairwise
from typing import NamedTuple

from vllm_ascend_kv.memory.layout import CacheGroup, Layer
from vllm_ascend_kv.memory.plan import Plan, concatenated
from vllm_ascend_kv.store.host import HostTier
from vllm_ascend_kv.store.jobs import PoolBlock
from vllm_ascend_kv.store.loading import TensorLoad
from vllm_ascend_kv.store.pool.objects import CHECKSUM_BYTES, ObjectCatalog, ObjectPlace
from vllm_ascend_kv.store.pool.pages import Place, StoredTensor, as_fetched, packings, stored_tensors


class PoolObject(NamedTuple):
    """One object to fetch or publish, with the plans that pack it from its slot. `size` includes the checksum."""

    name: str
    size: int
    slot: int
    packing: list[Plan]

    @property
    def offset(self) -> int | None:
        """Where in its slot the object lies, if all but its checksum lies there as it is."""
        plan = self.packing[0]
        is_one_run = len(plan) == plan.runs_per_entry == 1 and plan.nbytes == self.size - CHECKSUM_BYTES
        return int(plan.source[0]) if is_one_run else None


class RankShare:
    """One rank's part in the objects of a catalog. Any thread may use it."""

    def __init__(self, catalog: ObjectCatalog, host: HostTier) -> None:
        self._catalog, self._host = catalog, host
        self._packings = cache(self._packings_of)
        # Each layer's tensors, as they lie in the slot of a saved block and of a fetched one.
        self._saved = {name: self._tensors(layer) for name, layer in host.saved_layers.items()}
        self._fetched: dict[str, list[StoredTensor]] = {}
        self.fetched_loads: dict[str, list[TensorLoad]] = {}
        for group in range(len(catalog.groups)):
            self._lay_out_fetched(group)

    def _tensors(self, layer: Layer) -> list[StoredTensor]:
        return list(stored_tensors(layer, self._catalog.groups[layer.group], self._catalog.page_sizes[layer.group]))

    def _lay_out_fetched(self, group: int) -> None:
        layers = {name: self._tensors(layer) for name, layer in self._host.layers.items() if layer.group == group}
        in_slot = iter(as_fetched(list(chain(*layers.values()))))
        for name, on_device in layers.items():
            self._fetched[name] = [next(in_slot) for _ in on_device]
            self.fetched_loads[name] = list(
                map(partial(_load, self._catalog.groups[group]), self._fetched[name], on_device)
            )

    def objects(self, item: PoolBlock, writing: bool) -> Iterator[PoolObject]:
        """Every tier gets the objects of which it holds any part, and one tier writes each."""
        memory, pages = self._host.memory, item.key.pages
        if not memory.writes(item.slot):
            return
        for index, (section, cuts) in enumerate(zip(self._catalog.sections[item.key.group], item.cuts, strict=True)):
            for first, stop in pairwise(cuts):
                size = section.offsets[stop] - section.offsets[first] + CHECKSUM_BYTES
                for (page, head), plans in self._packings(item.is_fetched, item.key.group, index, first, stop).items():
                    if not writing or section.writer(ObjectPlace(first, page, head), pages[page]) in memory.ranks:
                        yield PoolObject(section.name(pages[page], head, first, stop), size, item.slot, plans)

    def _packings_of(self, is_fetched: bool, group: int, index: int, first: int, stop: int) -> dict[Place, list[Plan]]:
        """This rank's share of the layers `first` to `stop`, in the section numbered `index` of a cache group."""
        section, tensors = self._catalog.sections[group][index], self._fetched if is_fetched else self._saved
        layers = []
        for name, offset in zip(section.layers[first:stop], section.offsets[first:stop], strict=True):
            own = [tensor for tensor in tensors.get(name, ()) if tensor.sharding == section.sharding]
            layers.append((offset - section.offsets[first], own))
        return packings(layers)


def _load(group: CacheGroup, fetched: StoredTensor, on_device: StoredTensor) -> TensorLoad:
    packing = concatenated(
        [on_device.packing(on_device.held[place], address) for place, address in fetched.held.items()]
    )
    return TensorLoad(packing.reversed(), group.kernel_blocks(on_device.view) * on_device.view.block_stride)
