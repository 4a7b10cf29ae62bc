"""Describes memory the way LLM-DataDist needs it: as caches of tensors that have equally many, equal pages."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from vllm_ascend_kv.memory.cutting import split_entries
from vllm_ascend_kv.memory.layout import Address, Count, Layout
from vllm_ascend_kv.memory.plan import ALIGNMENT, Int64Array, Plan, Region
from vllm_ascend_kv.transport.staging import SLOT_UNIT

MAX_TENSORS = 240


class PagedCache(msgspec.Struct, frozen=True, array_like=True):
    """Tensors that are registered as one cache. Each begins at one of `addresses`, and has `pages` equal pages."""

    page_bytes: Count
    pages: Count
    addresses: Annotated[tuple[Address, ...], msgspec.Meta(min_length=1, max_length=MAX_TENSORS)]


def paged_caches(layout: Layout | None, regions: Sequence[Region], staging: Region) -> tuple[PagedCache, ...]:
    """The caches to register, with the staging buffer first.

    A tensor that overlaps another, is not aligned or exceeds `MAX_TENSORS` is left out, and so travels through staging.
    """
    shapes: dict[int, tuple[int, int]] = {}
    if layout is not None:
        for layer in layout.layers:
            for view in layer.views:
                pages = layout.num_blocks * layout.groups[layer.group].kernel_blocks(view)
                shapes.setdefault(view.address, (view.block_stride, pages))
    taken: dict[int, int] = {}
    alike: dict[tuple[int, int], list[int]] = defaultdict(list)
    # In the order of the layers, so that consecutive layers are a range of tensors on both sides.
    for start, (page_bytes, pages) in shapes.items():
        end = start + page_bytes * pages
        if (
            len(taken) < MAX_TENSORS - 1
            and start % ALIGNMENT == 0
            and any(region.start <= start < end <= region.end for region in regions)
            and all(end <= other_start or other_end <= start for other_start, other_end in taken.items())
        ):
            taken[start] = end
            alike[page_bytes, pages].append(start)
    slots = PagedCache(SLOT_UNIT, staging.size // SLOT_UNIT, (staging.start,))
    return slots, *(PagedCache(*shape, tuple(addresses)) for shape, addresses in alike.items())


class PageMap:
    """Finds the tensor and the page of an address. Its arrays have one element for each tensor, by address."""

    def __init__(self, caches: Sequence[PagedCache]) -> None:
        rows = sorted(
            (address, address + cache.page_bytes * cache.pages, cache.page_bytes, number, position)
            for number, cache in enumerate(caches)
            for position, address in enumerate(cache.addresses)
        )
        self.start, self.end, self.page_bytes, self.cache, self.position = np.array(rows, np.int64).T

    def tensors(self, addresses: Int64Array) -> Int64Array:
        return np.maximum(self.start.searchsorted(addresses, "right") - 1, 0)

    def whole_pages(self, addresses: Int64Array, lengths: Int64Array) -> Int64Array:
        """The page size of each run that is made of whole pages of one tensor, and 0 for the others."""
        tensor = self.tensors(addresses)
        offset, page = addresses - self.start[tensor], self.page_bytes[tensor]
        inside = (offset >= 0) & (addresses + lengths <= self.end[tensor])
        return np.where(inside & (offset % page == 0) & (lengths % page == 0), page, 0)

    def pages(self, tensor: int, addresses: Int64Array) -> list[int]:
        return ((addresses - self.start[tensor]) // self.page_bytes[tensor]).tolist()


class PagePull(NamedTuple):
    """One call of `pull_blocks`: the same pages of `tensors` consecutive tensors."""

    source_cache: int
    target_cache: int
    source_pages: list[int]
    target_pages: list[int]
    first_source: int
    first_target: int
    tensors: int


def is_paged(plan: Plan, theirs: PageMap, ours: PageMap) -> NDArray[np.bool_]:
    """Which entries are whole pages of the same size on both sides."""
    page = ours.whole_pages(plan.target, plan.length)
    return (page > 0) & (page == theirs.whole_pages(plan.source, plan.length))


def by_page(plan: Plan, ours: PageMap) -> Plan:
    """The same bytes, with one entry for each of our pages."""
    return split_entries(plan, ours.page_bytes[ours.tensors(plan.target)])


def pulls_for(plan: Plan, theirs: PageMap, ours: PageMap) -> list[PagePull]:
    """As few calls as move a plan whose entries are single pages."""
    pairs = theirs.tensors(plan.source) * len(ours.start) + ours.tensors(plan.target)
    singles = []
    for pair in np.unique(pairs).tolist():
        source, target = divmod(pair, len(ours.start))
        entries = plan[pairs == pair]
        caches = int(theirs.cache[source]), int(ours.cache[target])
        pages = theirs.pages(source, entries.source), ours.pages(target, entries.target)
        singles.append(PagePull(*caches, *pages, int(theirs.position[source]), int(ours.position[target]), 1))
    pulls: list[PagePull] = []
    for pull in sorted(singles):
        if pulls and _continues(pulls[-1], pull):
            pulls[-1] = pulls[-1]._replace(tensors=pulls[-1].tensors + 1)
        else:
            pulls.append(pull)
    return pulls


def _continues(last: PagePull, pull: PagePull) -> bool:
    """Whether `pull` moves the same pages as `last`, of the next tensor on both sides."""
    same_caches_and_pages = last[:4] == pull[:4]
    return (
        same_caches_and_pages
        and pull.first_source == last.first_source + last.tensors
        and pull.first_target == last.first_target + last.tensors
    )
