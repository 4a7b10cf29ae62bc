"""A stand-in for torch-npu's `ProcessGroupHCCL`. Gloo carries the bytes; the rules and the timing are HCCL's."""

import threading
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support.transport.remote_memory import in_thread

_initialising = threading.Lock()


class Work:
    """The handle of one send or receive."""

    def __init__(self, future):
        self._future = future

    def is_completed(self):
        """A dead peer is not noticed: the stream just stalls."""
        return self._future.done() and self._future.exception() is None

    def wait(self):
        if not self.is_completed():
            torch.npu.violate("Work.wait: a dead peer would stall the current stream")


class ProcessGroupHCCL:
    """A group of two that reports each call which breaks one of HCCL's rules."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        torch.npu.require_device("ProcessGroupHCCL")
        if not options.global_ranks_in_group:
            torch.npu.violate("ProcessGroupHCCL: a group without global ranks replaces the default one")
        self._arguments = store, rank, size
        self._timeout = timedelta(seconds=options.hccl_config["hccl_exec_timeout"])
        self._gloo, self._watchdog, self._aborted = None, True, False

    def set_watchdog_status(self, status):
        self._watchdog = status != 2

    def clear_workmeta_list(self):
        pass

    def abort_hccl_comm(self, reason):
        torch.npu.require_device("abort_hccl_comm")
        self._gloo, self._aborted = None, True

    def send(self, tensors, rank, tag):
        return self._enqueue("send", tensors, rank)

    def recv(self, tensors, rank, tag):
        return self._enqueue("recv", tensors, rank)

    def _enqueue(self, operation, tensors, rank):
        if torch.npu.current_stream() is torch.npu.default_stream():
            torch.npu.violate(f"{operation}: called on the model's stream")
        if self._watchdog or self._aborted:
            torch.npu.violate(f"{operation}: the watchdog runs, or the group was aborted")
        if self._gloo is None:
            self._initialise()
        work = getattr(self._gloo, operation)(tensors, rank, 0)
        return Work(in_thread(lambda: work.wait(self._timeout)))

    def _initialise(self):
        if not _initialising.acquire(blocking=False):
            torch.npu.violate("two communicators are being set up on one device")
        try:
            options = dist.ProcessGroupGloo._Options()
            options._devices, options._timeout = [dist.ProcessGroupGloo.create_device("127.0.0.1")], self._timeout
            self._gloo = dist.ProcessGroupGloo(*self._arguments, options)
        finally:
            _initialising.release()
