"""The transport `mooncake`: one-sided reads through the process's shared Mooncake engine.

A lane is Mooncake's word for one of its TCP connections to a peer.
"""

import os
import struct
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_ascend_kv.memory.cutting import RunBatch, cut, split_entries
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.plan import Plan
from vllm_ascend_kv.transport.base import BlockingLink, Link, Poll, ReadError, Transport, WorkerResources
from vllm_ascend_kv.transport.hixl import Chip, LinkMode, card_timeout_ms, mode_conflict
from vllm_ascend_kv.transport.messages import Endpoint
from vllm_ascend_kv.transport.mooncake_engine import shared_engine

if TYPE_CHECKING:
    from mooncake.engine import TransferEngine

_DETAILS = struct.Struct("<8sQ")  # `Endpoint.details`: the engine's boot id, and an address that peers may read.
_SINK = np.empty(1, np.uint8)  # The target of reads whose bytes do not matter.


def _setting(name: str, default: int) -> int:
    """One of Mooncake's numeric variables, or `default` unless it is a positive integer."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() and int(value) else default


class _IdlePeer(NamedTuple):
    """A peer to which Mooncake keeps lanes although our link is closed."""

    readable: int  # An address that we may read there.
    lanes: int
    reads: list[int]  # Mooncake's ids of the latest test reads.


class _IdleLanes:
    """Makes Mooncake close its lanes to dead peers. Any thread may call it.

    Mooncake keeps a lane until a transfer fails on it. So when a link closes, each of its lanes is given a one-byte
    read, and at most once in `SWEEP_SECONDS` so are those of the links that closed earlier.
    """

    SWEEP_SECONDS = 60.0

    def __init__(self, raw: "TransferEngine") -> None:
        self._raw, self._lock, self._next_sweep = raw, threading.Lock(), 0.0
        self._peers: dict[str, _IdlePeer] = {}

    def add(self, name: str, readable: int, lanes: int) -> None:
        # Without that cache each read makes a handshake, and one with a frozen peer stalls all other peers.
        if "MC_DISABLE_METACACHE" in os.environ:
            return
        with self._lock:
            if time.monotonic() >= self._next_sweep:
                self._next_sweep = time.monotonic() + self.SWEEP_SECONDS
                for other in list(self._peers):
                    self._test_lanes(other)
            self._peers[name] = _IdlePeer(readable, lanes, [])
            self._test_lanes(name)

    def remove(self, name: str) -> None:
        with self._lock:
            if name in self._peers:
                for read in self._peers.pop(name).reads:
                    self._raw.transfer_check_status(read)  # Asking is what frees a read that has ended.

    def _test_lanes(self, name: str) -> None:
        """Start a read on each lane, without waiting. Forget the peer instead if its last reads did not all succeed."""
        readable, lanes, reads = self._peers.pop(name)
        statuses = [self._raw.transfer_check_status(read) for read in reads]
        if all(status == 1 for status in statuses):
            started = (
                self._raw.batch_transfer_async_read(name, [_SINK.ctypes.data], [readable], [1]) for _ in range(lanes)
            )
            self._peers[name] = _IdlePeer(readable, lanes, [read for read in started if read])


class _TcpLink(Link):
    """Reads from one peer over Mooncake's TCP lanes.

    Each run is a transfer of its own, because only then does a final status mean that nothing more will land. No more
    runs are under way than there are connected lanes, because Mooncake has no deadline for a run that waits for one.
    """

    wakes = False
    DIRECT_BYTES = 256 << 10
    RUN_BYTES = 2 << 20
    STALE_LANE_SECONDS = 1.0  # A read that fails later than this has timed out, and is not tried again.

    def __init__(self, raw: "TransferEngine", name: str, readable: int, on_close: Callable[[int], None]) -> None:
        self._raw, self._name, self._on_close = raw, name, on_close
        self.window = self.few_runs = min(_setting("MC_TCP_LANES_PER_PEER", 4), 16)
        self._open_first_lane(readable)
        # Mooncake connects lanes one by one, and only while runs queue for them. The lanes that it has drain the
        # queue meanwhile, so the burst grows with the square of their number.
        self._read_byte(readable, times=2 * self.window**2)

    def _open_first_lane(self, readable: int) -> None:
        """One read goes ahead of the burst, because each that the peer refuses costs a lane a second's pause.

        Mooncake keeps lanes by port. If a dead process had this peer's, each of its lanes first fails a read at once.
        """
        deadline = time.monotonic() + self.STALE_LANE_SECONDS
        for stale_lanes_left in range(self.window, -1, -1):
            try:
                return self._read_byte(readable, times=1)
            except ConnectionError:
                if not stale_lanes_left or time.monotonic() > deadline:
                    raise

    def _read_byte(self, readable: int, times: int) -> None:
        polls = [self.start(RunBatch([readable], [_SINK.ctypes.data], [1])) for _ in range(times)]
        for poll in polls:
            while not poll():
                time.sleep(0.001)

    def reads_directly(self, plan: Plan) -> NDArray[np.bool_]:
        shortest = self.DIRECT_BYTES if len(plan) > self.few_runs else 0
        return plan.length >= shortest

    def batches(self, plan: Plan) -> Iterator[RunBatch]:
        for source, target, length in zip(*RunBatch.of(split_entries(plan, self.RUN_BYTES)), strict=True):
            yield RunBatch([source], [target], [length])

    def start(self, batch: RunBatch) -> Poll:
        transfer = self._raw.batch_transfer_async_read(self._name, batch.targets, batch.sources, batch.lengths)
        if not transfer:
            raise ConnectionError("Mooncake did not accept the read")

        def poll() -> bool:
            if (status := self._raw.transfer_check_status(transfer)) < 0:
                raise ConnectionError("Mooncake's connection broke or timed out, or the peer refused the address")
            return bool(status)

        return poll

    def close(self) -> None:
        self._on_close(self.window)


class _AscendLink(BlockingLink):
    """Reads from one peer with the blocking batches of Mooncake's `ascend` protocol."""

    # The link idles between two blocking calls, so each carries milliseconds of work, from several reads if need be.
    BATCH_BYTES = join_bytes = 128 << 20
    BATCH_RUNS = 4096

    def __init__(
        self, raw: "TransferEngine", name: str, device: Device, wake: Callable[[], None], mode: LinkMode, chip: Chip
    ) -> None:
        super().__init__(device, wake)
        self._raw, self._name = raw, name
        # By HIXL's published speeds, each run costs about 1 us in hixl_cs, and in the other modes 23 us on an A2 and 3
        # to 5 us on an A3. That decides from which length staging gains nothing, and how many shorter runs move in the
        # half millisecond that a chunk costs.
        self._direct_bytes, self.few_runs = (
            (4 << 10, 512) if mode is LinkMode.HIXL_CS else (256 << 10, 16) if chip is Chip.A2 else (64 << 10, 128)
        )

    def reads_directly(self, plan: Plan) -> NDArray[np.bool_]:
        is_long = plan.length >= self._direct_bytes
        return is_long | (len(plan) - np.count_nonzero(is_long) <= self.few_runs)

    def batches(self, plan: Plan) -> Iterator[RunBatch]:
        return map(RunBatch.of, cut(plan, self.BATCH_BYTES, self.BATCH_RUNS))

    def read(self, batch: RunBatch) -> None:
        if status := self._raw.batch_transfer_sync_read(self._name, batch.targets, batch.sources, batch.lengths):
            # Mooncake's attempts have ended, but it does not tell when the network card's retries have.
            time.sleep(card_timeout_ms(os.environ) / 1000)
            raise ConnectionError(f"Mooncake's status was {status}")


class _MooncakeTransport(Transport):
    """Registers a worker's cache and staging with the shared engine, and makes links of that engine's protocol."""

    def __init__(self, worker: WorkerResources) -> None:
        self._device, self._regions = worker.device, [*worker.regions, worker.staging.region]
        self._engine = shared_engine(worker.host, worker.device)
        self._engine.register(self._regions)
        self.address = self._engine.name
        self.details = _DETAILS.pack(self._engine.boot, self._engine.test_byte.ctypes.data)
        self.link_mode = str(self._engine.mode or "")
        # Short, because closing a link loses nothing: the connections are Mooncake's, and stay while the peer lives.
        self.idle_seconds = 30.0
        self._idle_lanes = _IdleLanes(self._engine.raw)

    def expect_reader(self) -> None:
        self._engine.connected = True

    def connect(self, peer: Endpoint, wake: Callable[[], None]) -> Link:
        if conflict := mode_conflict(self.link_mode, peer.link_mode):
            raise ReadError("incompatible", conflict)
        boot, readable = _DETAILS.unpack(peer.details)
        engine, name = self._engine, self._engine.name_of(peer.address, boot)
        engine.connected = True
        # Mooncake's first transfer to a peer makes a handshake, under a lock that transfers to all peers need. An empty
        # read makes it now, when the peer has just answered and is unlikely to be frozen.
        if engine.raw.send_probe(name) or engine.raw.batch_transfer_sync_read(name, [], [], []):
            raise ReadError("transport", f"Mooncake cannot reach {peer.address}")
        if engine.mode and engine.chip:
            return _AscendLink(engine.raw, name, self._device, wake, engine.mode, engine.chip)
        self._idle_lanes.remove(name)
        return _TcpLink(engine.raw, name, readable, partial(self._link_closed, name, readable))

    def _link_closed(self, name: str, readable: int, lanes: int) -> None:
        if not self.closing:
            self._idle_lanes.add(name, readable, lanes)

    def close(self) -> None:
        self._engine.unregister(self._regions)


open_transport = _MooncakeTransport
