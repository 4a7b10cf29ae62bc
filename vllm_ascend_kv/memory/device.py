"""The device that holds the KV cache: its memory, its events and its rule for threads."""

from dataclasses import dataclass
from typing import Protocol

import torch

from vllm_ascend_kv.memory.plan import Region

ALIGNMENT = 2 << 20  # HCCS only reaches regions that start on such a boundary.


class Event(Protocol):
    def synchronize(self) -> None:
        """Wait for the work that was queued before this event."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Bytes that stay allocated as long as `tensor` (uint8, one-dimensional) or a view of it lives."""

    region: Region
    tensor: torch.Tensor


class _Completed:
    def synchronize(self) -> None:
        pass


_COMPLETED = _Completed()


def _aligned(memory: torch.Tensor, nbytes: int, on_device: bool) -> Buffer:
    skip = -memory.data_ptr() % ALIGNMENT
    return Buffer(Region(memory.data_ptr() + skip, nbytes, on_device), memory[skip : skip + nbytes])


class Device:
    """The CPU, where work is done by the time that a call returns."""

    kind = "cpu"
    index = 0

    def enter_thread(self) -> None:
        """Must be the first call in every thread that touches the device."""

    def record_event(self) -> Event:
        """Mark the present end of the model's current stream."""
        return _COMPLETED

    def allocate(self, nbytes: int) -> Buffer:
        """Uninitialised memory where the KV cache lives."""
        return self.allocate_host(nbytes)

    def allocate_host(self, nbytes: int) -> Buffer:
        """Uninitialised host memory, pinned if the device is an NPU."""
        return _aligned(torch.empty(nbytes + ALIGNMENT, dtype=torch.uint8, device="cpu"), nbytes, on_device=False)


def device_of(device: torch.device) -> Device:
    if device.type != "cpu":
        raise ValueError(f"The KV cache is on {device}; only Ascend NPUs and the CPU are supported")
    return Device()


def npu_count() -> int:
    try:
        import torch_npu  # noqa: F401  (defines torch.npu)
    except (ImportError, OSError, RuntimeError):
        return 0
    return int(torch.npu.device_count())
