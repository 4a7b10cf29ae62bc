"""How a rank's cache tensors are cut into the pages and heads that the pool stores.

The cuts depend on the model and not on its parallelism, so that engines of unequal TP or context parallelism meet in
the same objects.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd, lcm, prod
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from vllm_ascend_kv.memory.cutting import joined
from vllm_ascend_kv.memory.layout import Axis, CacheGroup, Layer, Layout, TensorView
from vllm_ascend_kv.memory.plan import Plan, Repeat, strided_plan

STATE_SLICES = 16  # A recurrent state is cut into this many, if it can be, so that any TP up to that holds whole ones.

Place = tuple[int, int]  # A page of a block, and a head.


class Sharding(NamedTuple):
    """The objects into which a page of a tensor is cut: one for each head, counted over all ranks.

    Where context parallelism takes turns within a page, no rank has a whole head. Each shard of its tokens is then an
    object, and counts as a head.
    """

    heads: int
    token_shards: int = 1
    interleave: int = 0

    @property
    def parts(self) -> int:
        return self.heads * self.token_shards


@dataclass(frozen=True)
class StoredTensor:
    """One rank's share of one tensor, as the pool sees it."""

    view: TensorView
    sharding: Sharding
    kernel_blocks: int  # In one object.
    held: dict[Place, int]  # For each object of a block that this rank has, its address in block 0.

    @property
    def shape(self) -> tuple[str, int, int]:
        """The encoding, the rows and the bytes in a row of one object."""
        return self.view.encoding, self.kernel_blocks * self.view.rows.count, self.view.tiles.count * self.view.width

    @property
    def nbytes(self) -> int:
        """In one object."""
        return prod(self.shape[1:])

    def packing(self, address: int, target: int) -> Plan:
        """The plan that copies one of the `held` addresses to `target`, in an object's order."""
        view, row_bytes = self.view, self.shape[2]
        repeats = (
            Repeat(self.kernel_blocks, view.block_stride, view.rows.count * row_bytes),
            Repeat(view.rows.count, view.rows.stride, row_bytes),
            Repeat(view.tiles.count, view.tiles.stride, view.width),
        )
        return strided_plan(address, target, view.width, repeats)

    def packed(self, held: dict[Place, int]) -> "StoredTensor":
        """The tensor as it lies at those addresses, in an object's order."""
        view, row_bytes = self.view, self.shape[2]
        rows, tiles = Axis(view.rows.count, row_bytes), Axis(view.tiles.count, view.width)
        dense = replace(view, block_stride=rows.count * row_bytes, rows=rows, tiles=tiles)
        return StoredTensor(dense, self.sharding, self.kernel_blocks, held)


def page_sizes(layouts: Sequence[Layout], has_snapshots: bool) -> list[int]:
    """For each cache group, the tokens in a page. A state's page is only the step in which its key is hashed."""
    groups = layouts[0].groups
    sizes = {}
    for index, group in enumerate(groups):
        if not group.recurrent:
            layers = (layer for layout in layouts for layer in layout.layers if layer.group == index)
            sizes[index] = _page_size(group, [view for layer in layers for view in layer.views], has_snapshots)
    return [sizes.get(index) or gcd(group.block_size, *sizes.values()) for index, group in enumerate(groups)]


def _page_size(group: CacheGroup, views: list[TensorView], has_snapshots: bool) -> int:
    """What a block would hold without context parallelism, if the ranks have whole such pages.

    Beside recurrent state, vLLM enlarges blocks by a factor that depends on TP. There a page is the kernel's block.
    """
    shards = max((view.token_shard.count for view in views), default=1)
    smallest = lcm(*(view.tokens for view in views)) if has_snapshots and views else group.block_size // shards

    def fits(size: int, view: TensorView) -> bool:
        shard = view.token_shard
        if shard.count == 1 or shard.interleave % size == 0:
            return size % view.tokens == 0
        return size % (shard.count * lcm(view.tokens, shard.interleave)) == 0

    sizes = (size for size in (smallest, smallest * shards) if all(fits(size, view) for view in views))
    return next(sizes, group.block_size)


def stored_tensors(layer: Layer, group: CacheGroup, page_size: int) -> Iterator[StoredTensor]:
    views = _sliced(layer) if group.recurrent and layer.segments else layer.views
    for view in views:
        heads, shard = view.heads.count, view.token_shard
        sharding = Sharding(heads * layer.shards // view.copies)
        if shard.count > 1 and shard.interleave % page_size:
            sharding = Sharding(sharding.heads, shard.count, shard.interleave)
        pages = 1 if group.recurrent else group.block_size // page_size
        kernel_blocks = max(1, page_size // sharding.token_shards // view.tokens)
        own_pages, turn = np.arange(pages), shard.index
        if sharding.token_shards == 1:  # The ranks take turns by whole pages, if at all.
            own_pages, turn = shard.among(own_pages * page_size) // page_size, 0
        first_head, held = layer.shard // view.copies * heads, {}
        for (number, page), head in product(enumerate(own_pages.tolist()), range(heads)):
            offset = number * kernel_blocks * view.block_stride + head * view.heads.stride
            held[page, (first_head + head) * sharding.token_shards + turn] = view.address + offset
        yield StoredTensor(view, sharding, kernel_blocks, held)


def _sliced(layer: Layer) -> Iterator[TensorView]:
    """A state's segments, with equally many slices for heads. One that every rank has whole stays whole."""
    totals = [view.heads.count * layer.shards // view.copies for view in layer.segments]
    slices = lcm(gcd(STATE_SLICES, *(total for total in totals if total > 1)), layer.shards) // layer.shards
    for view, total in zip(layer.segments, totals, strict=True):
        if total == 1:
            yield view
        else:
            inner = Axis(view.heads.count // slices, view.heads.stride)
            yield replace(view, heads=Axis(slices, inner.count * inner.stride), tiles=inner)


def as_fetched(tensors: Sequence[StoredTensor]) -> list[StoredTensor]:
    """One cache group's tensors, in model order, as they lie in the slot of a fetched block.

    That is object after object, each without its checksum and without what this rank does not hold.
    """
    objects: dict[tuple[Sharding, Place], list[int]] = defaultdict(list)
    for number, tensor in enumerate(tensors):
        for place in tensor.held:
            objects[tensor.sharding, place].append(number)
    held: list[dict[Place, int]] = [{} for _ in tensors]
    offset = 0
    for (_, place), numbers in objects.items():
        for number in numbers:
            held[number][place] = offset
            offset += tensors[number].nbytes
    return [tensor.packed(addresses) for tensor, addresses in zip(tensors, held, strict=True)]


def packings(layers: Iterable[tuple[int, Sequence[StoredTensor]]]) -> dict[Place, list[Plan]]:
    """For each page and head, the plans that copy what this rank has of it from block 0 to an object at address 0.

    `layers` has each layer's offset in the object, and its tensors.
    """
    alike: dict[Place, list[Plan]] = defaultdict(list)
    for target, tensors in layers:
        for tensor in tensors:
            for place, address in tensor.held.items():
                alike[place].append(tensor.packing(address, target))
            target += tensor.nbytes
    return {place: [plan.merged() for plan in joined(plans)] for place, plans in alike.items()}
