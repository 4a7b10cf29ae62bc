"""Runs plans within one process."""

from collections.abc import Iterator, Sequence
from threading import Lock

import numpy as np
import torch
import xxhash

from vllm_ascend_kv import _native
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.plan import Plan, Region

BOUNCE_BYTES = 1 << 20


class Copier:
    """Copies between `regions`, which the caller keeps allocated. Any number of threads may use it at once."""

    def __init__(self, device: Device, regions: Sequence[Region], tensors: Sequence[torch.Tensor] = ()) -> None:
        self._native = _native.Copier(regions)
        self._bounce = device.allocate_host(BOUNCE_BYTES)
        self._bounce_copier = _native.Copier([*regions, self._bounce.region])
        self._bounce_lock = Lock()

    def copy(self, plans: Sequence[Plan]) -> None:
        """Return when the bytes have landed. If a run lies in no region, raise ValueError and move nothing."""
        self._native.copy(plans)

    def checksum(self, plans: Sequence[Plan]) -> int:
        """XXH3-64 of the source bytes, in the order of `Plan.packing`."""
        digest = xxhash.xxh3_64()
        with self._bounce_lock:
            for plan in plans:
                for piece in _pieces(plan):
                    self._bounce_copier.copy([piece.packing(self._bounce.region.start)])
                    digest.update(self._bounce.tensor.numpy()[: piece.nbytes])
        return digest.intdigest()


def _pieces(plan: Plan) -> Iterator[Plan]:
    if plan.nbytes <= BOUNCE_BYTES:
        yield plan
    elif len(plan) > 1:
        yield from _pieces(plan[: len(plan) // 2])
        yield from _pieces(plan[len(plan) // 2 :])
    elif plan.repeats:
        source = plan.source + np.arange(plan.repeats[0].count) * plan.repeats[0].source_stride
        yield from _pieces(Plan(source, source, plan.length.repeat(len(source)), plan.repeats[1:]))
    else:
        offsets = np.arange(0, plan.nbytes, BOUNCE_BYTES)
        yield from _pieces(Plan(plan.source + offsets, offsets, np.minimum(plan.nbytes - offsets, BOUNCE_BYTES)))
