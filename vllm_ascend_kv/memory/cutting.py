"""Cuts plans into pieces that fit a staging slot or one call into a transport."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vllm_ascend_kv.memory.plan import Int64Array, Plan, concatenated


class RunBatch(NamedTuple):
    """Plain runs, as the transports' libraries take them."""

    sources: list[int]
    targets: list[int]
    lengths: list[int]

    @classmethod
    def of(cls, plan: Plan) -> "RunBatch":
        return cls(plan.source.tolist(), plan.target.tolist(), plan.length.tolist())

    def extend(self, other: "RunBatch") -> None:
        for ours, theirs in zip(self, other, strict=True):
            ours.extend(theirs)


def joined(plans: Sequence[Plan]) -> list[Plan]:
    """The same runs in as few plans as can hold them, without the empty ones."""
    alike: dict[Hashable, list[Plan]] = defaultdict(list)
    for plan in plans:
        if len(plan) and plan.runs_per_entry:
            common_length = int(plan.length[0]) if plan.repeats else 0  # Only repeats need equal lengths.
            alike[plan.repeats, common_length, plan.quantiser].append(plan)
    result = []
    for members in alike.values():
        plan = concatenated(members)
        result.append(plan if plan.length.all() else plan[plan.length != 0])
    return [plan for plan in result if len(plan)]


def unrolled(plan: Plan) -> Plan:
    """The same runs in order, each an entry of its own."""
    while plan.repeats:
        plan = _without_outer_repeat(plan)
    return plan


def _without_outer_repeat(plan: Plan) -> Plan:
    outer, steps = plan.repeats[0], np.arange(plan.repeats[0].count)
    source = np.add.outer(plan.source, steps * outer.source_stride).ravel()
    target = np.add.outer(plan.target, steps * outer.target_stride).ravel()
    return Plan(source, target, plan.length.repeat(outer.count), plan.repeats[1:], plan.quantiser)


def split_entries(plan: Plan, limit: int | Int64Array) -> Plan:
    """The same bytes in order, in entries of at most `limit` bytes.

    For a plan without repeats, `limit` may be an array with a limit for each entry.
    """
    while plan.repeats and int(plan.length[0]) * plan.runs_per_entry > limit:
        plan = _without_outer_repeat(plan)
    if (plan.length <= limit).all():
        return plan
    parts = -(-plan.length // limit)
    limit = np.broadcast_to(limit, len(plan)).repeat(parts)
    offsets = (np.arange(parts.sum()) - (np.cumsum(parts) - parts).repeat(parts)) * limit
    length = np.minimum(plan.length.repeat(parts) - offsets, limit)
    return Plan(plan.source.repeat(parts) + offsets, plan.target.repeat(parts) + offsets, length)


def cut(plan: Plan, max_bytes: int, max_entries: int) -> Iterator[Plan]:
    """Cut a plan that has no empty runs into consecutive pieces, each within both limits."""
    if 0 < len(plan) <= max_entries and plan.nbytes <= max_bytes:
        yield plan
        return
    plan = split_entries(plan, max_bytes)
    ends = plan.length.cumsum() * plan.runs_per_entry
    first = taken = 0
    while first < len(plan):
        stop = min(int(ends.searchsorted(taken + max_bytes, "right")), first + max_entries)
        yield plan[first:stop]
        first, taken = stop, int(ends[stop - 1])
