"""What a transport must offer: a link to each peer, over which it reads the peer's memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.memory.cutting import RunBatch
from vllm_ascend_kv.memory.device import Buffer, Device
from vllm_ascend_kv.memory.layout import Layout
from vllm_ascend_kv.memory.plan import Plan, Region
from vllm_ascend_kv.options.connectors import HandoffOptions
from vllm_ascend_kv.threads import DaemonExecutor
from vllm_ascend_kv.transport.messages import Endpoint

# Returns whether a transfer has ended, or raises if it failed. It neither returns True nor raises while a byte can
# still land.
Poll = Callable[[], bool]


class ReadError(Exception):
    """Why a read failed.

    `cause` is one of transport, peer_silent, expired, checksum, incompatible, bad_plan, device and cancelled.
    docs/transports.md explains them.
    """

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(detail or cause)
        self.cause = cause


@dataclass(frozen=True)
class WorkerResources:
    """What a transport needs of the worker that it runs in: its settings, its device and its memory."""

    options: HandoffOptions
    host: str
    trust: Trust
    device: Device
    regions: list[Region]  # The KV cache.
    staging: Buffer
    layout: Layout | None


class Link(ABC):
    """A connection over which this worker reads one peer's memory.

    Only that peer's `PeerReader` starts and polls transfers, and it drops the link after the first failure.
    """

    window = 4  # Transfers that may be under way at once.
    join_bytes = 0  # A transfer of no more than this also takes the next read's batch.
    few_runs = 0  # So many short runs cost less to read one by one than to stage.
    wakes = True  # Whether the link calls `Transport.connect`'s `wake` when a transfer ends. If not, it is polled.

    def reads_directly(self, plan: Plan) -> NDArray[np.bool_]:
        """Which entries of a plan without repeats are better read from cache to cache than through staging."""
        return np.zeros(len(plan), np.bool_)

    def batches(self, plan: Plan) -> Iterator[RunBatch]:
        """Cut entries that are read directly into transfers."""
        return iter(())

    @abstractmethod
    def start(self, batch: RunBatch) -> Poll:
        """Begin to read one of `batches`, or one staging slot into another. Does not block."""

    def close(self) -> None:  # noqa: B027
        """Called when every transfer has ended: on the reader's thread, or the connecting one if the reader is gone."""


class Transport(ABC):
    """One worker's end of a vendor's library. It exposes the worker's memory, and makes links to peers.

    `connect` runs on a thread of its own for each peer, so several may run at once. The control channel's thread calls
    `expect_reader`, and the thread that closes the `Mover` calls `close`.
    """

    address: str
    details = b""  # Whatever else the same transport on a peer needs to know.
    link_mode = ""  # `Endpoint.link_mode`.
    idle_seconds = 600.0  # An unused link is closed after this long.
    closing = False  # Set before the links are closed for good.

    @abstractmethod
    def connect(self, peer: Endpoint, wake: Callable[[], None]) -> Link:
        """Link to a peer that has just answered a `Probe`. May block, but must not write to the cache or to staging."""

    def expect_reader(self) -> None:  # noqa: B027
        """Hear that a peer has sent a `Probe`, and so is about to connect."""

    @abstractmethod
    def close(self) -> None: ...


class BlockingLink(Link):
    """A link for a library whose reads block.

    `read` and `disconnect` run on a thread of the link's own, so that the reader can unpack one chunk while the next
    arrives.
    """

    def __init__(self, device: Device, wake: Callable[[], None]) -> None:
        self._worker = DaemonExecutor("link", enter=device.enter_thread, quiet=True)
        self._wake = wake
        self._failure: Exception | None = None

    @abstractmethod
    def read(self, batch: RunBatch) -> None:
        """Do one transfer. Return or raise only when no byte can still land."""

    def disconnect(self) -> None:
        """Release the library's connection, after the last `read`."""

    def start(self, batch: RunBatch) -> Poll:
        future = self._worker.submit(lambda: self._read_unless_failed(batch))
        future.add_done_callback(lambda _: self._wake())
        return lambda: future.done() and future.result()

    def _read_unless_failed(self, batch: RunBatch) -> bool:
        if self._failure is not None:  # Otherwise each queued transfer would wait out a timeout of its own.
            raise self._failure
        try:
            self.read(batch)
        except Exception as error:
            self._failure = error
            raise
        return True

    def close(self) -> None:
        self._worker.submit(self.disconnect)
        self._worker.close(wait_seconds=5)
