"""The pool's objects. Each holds one KV head of one page, for a run of layers, whatever the writer's TP and layout.

A recurrent state is cut into slices that count as heads. docs/store.md describes the format.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import NamedTuple
from urllib.parse import quote

import xxhash

from vllm_ascend_kv.memory.layout import CacheGroup, Layout
from vllm_ascend_kv.store.jobs import Cuts
from vllm_ascend_kv.store.keys import BlockKey, canonical, in_model_order
from vllm_ascend_kv.store.pool.pages import Sharding, StoredTensor, stored_tensors

KEY_PREFIX = "ascend-kv/1/"
CHECKSUM_BYTES = 8


def model_prefix(weights_id: str) -> str:
    return f"{KEY_PREFIX}{quote(weights_id, safe='')}/"


def checksum(name: str, payload: memoryview) -> bytes:
    digest = xxhash.xxh3_64(name.encode())
    digest.update(payload)
    return digest.digest()


class ObjectPlace(NamedTuple):
    """Which of a block's objects in one section, for the layers from `first` on."""

    first: int
    page: int
    head: int


@dataclass(frozen=True)
class Section:
    """The tensors of one cache group that are cut into heads alike. Most models have just one."""

    prefix: str
    sharding: Sharding
    layers: tuple[str, ...]
    offsets: tuple[int, ...]  # Where each layer would begin in an object of them all, and where that would end.
    cuts: tuple[int, ...]  # Where this engine's pipeline stages begin and end.
    holders: Mapping[ObjectPlace, Sequence[int]]  # The ranks of this engine that have all of an object.

    def name(self, page: bytes, head: int, first: int, stop: int) -> str:
        return f"{self.prefix}{page.hex()}/{head}/{first}-{stop}"

    def names(self, key: BlockKey, cuts: Sequence[int]) -> Iterator[str]:
        objects = product(key.pages, pairwise(cuts), range(self.sharding.parts))
        return (self.name(page, head, *layers) for page, layers, head in objects)

    def writer(self, place: ObjectPlace, page: bytes) -> int:
        """Of the ranks that could write an object, its key picks one."""
        return self.holders[place][page[0] % len(self.holders[place])]


class ObjectCatalog:
    """Names the objects of one engine. It never changes, so any thread may use it.

    `layouts` has each rank's, in the order of the pipeline.
    """

    def __init__(
        self, fingerprint: Mapping[str, str], layouts: Mapping[int, Layout], page_sizes: Sequence[int]
    ) -> None:
        self.page_sizes = page_sizes
        self.groups = next(iter(layouts.values())).groups
        members: dict[tuple[int, Sharding], _ByRank] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
        for rank, layout in layouts.items():
            for layer in sorted(layout.layers, key=lambda layer: in_model_order(layer.name)):
                for tensor in stored_tensors(layer, self.groups[layer.group], page_sizes[layer.group]):
                    members[layer.group, tensor.sharding][rank][layer.name].append(tensor)
        self.sections: list[list[Section]] = [[] for _ in self.groups]
        for (group, sharding), by_rank in sorted(members.items()):
            section = _section(fingerprint, self.groups[group], page_sizes[group], sharding, by_rank)
            self.sections[group].append(section)

    def own_cuts(self, group: int) -> Cuts:
        return tuple(section.cuts for section in self.sections[group])

    def names(self, key: BlockKey, cuts: Cuts) -> list[str]:
        """Every object that a hit on this block needs."""
        sections = zip(self.sections[key.group], cuts, strict=True)
        return [name for section, section_cuts in sections for name in section.names(key, section_cuts)]


_ByRank = dict[int, dict[str, list[StoredTensor]]]  # A section's tensors, by rank and layer.


def _section(
    fingerprint: Mapping[str, str], group: CacheGroup, page_size: int, sharding: Sharding, by_rank: _ByRank
) -> Section:
    shapes: dict[str, list[tuple[str, int, int]]] = {}
    cuts = {0}
    holders: dict[ObjectPlace, list[int]] = defaultdict(list)
    for rank, layers in by_rank.items():
        for name, tensors in layers.items():
            shapes.setdefault(name, [tensor.shape for tensor in tensors])
        cuts.add(len(shapes))
        first = list(shapes).index(next(iter(layers)))
        held = (set(tensor.held) for tensors in layers.values() for tensor in tensors)
        for page, head in set.intersection(*held):
            holders[ObjectPlace(first, page, head)].append(rank)
    reach = "state" if group.recurrent else group.reach
    heads = sharding.heads if sharding.token_shards == 1 else sharding
    identity = hashlib.sha256(canonical([fingerprint, page_size, reach, heads, list(shapes.items())]))
    sizes = (sum(rows * row_bytes for _, rows, row_bytes in tensors) for tensors in shapes.values())
    prefix = f"{model_prefix(fingerprint['weights'])}{identity.hexdigest()[:24]}/"
    offsets = tuple(accumulate(sizes, initial=0))
    return Section(prefix, sharding, tuple(shapes), offsets, tuple(sorted(cuts)), dict(holders))
