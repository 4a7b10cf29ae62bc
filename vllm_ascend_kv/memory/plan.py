"""A plan lists byte ranges to copy, called runs. The copier runs it within a process, a transport between two."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Int64Array = NDArray[np.int64]

ALIGNMENT = 2 << 20  # HCCS, the link between NPUs, only reaches regions that start on such a boundary.


class Region(NamedTuple):
    """Memory that plans may touch."""

    start: int
    size: int
    on_device: bool = False  # True for NPU memory only.

    @property
    def end(self) -> int:
        return self.start + self.size


def merged_regions(regions: Iterable[Region]) -> list[Region]:
    """The same memory in ascending order, with overlapping regions joined. Regions that only touch stay apart."""
    merged: list[Region] = []
    for region in sorted(region for region in regions if region.size):
        start, end = region.start, region.end
        if merged and start < merged[-1].end:
            previous = merged.pop()
            start, end = previous.start, max(end, previous.end)
        merged.append(Region(start, end - start, region.on_device))
    return merged


class Repeat(NamedTuple):
    """One strided dimension: every run occurs `count` times, this many bytes apart on each side."""

    count: int  # type: ignore[assignment]
    source_stride: int
    target_stride: int


# Returns what to multiply by and what to add, for each of a rank's channels or for all at once. The arithmetic is done
# in their dtype. It is called for every chunk, since a weight update can replace them.
Scales = Callable[[], tuple["torch.Tensor", "torch.Tensor"]]


@dataclass(frozen=True, eq=False)
class Quantiser:
    """How to quantise rows that each hold one token's `channels` of one tensor. `quantising.py` does it."""

    scales: Scales
    dtype: "torch.dtype"  # Of the rows.
    channels: range

    @property
    def row_bytes(self) -> int:
        return len(self.channels) * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Plan:
    """Entry i copies `length[i]` bytes from `source[i]` to `target[i]`, once for each index of `repeats`.

    `repeats` has at most four dimensions, outermost first. A plan with repeats has equal lengths.

    With a `quantiser` the source bytes must be staged, and quantised in the slot. `quantised` then places them.
    """

    source: Int64Array
    target: Int64Array
    length: Int64Array
    repeats: tuple[Repeat, ...] = ()
    quantiser: Quantiser | None = None

    @classmethod
    def of(cls, source: Iterable[int], target: Iterable[int], length: Iterable[int]) -> "Plan":
        return cls(np.fromiter(source, np.int64), np.fromiter(target, np.int64), np.fromiter(length, np.int64))

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, entries: slice | NDArray[np.bool_]) -> "Plan":
        return Plan(self.source[entries], self.target[entries], self.length[entries], self.repeats, self.quantiser)

    @property
    def runs_per_entry(self) -> int:
        return prod([repeat.count for repeat in self.repeats])

    @property
    def nbytes(self) -> int:
        if self.repeats and len(self):
            return len(self) * int(self.length[0]) * self.runs_per_entry
        return int(self.length.sum())

    def shifted(self, source_by: int, target_by: int) -> "Plan":
        return Plan(self.source + source_by, self.target + target_by, self.length, self.repeats, self.quantiser)

    def quantised(self) -> "Plan":
        """The plan with the lengths that its runs have in the target."""
        if self.quantiser is None:
            return self
        return Plan(self.source, self.target, self.length // self.quantiser.dtype.itemsize, self.repeats)

    def reversed(self) -> "Plan":
        """The plan that copies the other way."""
        repeats = tuple(Repeat(count, target, source) for count, source, target in self.repeats)
        return Plan(self.target, self.source, self.length, repeats)

    def onto_itself(self) -> "Plan":
        """The source runs as both source and target, for work that only reads."""
        repeats = tuple(Repeat(count, stride, stride) for count, stride, _ in self.repeats)
        return Plan(self.source, self.source, self.length, repeats)

    def collapsed(self) -> "Plan":
        """Make the innermost repeats part of each run, as far as both sides are contiguous."""
        outer, width = [repeat for repeat in self.repeats if repeat.count != 1], int(self.length[0])
        while outer and outer[-1].source_stride == outer[-1].target_stride == width:
            width *= outer.pop().count
        return Plan(self.source, self.target, self.length * (width // int(self.length[0])), tuple(outer))

    def merged(self) -> "Plan":
        """Join consecutive entries that are neighbours on both sides."""
        if self.repeats or self.quantiser or len(self) < 2:
            return self
        source, target, length = self.source, self.target, self.length[:-1]
        apart = (source[1:] != source[:-1] + length) | (target[1:] != target[:-1] + length)
        if apart.all():
            return self
        firsts = np.flatnonzero(np.concatenate(([True], apart)))
        return Plan(self.source[firsts], self.target[firsts], np.add.reduceat(self.length, firsts))

    def packing(self, address: int) -> "Plan":
        """The plan that gathers this one's source bytes, in order and without gaps, at `address`."""
        if not (self.repeats and self.nbytes):
            return Plan(self.source, self.length.cumsum() - self.length + address, self.length, self.repeats)
        stride, repeats = int(self.length[0]), []
        for repeat in self.repeats[::-1]:
            repeats.append(Repeat(repeat.count, repeat.source_stride, stride))
            stride *= repeat.count
        target = np.arange(address, address + len(self) * stride, stride)
        return Plan(self.source, target, self.length, tuple(repeats[::-1]))

    def unpacking(self, address: int) -> "Plan":
        """The plan that scatters what `packing` gathered from `address` to this one's targets."""
        return self.reversed().packing(address).reversed()


def concatenated(plans: Sequence[Plan]) -> Plan:
    """The entries of one or more plans, in order. Only addresses may differ and, without repeats, lengths."""
    if len(plans) == 1:
        return plans[0]
    source = np.concatenate([plan.source for plan in plans], dtype=np.int64)
    target = np.concatenate([plan.target for plan in plans], dtype=np.int64)
    length = np.concatenate([plan.length for plan in plans], dtype=np.int64)
    return Plan(source, target, length, plans[0].repeats, plans[0].quantiser)


def strided_plan(source: int, target: int, width: int, repeats: Iterable[Repeat]) -> Plan:
    """A plan of one entry, with runs as long as they can be."""
    return Plan(np.array([source]), np.array([target]), np.array([width]), tuple(repeats)).collapsed()
