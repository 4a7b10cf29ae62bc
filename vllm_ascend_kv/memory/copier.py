"""Runs plans within one process."""

from collections.abc import Sequence
from functools import cached_property
from threading import Lock

import torch
import xxhash

from vllm_ascend_kv import _native
from vllm_ascend_kv.memory.cutting import cut, joined
from vllm_ascend_kv.memory.device import Buffer, Device, Npu
from vllm_ascend_kv.memory.gather import Gatherer
from vllm_ascend_kv.memory.plan import Plan, Region

BOUNCE_BYTES = 1 << 20  # The host buffer into which a checksum gathers its bytes.
MIN_BYTES_IN_PLACE = 64 << 10  # For a checksum, shorter runs are quicker to gather than to hash one by one.


class Copier:
    """Copies between `regions`, which the caller keeps allocated. Any number of threads may use it at once.

    It does not wait for the model's stream: synchronise an event first. The runs of one call are unordered, so no
    target may overlap another run. With `tensors`, the KV cache, an NPU can gather scattered runs in a few calls.
    """

    def __init__(self, device: Device, regions: Sequence[Region], tensors: Sequence[torch.Tensor] = ()) -> None:
        self._device = device
        self._regions = list(regions)
        self._npu = device if isinstance(device, Npu) else None
        self._bounce_lock = Lock()
        if self._npu:
            buffers = [self._npu.allocations.get(region.start) for region in regions]
            self._gatherer = Gatherer(self._npu, [*tensors, *(buffer for buffer in buffers if buffer is not None)])
            self._native = _native.PlanRunner(self._regions, self._npu.acl, self._gatherer.allocations)
        else:
            self._native = _native.PlanRunner(self._regions)

    def copy(self, plans: Sequence[Plan]) -> None:
        """Return when the bytes have landed. If a run lies in no region, raise ValueError and move nothing."""
        if gathers := self._native.copy(plans):
            self._gatherer.run(gathers)

    def check_sources(self, plans: Sequence[Plan]) -> None:
        """Raise ValueError unless every source run lies in a region."""
        self._native.check(map(Plan.onto_itself, plans))

    def checksum(self, plans: Sequence[Plan]) -> int:
        """XXH3-64 of the source bytes, in the order of `Plan.packing`."""
        self.check_sources(plans)
        digest = xxhash.xxh3_64()
        for plan in plans:
            if views := self._in_place(plan):
                for view in views:
                    digest.update(view)
            else:
                for runs in joined([plan]):  # Drops the empty runs, which `cut` does not take.
                    for piece in cut(runs, BOUNCE_BYTES, BOUNCE_BYTES):
                        with self._bounce_lock:
                            bounce, runner = self._bounce
                            runner.copy([piece.packing(bounce.region.start)])
                            digest.update(bounce.tensor.numpy()[: piece.nbytes])
        return digest.intdigest()

    def _in_place(self, plan: Plan) -> list[memoryview]:
        """Views of the plan's source runs, if they are long and all on the host; otherwise an empty list."""
        plan = plan.onto_itself().merged()
        if plan.repeats or (len(plan) > 1 and plan.nbytes < len(plan) * MIN_BYTES_IN_PLACE):
            return []
        views = list(map(self._native.host_view, plan.source.tolist(), plan.length.tolist()))
        return [view for view in views if view is not None] if None not in views else []

    @cached_property
    def _bounce(self) -> tuple[Buffer, _native.PlanRunner]:
        bounce = self._device.allocate_host(BOUNCE_BYTES)
        return bounce, _native.PlanRunner([*self._regions, bounce.region], self._npu.acl if self._npu else None)
