"""The memory behind one worker's host tier: its own, or joined with that of the ranks that hold the same KV."""

import logging
import mmap
from typing import NamedTuple

from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.options.parsing import log_once
from vllm_ascend_kv.store.shared_memory import SharedMemory

logger = logging.getLogger("vllm.ascend_kv")


class Replicas(NamedTuple):
    """The ranks that may hold the same KV as this one."""

    name: str  # Equal for exactly those that do.
    most: int  # A bound on their number, this one included.
    needs_pinning: bool  # Whether to stay apart from them where shared memory cannot be pinned.


class HostMemory:
    """The slots of one worker's host tier. Each worker adds `nbytes`.

    Ranks that share it all read every slot, and take turns in writing them. Who shares it is known after `settle`.
    """

    def __init__(self, device: Device, nbytes: int, slot_bytes: int, rank: int, replicas: Replicas | None) -> None:
        self._device, self._own_slots = device, nbytes // slot_bytes
        if not self._own_slots:
            raise ValueError(f"option 'host_size' is {nbytes} bytes, but one block takes {slot_bytes}")
        self.slot_bytes, self.rank, self.ranks = slot_bytes, rank, [rank]
        self._shared = self._join(replicas) if replicas else None
        self._buffer = self._shared.buffer if self._shared else device.allocate_host(self._own_slots * slot_bytes)
        self.region = self._buffer.region

    def _join(self, replicas: Replicas) -> SharedMemory | None:
        reason = self._device.why_no_pinning() if replicas.needs_pinning else ""
        if not reason:
            try:
                return SharedMemory(
                    replicas.name, self.rank, _in_pages(replicas.most * self._own_slots * self.slot_bytes)
                )
            except OSError as error:
                reason = str(error)
        log_once(
            f"Each rank keeps its own copy of the KV in the host tier: {reason}. See the option 'share_host_tier'."
        )
        return None

    def settle(self) -> None:
        """Learn which ranks share the memory, once every worker of the engine has made its own `HostMemory`."""
        if self._shared:
            self.ranks = self._shared.ranks()
            self.close()
            try:
                self._device.pin(self._buffer, _in_pages(self.capacity * self.slot_bytes))
            except RuntimeError as error:
                logger.warning("The host tier is not pinned, so its copies are slower: %s", error)

    @property
    def capacity(self) -> int:
        return self._own_slots * len(self.ranks)

    def slot(self, slot: int) -> memoryview:
        return self._buffer.tensor.numpy().data[slot * self.slot_bytes :][: self.slot_bytes]

    def writes(self, slot: int) -> bool:
        return self.ranks[slot % len(self.ranks)] == self.rank

    def close(self) -> None:
        """Let no more ranks join. The slots stay usable."""
        shared, self._shared = self._shared, None
        if shared:
            shared.close()


def _in_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE
