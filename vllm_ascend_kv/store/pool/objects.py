"""The pool's objects. Each holds one KV head of one block, for a run of layers, whatever the writer's TP and layout."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from urllib.parse import quote

import xxhash

from vllm_ascend_kv.memory.layout import CacheGroup, Layer, Layout
from vllm_ascend_kv.memory.plan import Plan, Repeat, concatenated, strided_plan
from vllm_ascend_kv.store.host import SlotPart
from vllm_ascend_kv.store.jobs import Cuts
from vllm_ascend_kv.store.keys import BlockKey, canonical

KEY_PREFIX = "ascend-kv/1/"
CHECKSUM_BYTES = 8


def model_prefix(weights_id: str) -> str:
    return f"{KEY_PREFIX}{quote(weights_id, safe='')}/"


def checksum(name: str, payload: memoryview) -> bytes:
    digest = xxhash.xxh3_64(name.encode())
    digest.update(payload)
    return digest.digest()


@dataclass(frozen=True)
class Section:
    """The layers of one cache group that have the same number of KV heads. Most models have just one."""

    prefix: str
    heads: int
    layers: tuple[str, ...]
    offsets: tuple[int, ...]  # Where each layer would begin in an object of them all, and where that would end.
    cuts: tuple[int, ...]  # Where this engine's pipeline stages begin and end.

    def name(self, key: BlockKey, head: int, first: int, stop: int) -> str:
        return f"{self.prefix}{key.digest.hex()}/{head}/{first}-{stop}"

    def names(self, key: BlockKey, cuts: Sequence[int]) -> Iterator[str]:
        return (self.name(key, head, first, stop) for first, stop in pairwise(cuts) for head in range(self.heads))


class ObjectCatalog:
    """Names the objects of one engine. It never changes, so any thread may use it.

    `layouts` has each rank's, in the order of the pipeline.
    """

    def __init__(self, fingerprint: Mapping[str, str], layouts: Sequence[Layout]) -> None:
        members: dict[tuple[int, int], dict[str, Layer]] = defaultdict(dict)
        cuts: dict[tuple[int, int], set[int]] = defaultdict(lambda: {0})
        for layout in layouts:
            for layer in sorted(layout.layers, key=lambda layer: in_model_order(layer.name)):
                members[layer.group, total_heads(layer)].setdefault(layer.name, layer)
            for section, layers in members.items():
                cuts[section].add(len(layers))
        self.sections: list[list[Section]] = [[] for _ in layouts[0].groups]
        for (group, heads), layers in sorted(members.items()):
            section_cuts = tuple(sorted(cuts[group, heads]))
            self.sections[group].append(_section(fingerprint, layouts[0].groups[group], heads, layers, section_cuts))

    def own_cuts(self, group: int) -> Cuts:
        return tuple(section.cuts for section in self.sections[group])

    def names(self, key: BlockKey, cuts: Cuts) -> list[str]:
        """Every object that a hit on this block needs."""
        sections = zip(self.sections[key.group], cuts, strict=True)
        return [name for section, section_cuts in sections for name in section.names(key, section_cuts)]


def in_model_order(name: str) -> list[str]:
    """A sort key for layer names that puts layer 2 before layer 10."""
    return [part.zfill(9) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def total_heads(layer: Layer) -> int:
    return layer.views[0].heads.count * layer.shards


def _section(
    fingerprint: Mapping[str, str], group: CacheGroup, heads: int, layers: dict[str, Layer], cuts: tuple[int, ...]
) -> Section:
    shapes = {
        name: [
            (view.encoding, group.block_size // view.tokens * view.rows.count, view.tiles.count * view.width)
            for view in layer.views
        ]
        for name, layer in layers.items()
    }
    identity = hashlib.sha256(canonical([fingerprint, group.block_size, group.reach, heads, list(shapes.items())]))
    sizes = (sum(rows * row_bytes for _, rows, row_bytes in tensors) for tensors in shapes.values())
    prefix = f"{model_prefix(fingerprint['weights'])}{identity.hexdigest()[:24]}/"
    return Section(prefix, heads, tuple(layers), tuple(accumulate(sizes, initial=0)), cuts)


def packing(section: Section, first: int, stop: int, parts: Mapping[str, Sequence[SlotPart]], head: int) -> list[Plan]:
    """The plans that copy one head from a slot at address 0 to the object of layers `first` to `stop` at address 0.

    `head` counts from this rank's first. Layers that are not in `parts` are left out.
    """
    alike: dict[tuple[int, tuple[Repeat, ...]], list[Plan]] = defaultdict(list)
    for position in range(first, stop):
        target = section.offsets[position] - section.offsets[first]
        for part in parts.get(section.layers[position], ()):
            blocks, rows, heads, tiles = part.axes
            row_bytes = tiles.count * part.width
            repeats = (
                Repeat(blocks.count, blocks.stride, rows.count * row_bytes),
                Repeat(rows.count, rows.stride, row_bytes),
                Repeat(tiles.count, tiles.stride, part.width),
            )
            plan = strided_plan(part.offset + head * heads.stride, target, part.width, repeats)
            alike[int(plan.length[0]), plan.repeats].append(plan)
            target += plan.nbytes
    return [concatenated(plans).merged() for plans in alike.values()]
