"""A group of two workers, apart from vLLM's own: HCCL on an NPU, Gloo on a CPU."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from vllm_ascend_kv.memory.device import Device

if TYPE_CHECKING:
    from vllm_ascend_kv._hccl import Communicator

SENDER, RECEIVER = 0, 1
TIMEOUT_SECONDS = 10
MAX_KEYS = 8

_HCCL_BUFFER_MB = 16  # HCCL's default is 200.
_HCCL_GRACE_SECONDS = 2  # HCCL's own timeout comes this much after ours, since it counts as a fault of the device.
_ROOT_INFO, _READY = "root_info", "ready"


class PairGroup(ABC):
    """One worker's end of a group of two.

    The two ends find each other through keys, which the caller carries across with `our_keys` and `learn`. Any thread
    may call those. One thread makes all other calls.
    """

    @abstractmethod
    def our_keys(self) -> dict[str, bytes]: ...

    @abstractmethod
    def learn(self, keys: dict[str, bytes]) -> None: ...

    @abstractmethod
    def open(self) -> None:
        """Make the group, and wait for the other end."""

    @abstractmethod
    def move(self, tensor: torch.Tensor) -> None:
        """Send or receive, by rank. Calls match in order. Returns or raises when the tensor is no longer in use."""

    @abstractmethod
    def close(self) -> None: ...


class _GlooGroup(PairGroup):
    """A `torch.distributed` group whose ends each have a rendezvous store of their own."""

    def __init__(self, host: str, rank: int) -> None:
        self._host, self._rank = host, rank
        self._timeout = timedelta(seconds=TIMEOUT_SECONDS)
        self._store = dist.HashStore()
        self._store.set_timeout(self._timeout)
        self._peer_keys: set[str] = set()
        self._group: dist.ProcessGroupGloo | None = None

    def our_keys(self) -> dict[str, bytes]:
        return {key: self._store.get(key) for key in self._store.list_keys() if key not in self._peer_keys}

    def learn(self, keys: dict[str, bytes]) -> None:
        for key, value in keys.items():
            if key not in self._peer_keys and len(self._peer_keys) < MAX_KEYS:
                self._peer_keys.add(key)
                self._store.set(key, value)

    def open(self) -> None:
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=self._host, lazy_init=False)]
        options._threads, options._timeout = 1, self._timeout
        self._group = dist.ProcessGroupGloo(self._store, self._rank, 2, options)

    def move(self, tensor: torch.Tensor) -> None:
        assert self._group is not None
        call = self._group.send if self._rank == SENDER else self._group.recv
        call([tensor], 1 - self._rank, 0).wait(self._timeout)  # A timeout closes the socket.

    def close(self) -> None:
        self._group = None


class _HcclGroup(PairGroup):
    """An HCCL communicator, made from the sender's root info.

    Joining cannot be interrupted, so the sender begins only when the receiver says that it is ready to.
    It avoids torch-npu's process group, which would share the model's context, launch queue and streams.
    """

    def __init__(self, communicator: "Communicator", rank: int) -> None:
        self._communicator, self._rank = communicator, rank
        self._ours: dict[str, bytes] = {}
        self._theirs: dict[str, bytes] = {}
        self._learnt = threading.Event()

    def our_keys(self) -> dict[str, bytes]:
        return self._ours

    def learn(self, keys: dict[str, bytes]) -> None:
        if (_READY if self._rank == SENDER else _ROOT_INFO) in keys:
            self._theirs = keys
            self._learnt.set()

    def open(self) -> None:
        if self._rank == RECEIVER:
            self._ours = {_READY: b""}
        if not self._learnt.wait(TIMEOUT_SECONDS):
            raise TimeoutError("the peer did not begin to set up HCCL")
        if self._rank == SENDER:
            self._ours = {_ROOT_INFO: self._communicator.make_root_info()}
        self._communicator.join((self._ours if self._rank == SENDER else self._theirs)[_ROOT_INFO])

    def move(self, tensor: torch.Tensor) -> None:
        self._communicator.move(tensor.data_ptr(), tensor.nbytes)

    def close(self) -> None:
        self._communicator.close()


def group_maker(host: str, device: Device) -> Callable[[int], PairGroup]:
    """Returns what makes this worker's end of a group, given its rank. On an NPU, raises unless HCCL can be loaded."""
    if device.kind != "npu":
        return partial(_GlooGroup, host)

    from vllm_ascend_kv._hccl import Communicator, Libraries

    libraries = Libraries("libascendcl.so", "libhccl.so")

    def make(rank: int) -> PairGroup:
        communicator = Communicator(
            libraries,
            device.index,
            rank,
            buffer_mb=_HCCL_BUFFER_MB,
            wait_ms=TIMEOUT_SECONDS * 1000,
            hccl_timeout_seconds=TIMEOUT_SECONDS + _HCCL_GRACE_SECONDS,
        )
        return _HcclGroup(communicator, rank)

    return make
