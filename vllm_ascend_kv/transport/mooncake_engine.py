"""The process's one Mooncake transfer engine, which the transport `mooncake` and the store's pool share.

It speaks TCP on a CPU, and Mooncake's `ascend` protocol on an NPU.
"""

import os
import secrets
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable

import numpy as np

from vllm_ascend_kv.control.addresses import join_address
from vllm_ascend_kv.memory.device import Device, Npu
from vllm_ascend_kv.memory.plan import ALIGNMENT, Region, merged_regions
from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.transport import hixl

MAX_ASCEND_REGIONS = 256
MAX_REMEMBERED_PEERS = 4096
ENDLESS_WAIT_SECONDS = 86400

_DEFAULTS = {
    # If this queue overflows, reads from that peer can block for good.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    # Only these two timeouts end a stalled read; MC_TRANSFER_TIMEOUT cancels nothing.
    "MC_TCP_STATUS_TIMEOUT_SEC": "5",
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "5",
    "MC_TCP_LANES_PER_PEER": "8",
    "MC_LOG_LEVEL": "WARNING",
    # Otherwise every transfer takes a lock that a connect to a dead peer holds.
    "ASCEND_AUTO_CONNECT": "1",
    # The most that Mooncake allows. Each stalled transfer holds one of these threads.
    "ASCEND_THREAD_POOL_SIZE": "16",
}


def prepare_environment() -> None:
    """Set Mooncake's variables, except those that the user has set. Must come before Mooncake starts."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    transfer_ms = hixl.transfer_timeout_ms(os.environ)
    os.environ["ASCEND_TRANSFER_TIMEOUT"] = str(transfer_ms)  # The user's, unless that is unset or empty.


class MooncakeEngine:
    """Mooncake's `TransferEngine`, which is `raw`, with a count of who has registered which memory.

    Get it from `shared_engine`. Any thread may call it.
    """

    def __init__(self, host: str, device: Device) -> None:
        self.protocol = "ascend" if device.kind == "npu" else "tcp"
        prepare_environment()
        self.chip: hixl.Chip | None = None  # Both are None over TCP.
        self.mode: hixl.LinkMode | None = None
        if isinstance(device, Npu):
            releases = hixl.Releases.installed()
            self.chip = hixl.chip_of(device.name)
            hixl.set_default_mode(os.environ, releases, self.chip)
            self.mode = hixl.link_mode(os.environ, self.chip, releases)
            hixl.log_mode("Mooncake", self.mode, self.chip, releases)
            # This timeout cancels nothing. A read that it ended could still be queued, and write to reused blocks.
            os.environ["MC_TRANSFER_TIMEOUT"] = str(ENDLESS_WAIT_SECONDS)
        # Otherwise Mooncake picks any RDMA card, where we cannot tell when a failed read has stopped writing.
        if self.protocol == "tcp":
            os.environ.setdefault("MC_FORCE_TCP", "1")
        if ":" in host:
            os.environ.setdefault("MC_USE_IPV6", "1")
        # Mooncake takes any value for "on". With an IPv4 address it would then start, but serve no read.
        elif "MC_USE_IPV6" in os.environ:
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
        self.raw = TransferEngine()
        if status := self.raw.initialize(host, "P2PHANDSHAKE", self.protocol, ""):
            raise RuntimeError(f"Mooncake's {self.protocol} engine did not start on {host} (status {status})")
        self.name = join_address(host, self.raw.get_rpc_port())
        self.boot = secrets.token_bytes(8)  # Tells peers that a process at the same address is a new one.
        self.connected = False  # Set by the transport. From then on, Ascend cannot reach newly registered memory.
        self._device = device
        self._registrations: Counter[Region] = Counter()
        self._peers: OrderedDict[str, tuple[bytes, int]] = OrderedDict()  # By address: boot id and restarts seen.
        self._lock = threading.Lock()
        # Peers open and test their TCP connections by reading this byte, so it stays registered for good.
        self.test_byte = np.zeros(1, np.uint8)
        if self.protocol == "tcp":
            self.register([Region(self.test_byte.ctypes.data, 1)])

    def register(self, regions: Iterable[Region]) -> None:
        """Let transfers use this memory. A region stays registered until each of its callers has unregistered it."""
        with self._lock:
            wanted = self._registrable(regions)
            new = [region for region in wanted if self._covering(region) is None]
            if new and self.protocol == "ascend":
                if self.connected:
                    raise RuntimeError("Mooncake on Ascend cannot reach memory registered after its first connection")
                if (count := len(self._registrations) + len(new)) > MAX_ASCEND_REGIONS:
                    raise RuntimeError(f"Mooncake on Ascend takes {MAX_ASCEND_REGIONS} memory regions, not {count}")
            self._device.enter_thread()
            for done, region in enumerate(new):
                if status := self.raw.register_memory(region.start, region.size):
                    for earlier in new[:done]:
                        self.raw.unregister_memory(earlier.start)
                    where = f"{region.size} bytes at {region.start:#x}"
                    raise RuntimeError(f"Mooncake could not register {where} (status {status})")
            self._registrations.update([self._covering(region) or region for region in wanted])

    def unregister(self, regions: Iterable[Region]) -> None:
        """Undo one `register` of the same regions, before their memory is freed."""
        with self._lock:
            self._device.enter_thread()
            for covering in filter(None, map(self._covering, self._registrable(regions))):
                self._registrations[covering] -= 1
                if not self._registrations[covering]:
                    del self._registrations[covering]
                    self.raw.unregister_memory(covering.start)
                    self.connected = False  # On Ascend, that call ends every connection.

    def name_of(self, address: str, boot: bytes) -> str:
        """The name under which Mooncake should reach the peer with this address and boot id.

        Mooncake caches a peer's data port by name for good, so a restarted peer needs a new name for the same address.
        Each restart therefore puts another zero before the port. Over TCP the plain name is left to the pool, whose
        lender at that address may have been an earlier process.
        """
        with self._lock:
            known_boot, restarts = self._peers.pop(address, (boot, 0))
            restarts += known_boot != boot
            self._peers[address] = boot, restarts
            if len(self._peers) > MAX_REMEMBERED_PEERS:
                self._peers.popitem(last=False)
        host, _, port = address.rpartition(":")
        return f"{host}:{'0' * (restarts + (self.protocol == 'tcp'))}{port}"

    def _registrable(self, regions: Iterable[Region]) -> list[Region]:
        """The regions as Mooncake takes them: not overlapping, and on Ascend starting on a 2 MiB boundary."""

        def aligned(region: Region) -> Region:
            slack = region.start % ALIGNMENT if self.protocol == "ascend" and region.on_device else 0
            return Region(region.start - slack, region.size + slack, region.on_device)

        return merged_regions(aligned(region) for region in regions if region.size)

    def _covering(self, region: Region) -> Region | None:
        """The registered region that contains this one, if any."""
        return next(
            (held for held in self._registrations if held.start <= region.start and region.end <= held.end), None
        )


_engines: dict[int, MooncakeEngine] = {}
_engines_lock = threading.Lock()


def shared_engine(host: str, device: Device) -> MooncakeEngine:
    """This process's engine. The first call starts it, and later calls' `host` and `device` are ignored."""
    with _engines_lock:
        if os.getpid() not in _engines:  # A forked child would hang in its parent's engine, so it gets its own.
            _engines[os.getpid()] = MooncakeEngine(host, device)
        return _engines[os.getpid()]
