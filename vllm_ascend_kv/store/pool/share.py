"""Which of a block's objects one worker moves, and where their bytes lie in its slots."""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from vllm_ascend_kv.memory.plan import Plan
from vllm_ascend_kv.store.host import HostTier
from vllm_ascend_kv.store.jobs import PoolBlock
from vllm_ascend_kv.store.pool.objects import CHECKSUM_BYTES, ObjectCatalog, ObjectPlace
from vllm_ascend_kv.store.pool.pages import packings, stored_tensors


class PoolObject(NamedTuple):
    """One object to fetch or publish, with the plans that pack it from its slot. `size` includes the checksum."""

    name: str
    size: int
    slot: int
    packing: list[Plan]


class RankShare:
    """One rank's part in the objects of a catalog. Any thread may use it."""

    def __init__(self, catalog: ObjectCatalog, host: HostTier) -> None:
        self._catalog, self._host = catalog, host
        self._packings = cache(self._packings_of)

    def objects(self, item: PoolBlock, writing: bool) -> Iterator[PoolObject]:
        """Every tier gets the objects of which it holds any part, and one tier writes each."""
        memory, pages = self._host.memory, item.key.pages
        if not memory.writes(item.slot):
            return
        for index, (section, cuts) in enumerate(zip(self._catalog.sections[item.key.group], item.cuts, strict=True)):
            for first, stop in pairwise(cuts):
                size = section.offsets[stop] - section.offsets[first] + CHECKSUM_BYTES
                for (page, head), plans in self._packings(item.key.group, index, first, stop).items():
                    if not writing or section.writer(ObjectPlace(first, page, head), pages[page]) in memory.ranks:
                        yield PoolObject(section.name(pages[page], head, first, stop), size, item.slot, plans)

    def _packings_of(self, group: int, index: int, first: int, stop: int) -> dict[tuple[int, int], list[Plan]]:
        """This rank's share of the layers `first` to `stop`, in the section numbered `index` of a cache group."""
        section, layers = self._catalog.sections[group][index], []
        for name, offset in zip(section.layers[first:stop], section.offsets[first:stop], strict=True):
            if layer := self._host.layers.get(name):
                tensors = stored_tensors(layer, self._catalog.groups[group], self._catalog.page_sizes[group])
                own = [tensor for tensor in tensors if tensor.sharding == section.sharding]
                layers.append((offset - section.offsets[first], own))
        return packings(layers)
