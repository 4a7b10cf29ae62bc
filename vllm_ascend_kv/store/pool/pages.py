"""How a rank's cache tensors are cut into the pages and heads that the pool stores.

The cuts depend on the model and not on its parallelism, so that engines of unequal TP or context parallelism meet in
the same objects.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd, lcm
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from vllm_ascend_kv.memory.layout import Axis, CacheGroup, Layer, Layout, TensorView
from vllm_ascend_kv.memory.plan import Plan, Repeat, concatenated, strided_plan

STATE_SLICES = 16  # A recurrent state is cut into this many, if it can be, so that any TP up to that holds whole ones.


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
    first_head: int
    sharding: Sharding
    page_size: int
    pages: int  # In a block.

    @property
    def kernel_blocks(self) -> int:
        """In one object."""
        return max(1, self.page_size // self.sharding.token_shards // self.view.tokens)

    @property
    def shape(self) -> tuple[str, int, int]:
        """The encoding, the rows and the bytes in a row of one object."""
        return self.view.encoding, self.kernel_blocks * self.view.rows.count, self.view.tiles.count * self.view.width

    @cached_property
    def held(self) -> dict[tuple[int, int], int]:
        """For each page and head of a block that this rank has, its address in block 0."""
        view, shard, shards = self.view, self.view.token_shard, self.sharding.token_shards
        pages, index = np.arange(self.pages), shard.index
        if shards == 1:  # The ranks take turns by whole pages, if at all.
            pages, index = shard.among(pages * self.page_size) // self.page_size, 0
        page_stride = self.kernel_blocks * view.block_stride
        addresses = {}
        for own, page in enumerate(pages.tolist()):
            for head in range(view.heads.count):
                stored_head = (self.first_head + head) * shards + index
                addresses[page, stored_head] = view.address + own * page_stride + head * view.heads.stride
        return addresses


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
        yield StoredTensor(view, layer.shard // view.copies * heads, sharding, page_size, pages)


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


def packings(layers: Iterable[tuple[int, Sequence[StoredTensor]]]) -> dict[tuple[int, int], list[Plan]]:
    """For each page and head, the plans that copy what this rank has of it from block 0 to an object at address 0.

    `layers` has each layer's offset in the object, and its tensors.
    """
    alike: dict[tuple[int, int], dict[object, list[Plan]]] = defaultdict(lambda: defaultdict(list))
    for target, tensors in layers:
        for tensor in tensors:
            view, (_, rows, row_bytes) = tensor.view, tensor.shape
            repeats = (
                Repeat(tensor.kernel_blocks, view.block_stride, view.rows.count * row_bytes),
                Repeat(view.rows.count, view.rows.stride, row_bytes),
                Repeat(view.tiles.count, view.tiles.stride, view.width),
            )
            for place, address in tensor.held.items():
                plan = strided_plan(address, target, view.width, repeats)
                alike[place][int(plan.length[0]), plan.repeats].append(plan)
            target += rows * row_bytes
    return {place: [concatenated(each).merged() for each in plans.values()] for place, plans in alike.items()}
