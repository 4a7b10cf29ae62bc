"""The device that holds the KV cache: its memory, its events and its rule for threads."""

import ctypes
import importlib
import mmap
import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Protocol

import torch

from vllm_ascend_kv import _native
from vllm_ascend_kv.memory.plan import ALIGNMENT, Region

ACL_LIBRARY = "libascendcl.so"
LAST_KERNEL_WITHOUT_PINNING = (5, 10)  # CANN's manual says that the attempt itself causes faults there.


class Event(Protocol):
    """A point in a device's stream of work. Any thread that has entered the device may wait for it."""

    def synchronize(self) -> None:
        """Wait for the work that was queued before this event."""

    def query(self) -> bool:
        """Whether that work has ended."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Bytes that stay allocated as long as `tensor` (uint8, one-dimensional) or a view of it lives."""

    region: Region
    tensor: torch.Tensor


class _Completed:
    """The CPU's event: its work has always ended."""

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


_COMPLETED = _Completed()


def _aligned(memory: torch.Tensor, nbytes: int, on_device: bool) -> Buffer:
    skip = -memory.data_ptr() % ALIGNMENT
    return Buffer(Region(memory.data_ptr() + skip, nbytes, on_device), memory[skip : skip + nbytes])


class Device:
    """The device that holds the KV cache. This base class is the CPU, where work is done when a call returns.

    Any thread may use a device after its own call of `enter_thread`.
    """

    kind = "cpu"
    index = 0

    def enter_thread(self) -> None:
        """Must be the first call in every thread that touches the device."""

    def record_event(self) -> Event:
        """An event that follows all the work queued so far on the calling thread's current stream."""
        return _COMPLETED

    def allocate(self, nbytes: int) -> Buffer:
        """Uninitialised memory where the KV cache lives."""
        return self.allocate_host(nbytes)

    def allocate_host(self, nbytes: int) -> Buffer:
        """Uninitialised host memory, pinned if the device is an NPU."""
        memory = mmap.mmap(-1, nbytes + ALIGNMENT, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # Huge pages only add speed, and a kernel may lack them.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return _aligned(torch.frombuffer(memory, dtype=torch.uint8), nbytes, on_device=False)

    def pin(self, buffer: Buffer, nbytes: int) -> None:
        """Pin the first pages of host memory that was mapped elsewhere, while it lives. Raises RuntimeError if not."""

    def why_no_pinning(self) -> str:
        """Why `pin` would fail. Empty if it would not."""
        return ""

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """Run PyTorch operations apart from the model's stream, and wait for them on leaving."""
        yield


class Npu(Device):
    """An Ascend NPU, where calls only queue work on a stream. Each thread must call `enter_thread` first."""

    kind = "npu"

    def __init__(self, device: torch.device) -> None:
        self._api = _torch_npu()
        self.index = self._api.current_device() if device.index is None else device.index
        self.torch_device = torch.device(device.type, self.index)
        self.acl = _native.AclDevice(self.index, ACL_LIBRARY)
        # What `allocate` has returned, by address, so that a copier finds the tensor behind such a region.
        self.allocations: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        # Ordinary streams share one queue of launches on the host, in which our work would wait behind the model's.
        self._side_stream = self._api.SyncLaunchStream(self.index)

    @property
    def name(self) -> str:
        return str(self._api.get_device_name(self.index))

    def enter_thread(self) -> None:
        self._api.set_device(self.index)

    def record_event(self) -> Event:
        event = self._api.Event()
        event.record()
        return event

    def allocate(self, nbytes: int) -> Buffer:
        memory = torch.empty(nbytes + ALIGNMENT, dtype=torch.uint8, device=self.torch_device)
        # PyTorch reuses freed memory while kernels that write to it are still queued. Wait for those, because the
        # buffer will be used outside the model's stream.
        self.record_event().synchronize()
        buffer = _aligned(memory, nbytes, on_device=True)
        self.allocations[buffer.region.start] = buffer.tensor
        return buffer

    def allocate_host(self, nbytes: int) -> Buffer:
        # Not `pin_memory=True`, whose allocator rounds sizes up and keeps what is freed.
        address = self.acl.allocate_host(nbytes + ALIGNMENT)
        memory = (ctypes.c_uint8 * (nbytes + ALIGNMENT)).from_address(address)
        self._release_with(memory, self.acl.free_host, address)
        return _aligned(torch.frombuffer(memory, dtype=torch.uint8), nbytes, on_device=False)

    def pin(self, buffer: Buffer, nbytes: int) -> None:
        if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) <= LAST_KERNEL_WITHOUT_PINNING:
            raise RuntimeError("CANN pins shared memory only on Linux 5.11 and later")
        self.acl.pin_host(buffer.region.start, nbytes)
        self._release_with(buffer.tensor, self.acl.unpin_host, buffer.region.start)

    def why_no_pinning(self) -> str:
        page = torch.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), dtype=torch.uint8)
        try:
            self.pin(Buffer(Region(page.data_ptr(), len(page)), page), len(page))
        except RuntimeError as error:
            return str(error)
        return ""

    def _release_with(self, owner: object, release: Callable[[int], None], address: int) -> None:
        def run() -> None:
            self.enter_thread()  # Garbage is collected on any thread.
            release(address)

        weakref.finalize(owner, run).atexit = False  # At exit, CANN may already be finalised.

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        with self._api.stream(self._side_stream):
            try:
                yield
            finally:
                self._side_stream.synchronize()


def _torch_npu() -> ModuleType:
    importlib.import_module("torch_npu")  # Defines torch.npu.
    return torch.npu


def _is_npu(device: torch.device) -> bool:
    return device.type == "npu"


@cache
def device_of(device: torch.device) -> Device:
    if _is_npu(device):
        return Npu(device)
    if device.type != "cpu":
        raise ValueError(f"The KV cache is on {device}; only Ascend NPUs and the CPU are supported")
    return Device()


def npu_count() -> int:
    try:
        return int(_torch_npu().device_count())
    except (ImportError, OSError, RuntimeError):
        return 0


def open_device(index: int = 0) -> Device:
    """For a process without a model: enter that NPU, or the CPU if there is none."""
    device = device_of(_npu_device(index) if npu_count() else torch.device("cpu"))
    device.enter_thread()
    return device


def _npu_device(index: int) -> torch.device:
    return torch.device("npu", index)
