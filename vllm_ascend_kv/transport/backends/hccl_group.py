"""A `torch.distributed` group of two workers, apart from vLLM's own: HCCL on an NPU, Gloo on a CPU."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from vllm_ascend_kv.memory.device import Device, Npu

SENDER, RECEIVER = 0, 1
TIMEOUT_SECONDS = 10
MAX_KEYS = 8

_HCCL_BUFFER_MB = 16  # The default is 200 for each pair.
_WATCHDOG_STOPPED = 2
_ABORT_GRACE_SECONDS = 2


class PairGroup:
    """Each side has a store of its own, and the caller carries the keys across. One thread makes all other calls."""

    def __init__(self, name: str, rank: int, host: str, device: Device) -> None:
        self._name, self._rank, self._host, self._device = name, rank, host, device
        self._store = dist.HashStore()
        self._store.set_timeout(timedelta(seconds=TIMEOUT_SECONDS))
        self._theirs: set[str] = set()
        self._group: Any = None

    def our_keys(self) -> dict[str, bytes]:
        return {key: self._store.get(key) for key in self._store.list_keys() if key not in self._theirs}

    def learn(self, keys: dict[str, bytes]) -> None:
        for key, value in keys.items():
            if key not in self._theirs and len(self._theirs) < MAX_KEYS:
                self._theirs.add(key)
                self._store.set(key, value)

    def open(self, scratch: torch.Tensor) -> None:
        """Wait for the other side. HCCL only connects in its first transfer, so make one."""
        self._group = self._hccl(self._device) if isinstance(self._device, Npu) else self._gloo()
        self.move(scratch)

    def move(self, tensor: torch.Tensor) -> None:
        """Send or receive, by rank. Calls match in order. Returns or raises when the tensor is no longer in use."""
        call = self._group.send if self._rank == SENDER else self._group.recv
        if isinstance(self._device, Npu):
            self._move_on_npu(self._device, lambda: call([tensor], 1 - self._rank, 0))
        else:
            call([tensor], 1 - self._rank, 0).wait(timedelta(seconds=TIMEOUT_SECONDS))  # A timeout closes the socket.

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and isinstance(self._device, Npu):
            group.abort_hccl_comm("the KV link was closed")

    def _gloo(self) -> Any:
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=self._host, lazy_init=False)]
        options._threads, options._timeout = 1, timedelta(seconds=TIMEOUT_SECONDS)
        return dist.ProcessGroupGloo(self._store, self._rank, 2, options)

    def _hccl(self, npu: Npu) -> Any:
        backend = npu.hccl_backend()
        options = backend.Options()
        options.group_id = f"ascend_kv_{self._name}"
        options.global_ranks_in_group = [SENDER, RECEIVER]  # Left empty, the group would replace the default one.
        options.hccl_config = {"hccl_buffer_size": _HCCL_BUFFER_MB, "hccl_exec_timeout": TIMEOUT_SECONDS}
        group = backend(self._store, self._rank, 2, options)
        group.set_watchdog_status(_WATCHDOG_STOPPED)  # It would end this process when the peer dies.
        return group

    def _move_on_npu(self, npu: Npu, enqueue: Callable[[], Any]) -> None:
        """Polls, because `wait` makes the current stream wait, and a dead peer would stall it."""
        with npu.side_stream():  # Or the transfer would queue behind the model's kernels.
            work = enqueue()
        started = time.monotonic()
        deadline = started + TIMEOUT_SECONDS + _ABORT_GRACE_SECONDS
        while not work.is_completed() and (now := time.monotonic()) < deadline:
            time.sleep(min(max((now - started) / 4, 20e-6), 5e-3))
        if time.monotonic() - started >= TIMEOUT_SECONDS:  # An operation that HCCL gave up on may look complete.
            raise TimeoutError(f"HCCL did not finish within {TIMEOUT_SECONDS} s")
        with npu.side_stream():
            work.wait()
        self._group.clear_workmeta_list()  # The watchdog's other job.
