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

_HCCL_BUFFER_MB = 16  # HCCL's default is 200 MB for each group.
_WATCHDOG_STOPPED = 2
_ABORT_GRACE_SECONDS = 2


class PairGroup:
    """One worker's end of a group of two.

    The two ends share no rendezvous store. Each has its own, and the caller carries the keys across with `our_keys` and
    `learn`, which any thread may call. One thread makes all other calls.
    """

    def __init__(self, name: str, rank: int, host: str, device: Device) -> None:
        self._name, self._rank, self._host, self._device = name, rank, host, device
        self._store = dist.HashStore()
        self._store.set_timeout(timedelta(seconds=TIMEOUT_SECONDS))
        self._peer_keys: set[str] = set()
        self._group: Any = None  # A ProcessGroupGloo, or torch-npu's ProcessGroupHCCL, which has no stubs.

    def our_keys(self) -> dict[str, bytes]:
        return {key: self._store.get(key) for key in self._store.list_keys() if key not in self._peer_keys}

    def learn(self, keys: dict[str, bytes]) -> None:
        for key, value in keys.items():
            if key not in self._peer_keys and len(self._peer_keys) < MAX_KEYS:
                self._peer_keys.add(key)
                self._store.set(key, value)

    def open(self, scratch: torch.Tensor) -> None:
        """Make the group and wait for the other side. HCCL connects only in its first transfer, so move `scratch`."""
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

    def _gloo(self) -> "dist.ProcessGroupGloo":
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=self._host, lazy_init=False)]
        options._threads, options._timeout = 1, timedelta(seconds=TIMEOUT_SECONDS)
        return dist.ProcessGroupGloo(self._store, self._rank, 2, options)

    def _hccl(self, npu: Npu) -> "dist.ProcessGroup":
        backend = npu.hccl_backend()
        options = backend.Options()
        options.group_id = f"ascend_kv_{self._name}"
        options.global_ranks_in_group = [SENDER, RECEIVER]  # Left empty, the group would replace the default one.
        options.hccl_config = {"hccl_buffer_size": _HCCL_BUFFER_MB, "hccl_exec_timeout": TIMEOUT_SECONDS}
        group = backend(self._store, self._rank, 2, options)
        group.set_watchdog_status(_WATCHDOG_STOPPED)  # torch-npu's watchdog would end this process when the peer dies.
        return group

    def _move_on_npu(self, npu: Npu, enqueue: Callable[[], "dist.Work"]) -> None:
        """Poll for the transfer's end. `Work.wait` makes the current stream wait, which a dead peer would stall."""
        with npu.side_stream():  # On the model's stream, the transfer would queue behind its kernels.
            work = enqueue()
        started = time.monotonic()
        deadline = started + TIMEOUT_SECONDS + _ABORT_GRACE_SECONDS
        while not work.is_completed() and (now := time.monotonic()) < deadline:
            time.sleep(min(max((now - started) / 4, 20e-6), 5e-3))
        if time.monotonic() - started >= TIMEOUT_SECONDS:  # An operation that HCCL gave up on may look complete.
            raise TimeoutError(f"HCCL did not finish within {TIMEOUT_SECONDS} s")
        with npu.side_stream():
            work.wait()
        self._group.clear_workmeta_list()  # Frees the records of finished work, as the stopped watchdog would have.
