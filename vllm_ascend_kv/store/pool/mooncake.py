"""The pool's back end for a Mooncake Store."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from vllm_ascend_kv.memory.device import Device, Npu
from vllm_ascend_kv.memory.plan import Region
from vllm_ascend_kv.options.mooncake_json import ETCD, PEER_TO_PEER, PoolSettings
from vllm_ascend_kv.options.parsing import OptionError, log_once
from vllm_ascend_kv.store.pool import ascend, ssd
from vllm_ascend_kv.store.pool.backend import FULL, MISSING
from vllm_ascend_kv.store.pool.master import CLUSTER_VARIABLE, cluster_id, master_answers
from vllm_ascend_kv.transport import hixl
from vllm_ascend_kv.transport.mooncake_engine import MooncakeEngine, prepare_environment, shared_engine

logger = logging.getLogger("vllm.ascend_kv")

_MASTER_UNREACHABLE = {-900, -901}
_FILE_ERRORS = range(-1199, -1099)  # The lender cannot read the object from its disk.
RETRY_SECONDS = 1.0
# A full Mooncake pool refuses a put and only then evicts, so a put is tried after each of these delays.
EVICTION_DELAYS = (0, 0.02, 0.05, 0.1)
NOTE_BYTES = 8  # Mooncake has no empty objects.
_PROBE_KEY = "ascend-kv/probe"  # Asked for, and never written.


def prepare_access(settings: PoolSettings, device: Device | None) -> ascend.PoolAccess | None:
    """Settle an NPU's variables, and say how it reaches the pool. Raises OptionError if it cannot. None without one."""
    if not isinstance(device, Npu):
        return None
    chip, releases = hixl.chip_of(device.name), hixl.Releases.installed()
    if os.environ.get(ascend.FABRIC) == "1" and chip is not hixl.Chip.A3:
        log_once(f"{ascend.FABRIC} is ignored: only an A3 has fabric memory.")
    ascend.set_pool_defaults(os.environ, chip, releases)
    return ascend.pool_access(os.environ, chip, releases, settings)


class MooncakePool:
    """A `PoolBackend` over Mooncake's store client, with that protocol's rules for threads.

    Without a `device` it can only look names up, and opens no port. With one, it moves bytes to and from `buffers`,
    which must lie on that device. While it is suspended, a thread of its own tries to reach the master
    again. Before 0.3.12 Mooncake waits 30 s for a frozen master whatever we set, so callers keep their own deadlines.
    """

    def __init__(
        self, settings: PoolSettings, host: str, device: Device | None = None, buffers: Sequence[Region] = ()
    ) -> None:
        access = prepare_access(settings, device)
        prepare_environment()
        # Mooncake's `setup` holds the GIL, by default for 90 s if the master dies just after `master_answers`.
        os.environ.setdefault("MC_STORE_CLIENT_SETUP_RETRIES", "1")
        os.environ.setdefault("MC_RPC_TIMEOUT_MS", "3000")
        if settings.master_server_address.startswith(ETCD):
            os.environ[CLUSTER_VARIABLE] = cluster_id()  # In 0.3.11 the client's default is not the master's.
        try:
            from mooncake import store
        except ImportError as error:
            raise RuntimeError(f"the pool needs Mooncake and libibverbs1: {error}") from error
        # Mooncake tells neither its release nor, but for this text, its signatures.
        if settings.tenant_id != "default" and "tenant_id" not in (store.MooncakeDistributedStore.setup.__doc__ or ""):
            raise OptionError("'tenant_id' needs Mooncake 0.3.12 or later: upgrade it, or remove that key")
        self._library = store
        self._settings, self._host = settings, host
        self._device, self._buffers = device, buffers
        self._is_fabric = access is not None and access.link is ascend.PoolLink.FABRIC
        if access:  # Mooncake's NPU build has no other protocol.
            self._protocol, own_engine = "ascend", access.own_engine
            log_once(f"The KV pool is reached over {access.link.value}.")
        else:
            self._protocol = "tcp" if settings.protocol in ("", "ascend") else settings.protocol
            own_engine = self._protocol != "tcp" or settings.metadata_server != PEER_TO_PEER
        self._engine: MooncakeEngine | None = None  # The process's shared engine, unless the client starts its own.
        if device is not None and not own_engine:
            self._engine = shared_engine(host, device)
            self._engine.register(buffers)
        elif access and ":" in host:
            os.environ.setdefault("MC_USE_IPV6", "1")
        self.ssd_folder: ssd.OffloadFolder | None = None
        if device is not None and settings.enable_ssd_offload and settings.global_segment_size:
            self.ssd_folder = ssd.OffloadFolder(settings.ssd_offload_path, device.index)
            ssd.set_quotas(os.environ, settings)
        self._placement = store.ReplicateConfig()
        self._opened, self._closed = False, threading.Event()
        self._lock = threading.Lock()  # Orders `close` with whatever sets `client` or `available`.
        self.client: Any = None  # A MooncakeDistributedStore, which has no stubs.
        self.available = False

    def open(self) -> None:
        """Try to connect now, and failing that in the background. A second call does nothing.

        An engine that the client starts is started here, and so after the hand-off's. In the other order, Mooncake
        0.3.11 would put both on fabric memory.
        """
        if not self._opened:
            self._opened = True
            if not self._resume():
                self._recover_later("its master does not answer, or Mooncake's client did not start", RETRY_SECONDS)

    def suspend(self, reason: str, seconds: float = RETRY_SECONDS) -> None:
        """Be unavailable for `seconds`, and then until the master answers."""
        with self._lock:
            if not self.available:
                return
            self.available = False
        self._recover_later(reason, seconds)

    def _recover_later(self, reason: str, seconds: float) -> None:
        logger.warning("Going on without the KV pool at %s: %s", self._settings.master_server_address, reason)
        threading.Thread(target=self._recover, args=(seconds,), name="kv-pool", daemon=True).start()

    def _recover(self, seconds: float) -> None:
        if self._device:
            self._device.enter_thread()
        while not self._closed.wait(seconds):
            if self._resume():
                logger.info("The KV pool at %s is in use again", self._settings.master_server_address)
                return
            seconds = RETRY_SECONDS

    def _resume(self) -> bool:
        is_connected = self.connect()
        with self._lock:
            self.available = is_connected and not self._closed.is_set()
            return self.available

    def connect(self) -> bool:
        """Whether the master answers and a client exists. A client rejoins a restarted master by itself."""
        if not master_answers(self._settings.master_server_address) or self._closed.is_set():
            return False
        # It follows a new leader only some seconds after the election, and until then each of its calls would stall.
        if (client := self.client) and client.batch_is_exist([_PROBE_KEY])[0] in _MASTER_UNREACHABLE:
            return False
        client = client or self._new_client()
        with self._lock:
            self.client = None if self._closed.is_set() else client
            return self.client is not None

    def _new_client(self) -> Any:
        settings, client = self._settings, self._library.MooncakeDistributedStore()
        extra: dict[str, object] = {} if settings.tenant_id == "default" else {"tenant_id": settings.tenant_id}
        if self._device is None:
            arguments = self._host, PEER_TO_PEER, 0, 0, "rpc_only", ""
        else:
            name, protocol = self._host, self._protocol
            if self._engine:
                name, protocol = self._engine.name, self._engine.protocol
                extra["engine"] = self._engine.raw.get_engine()
            if self.ssd_folder:
                extra.update(enable_ssd_offload=True, ssd_offload_path=str(self.ssd_folder.path))
            sizes = int(settings.global_segment_size), 0 if self._is_fabric else int(settings.local_buffer_size)
            arguments = name, settings.metadata_server, *sizes, protocol, settings.device_name
        status = client.setup(*arguments, settings.master_server_address, **extra)
        # The shared engine has the buffers already, and fabric memory reaches an NPU's own without registration.
        if not self._engine and not self._is_fabric:
            for buffer in self._buffers:
                status = status or client.register_buffer(buffer.start, buffer.size)
        if status:
            logger.warning("Mooncake's store client did not start (status %d)", status)
            return None
        if self._device and settings.preferred_segment and settings.global_segment_size:
            self._placement.preferred_segment = client.get_hostname()
        return client

    def exist(self, names: list[str]) -> list[bool]:
        """Mooncake counts this as a use of the objects, and keeps them from eviction for the master's lease."""
        return [status == 1 for status in self._call("batch_is_exist", names)]

    def get(self, names: list[str], addresses: list[int], sizes: list[int]) -> list[int]:
        """Each object's size, or a negative status. The names must differ. After a failure, bytes may still land."""
        return self._call("batch_get_into_multi_buffers", names, [[a] for a in addresses], [[s] for s in sizes])

    def put(self, names: list[str], addresses: list[int], sizes: list[int]) -> list[int]:
        """Zero for each object that is stored, or a negative status."""
        statuses = [FULL] * len(names)
        for delay in EVICTION_DELAYS:
            if not (unplaced := [index for index, status in enumerate(statuses) if status == FULL]):
                break
            time.sleep(delay)
            results = self._call(
                "batch_put_from_multi_buffers",
                [names[index] for index in unplaced],
                [[addresses[index]] for index in unplaced],
                [[sizes[index]] for index in unplaced],
                self._placement,
            )
            for index, status in zip(unplaced, results, strict=True):
                statuses[index] = status
        return statuses

    def note(self, name: str) -> None:
        """Its value is whatever the first buffer begins with, since an NPU can send from nowhere else."""
        if self._call("batch_is_exist", [name]) == [0]:
            placement = self._library.ReplicateConfig()
            placement.with_hard_pin = True
            self._call("batch_put_from_multi_buffers", [name], [[self._buffers[0].start]], [[NOTE_BYTES]], placement)

    def put_pinned(self, name: str, value: bytes) -> int:
        """Store a small object that is never evicted, from a CPU that has connected. Zero, or a negative status."""
        assert self._device and self._engine
        buffer, placement = self._device.allocate_host(len(value)), self._library.ReplicateConfig()
        buffer.tensor.numpy().data[:] = value
        placement.with_hard_pin = True
        self._engine.register([buffer.region])
        try:
            return self.client.put_from(name, buffer.region.start, len(value), placement)
        finally:
            self._engine.unregister([buffer.region])

    def size(self, name: str) -> int:
        """The object's length, or a negative status."""
        return client.get_size(name) if (client := self._usable_client()) else MISSING

    def remove(self, name: str) -> None:
        if client := self._usable_client():
            client.remove(name, True)

    def _usable_client(self) -> Any:
        """The client, or None. The caller's reference keeps it alive through a call, even if the pool is closed."""
        return self.client if self.available else None

    def _call(self, method: str, names: list[str], *arguments: object) -> list[int]:
        """Make one of the client's batched calls. Without a status for every name, all count as unreachable."""
        client = self._usable_client()
        statuses = getattr(client, method)(names, *arguments) if names and client else []
        if not _MASTER_UNREACHABLE.isdisjoint(statuses):
            self.suspend("its master does not answer")
        for name, status in zip(names, statuses, strict=False):
            if status in _FILE_ERRORS:  # The master would go on listing it, so that no engine would write it again.
                self.remove(name)
        return statuses if len(statuses) == len(names) else [min(_MASTER_UNREACHABLE)] * len(names)

    def close(self) -> None:
        """Drop the client without closing it, since Mooncake crashes if a client is closed during a call.

        It ends with its last reference instead.
        """
        with self._lock:
            self._closed.set()
            client, self.client, self.available = self.client, None, False
        del client  # Outside the lock, since ending a client takes a second.
        if self.ssd_folder:
            self.ssd_folder.release()
        if self._engine:
            self._engine.unregister(self._buffers)
