"""Mooncake's transfer engine: TCP on a CPU, its `ascend` protocol on an NPU. The hand-off and the store share it."""

import os
import secrets
import struct
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_ascend_kv.control.addresses import join_address
from vllm_ascend_kv.memory.cutting import RunBatch, cut, split_entries
from vllm_ascend_kv.memory.device import ALIGNMENT, Device
from vllm_ascend_kv.memory.plan import Plan, Region, merged_regions
from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.transport.base import BlockingLink, Link, Poll, ReadError, Transport, WorkerResources
from vllm_ascend_kv.transport.messages import Endpoint

MAX_ASCEND_REGIONS = 256
MAX_REMEMBERED_PEERS = 4096

_DETAILS = struct.Struct("<8sQ")  # The engine's boot id and an address that can be read.
_SINK = np.empty(64 << 10, np.uint8)
_DEFAULTS = {
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",  # An overflow can wedge a peer for good.
    "MC_TCP_STATUS_TIMEOUT_SEC": "5",  # Only these two end a stalled read; MC_TRANSFER_TIMEOUT cancels nothing.
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "5",
    "MC_TCP_LANES_PER_PEER": "8",
    "MC_LOG_LEVEL": "WARNING",
    "ASCEND_TRANSFER_TIMEOUT": "5000",
}


def prepare_environment() -> None:
    """Set Mooncake's variables, except those that the user has set. Must come before Mooncake starts."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


def _setting(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() and int(value) else default


class MooncakeEngine:
    """Use `shared_engine`."""

    def __init__(self, host: str, device: Device) -> None:
        self.protocol = "ascend" if device.kind == "npu" else "tcp"
        prepare_environment()
        if self.protocol == "tcp":  # Or any RDMA card would be used, whose failed reads have no known end.
            os.environ.setdefault("MC_FORCE_TCP", "1")
        if ":" in host:
            os.environ.setdefault("MC_USE_IPV6", "1")
        elif "MC_USE_IPV6" in os.environ:  # Mooncake asks only whether it is set, and would start but serve no read.
            raise OptionError(
                f"MC_USE_IPV6 is set, but this engine's address is {host}: unset it, or give an IPv6 address in "
                "VLLM_HOST_IP or the option 'host'"
            )
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            package = "mooncake-transfer-engine-" + ("npu" if device.kind == "npu" else "non-cuda")
            raise RuntimeError(f"cannot load Mooncake: {error}. It needs {package} and libibverbs1") from error
        device.enter_thread()
        self.raw: Any = TransferEngine()
        if status := self.raw.initialize(host, "P2PHANDSHAKE", self.protocol, ""):
            raise RuntimeError(f"Mooncake's {self.protocol} engine did not start on {host} (status {status})")
        self.name = join_address(host, self.raw.get_rpc_port())
        self.boot = secrets.token_bytes(8)
        self.connected = False
        self._device = device
        self._users: Counter[Region] = Counter()
        self._peers: OrderedDict[str, tuple[bytes, int]] = OrderedDict()
        self._lock = threading.Lock()

    def register(self, regions: Iterable[Region]) -> None:
        """Make memory reachable. Memory that already is stays so until each caller has unregistered it."""
        with self._lock:
            wanted = self._normalised(regions)
            new = [region for region in wanted if self._holder(region) is None]
            if new and self.protocol == "ascend":
                if self.connected:
                    raise RuntimeError("Mooncake on Ascend cannot reach memory registered after its first connection")
                if (count := len(self._users) + len(new)) > MAX_ASCEND_REGIONS:
                    raise RuntimeError(f"Mooncake on Ascend takes {MAX_ASCEND_REGIONS} memory regions, not {count}")
            self._device.enter_thread()
            for done, region in enumerate(new):
                if status := self.raw.register_memory(region.start, region.size):
                    for earlier in new[:done]:
                        self.raw.unregister_memory(earlier.start)
                    where = f"{region.size} bytes at {region.start:#x}"
                    raise RuntimeError(f"Mooncake could not register {where} (status {status})")
            self._users.update([self._holder(region) or region for region in wanted])

    def unregister(self, regions: Iterable[Region]) -> None:
        """Undo one `register` of the same regions, before their memory is freed."""
        with self._lock:
            self._device.enter_thread()
            for holder in filter(None, map(self._holder, self._normalised(regions))):
                self._users[holder] -= 1
                if not self._users[holder]:
                    del self._users[holder]
                    self.raw.unregister_memory(holder.start)

    def name_of(self, address: str, boot: bytes) -> str:
        """Mooncake caches a peer's data port by name for good, so each restart puts another zero before the port."""
        with self._lock:
            known_boot, restarts = self._peers.pop(address, (boot, 0))
            restarts += known_boot != boot
            self._peers[address] = boot, restarts
            if len(self._peers) > MAX_REMEMBERED_PEERS:
                self._peers.popitem(last=False)
        host, _, port = address.rpartition(":")
        return f"{host}:{'0' * restarts}{port}"

    def _normalised(self, regions: Iterable[Region]) -> list[Region]:
        def aligned(region: Region) -> Region:
            slack = region.start % ALIGNMENT if self.protocol == "ascend" and region.on_device else 0
            return Region(region.start - slack, region.size + slack, region.on_device)

        return merged_regions(aligned(region) for region in regions if region.size)

    def _holder(self, region: Region) -> Region | None:
        return next((held for held in self._users if held.start <= region.start and region.end <= held.end), None)


_engines: dict[int, MooncakeEngine] = {}
_engines_lock = threading.Lock()


def shared_engine(host: str, device: Device) -> MooncakeEngine:
    """This process's engine. The first caller's host and device hold."""
    with _engines_lock:
        if os.getpid() not in _engines:  # A forked child hangs in its parent's engine.
            _engines[os.getpid()] = MooncakeEngine(host, device)
        return _engines[os.getpid()]


class _IdleLanes:
    """Mooncake keeps its connections to a dead peer until a transfer fails on each, so idle ones are given a read."""

    SWEEP_SECONDS = 60.0

    def __init__(self, raw: Any) -> None:
        self._raw, self._lock, self._next_sweep = raw, threading.Lock(), 0.0
        self._peers: dict[str, tuple[int, int, list[int]]] = {}  # A readable address, the lanes, the last reads.

    def add(self, name: str, readable: int, lanes: int) -> None:
        if "MC_DISABLE_METACACHE" in os.environ:  # Each read would handshake, and a frozen peer stall all others.
            return
        with self._lock:
            if time.monotonic() >= self._next_sweep:
                self._next_sweep = time.monotonic() + self.SWEEP_SECONDS
                for other in list(self._peers):
                    self._probe(other)
            self._peers[name] = readable, lanes, []
            self._probe(name)

    def remove(self, name: str) -> None:
        with self._lock:
            if name in self._peers:
                for read in self._peers.pop(name)[2]:
                    self._raw.transfer_check_status(read)  # Frees it, if it has ended.

    def _probe(self, name: str) -> None:
        """Never waits: the next call collects the outcome, and forgets a peer that has not answered."""
        readable, lanes, reads = self._peers.pop(name)
        if [self._raw.transfer_check_status(read) for read in reads].count(1) == len(reads):
            started = (
                self._raw.batch_transfer_async_read(name, [_SINK.ctypes.data], [readable], [1]) for _ in range(lanes)
            )
            self._peers[name] = readable, lanes, [read for read in started if read]


class _TcpLink(Link):
    """One id for each run, because only then does a final status mean that nothing more will land.

    Each run gets a lane that is connected already. Mooncake has no deadline for a run that waits for one.
    """

    wakes = False
    DIRECT_BYTES = 256 << 10
    RUN_BYTES = 2 << 20

    def __init__(self, raw: Any, name: str, readable: int, on_close: Callable[[int], None]) -> None:
        self._raw, self._name, self._on_close = raw, name, on_close
        self.window = min(_setting("MC_TCP_LANES_PER_PEER", 4), 16)
        # Lanes are connected one by one, and only while runs queue for them.
        polls = [self.start(RunBatch([readable], [_SINK.ctypes.data], [len(_SINK)])) for _ in range(4 * self.window)]
        for poll in polls:
            while not poll():
                time.sleep(0.001)

    def reads_directly(self, plan: Plan) -> NDArray[np.bool_]:
        return plan.length >= (self.DIRECT_BYTES if len(plan) > self.window else 0)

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
    DIRECT_BYTES = 128 << 10
    BATCH_BYTES = 32 << 20
    BATCH_RUNS = 1024
    ATTEMPTS = 2  # Mooncake's own, each of which may connect and then transfer.

    def __init__(self, raw: Any, name: str, device: Device, wake: Callable[[], None]) -> None:
        super().__init__(device, wake)
        self._raw, self._name = raw, name

    def reads_directly(self, plan: Plan) -> NDArray[np.bool_]:
        return plan.length >= (self.DIRECT_BYTES if len(plan) > 64 else 0)

    def batches(self, plan: Plan) -> Iterator[RunBatch]:
        return map(RunBatch.of, cut(plan, self.BATCH_BYTES, self.BATCH_RUNS))

    def read(self, batch: RunBatch) -> None:
        started = time.monotonic()
        if status := self._raw.batch_transfer_sync_read(self._name, batch.targets, batch.sources, batch.lengths):
            time.sleep(self._seconds_until_quiet(time.monotonic() - started))
            raise ConnectionError(f"Mooncake's status was {status}")

    def _seconds_until_quiet(self, elapsed: float) -> float:
        """Nothing tells when the device has stopped, so its timeout is waited out after the last attempt."""
        transfer = _setting("ASCEND_TRANSFER_TIMEOUT", 10_000) / 1000
        if elapsed < max(5, _setting("MC_TRANSFER_TIMEOUT", 30)):
            return transfer
        connect = _setting("ASCEND_CONNECT_TIMEOUT", 10_000) / 1000
        return transfer + max(0.0, self.ATTEMPTS * (connect + transfer) - elapsed)  # Only the wait has ended.


class _Mooncake(Transport):
    def __init__(self, site: WorkerResources) -> None:
        self._device, self._regions = site.device, [*site.regions, site.staging.region]
        self._engine = shared_engine(site.host, site.device)
        self._engine.register(self._regions)
        self.address, self.details = self._engine.name, _DETAILS.pack(self._engine.boot, site.staging.region.start)
        self.idle_seconds = 30.0  # The connections are Mooncake's, and stay while the peer lives.
        self._idle_lanes = _IdleLanes(self._engine.raw)

    def expect_reader(self) -> None:
        self._engine.connected = True

    def connect(self, peer: Endpoint, wake: Callable[[], None]) -> Link:
        boot, staging = _DETAILS.unpack(peer.details)
        engine, name = self._engine, self._engine.name_of(peer.address, boot)
        engine.connected = True
        # The first transfer's handshake holds a lock that all peers need, so it comes right after a sign of life.
        if engine.raw.send_probe(name) or engine.raw.batch_transfer_sync_read(name, [], [], []):
            raise ReadError("transport", f"Mooncake cannot reach {peer.address}")
        if engine.protocol == "ascend":
            return _AscendLink(engine.raw, name, self._device, wake)
        self._idle_lanes.remove(name)
        return _TcpLink(engine.raw, name, staging, partial(self._link_closed, name, staging))

    def _link_closed(self, name: str, readable: int, lanes: int) -> None:
        if not self.closing:
            self._idle_lanes.add(name, readable, lanes)

    def close(self) -> None:
        self._engine.unregister(self._regions)


open_transport = _Mooncake
