"""Turns a prefill engine's KV into a quantised decode engine's int8, in that engine's staging slots."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch

from vllm_ascend_kv.memory.plan import Plan, concatenated


class _Tensor(NamedTuple):
    """The rows of one plan, and their scales as they are now."""

    nbytes: int
    channels: int
    factor: torch.Tensor
    offset: torch.Tensor

    @classmethod
    def of(cls, plan: Plan) -> "_Tensor":
        assert plan.quantiser
        channels = plan.quantiser.channels
        factor, offset = (
            values if values.numel() in (1, len(channels)) else values[channels.start : channels.stop]
            for values in plan.quantiser.scales()
        )
        return cls(plan.nbytes, len(channels), factor, offset)

    def kind(self) -> Hashable:
        """Tensors of one kind can be stacked."""
        return self[:2], *((values.shape, values.dtype, values.device) for values in (self.factor, self.offset))


def quantise(plans: Sequence[Plan], packed: torch.Tensor) -> Plan:
    """Overwrite the start of the plans' `packed` source bytes with int8 values, and return the plan that places them.

    The plans have quantisers of one dtype, and equal repeats. Neighbours of one length share their kernel launches.
    The values are written in the order of their targets, so that an NZ block is one run and not a thousand tiles.
    """
    plan = concatenated(plans)
    assert plan.quantiser
    dtype, plan, counts = plan.quantiser.dtype, plan.quantised(), [repeat.count for repeat in plan.repeats]
    order = sorted(range(len(counts)), key=lambda axis: -plan.repeats[axis].target_stride)
    rows, results, first = packed.view(dtype), packed.view(torch.int8), 0
    for _, group in groupby(map(_Tensor.of, plans), _Tensor.kind):
        sizes, channels, factors, offsets = zip(*group, strict=True)
        factor, offset = (torch.stack(each).to(packed.device).unsqueeze(1) for each in (factors, offsets))
        stop = first + sum(sizes) // dtype.itemsize
        values = (rows[first:stop].view(len(sizes), -1, channels[0]) * factor).add_(offset).round_().clamp_(-128, 127)
        values = values.view(-1, *counts, int(plan.length[0])).permute(0, *(1 + axis for axis in order), -1)
        results[first:stop].view(values.shape).copy_(values)
        first = stop
    in_order = replace(plan, repeats=tuple(plan.repeats[axis] for axis in order))
    return in_order.unpacking(packed.data_ptr()).collapsed()
