"""The transport `datadist`. LLM-DataDist moves whole pages of registered tensors; all else goes through staging."""

import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from vllm_ascend_kv.control.addresses import join_address, split_address
from vllm_ascend_kv.control.messages import Number
from vllm_ascend_kv.memory.cutting import RunBatch, cut
from vllm_ascend_kv.memory.plan import Plan
from vllm_ascend_kv.transport.backends.datadist_pages import (
    MAX_TENSORS,
    PagedCache,
    PageMap,
    by_page,
    is_paged,
    paged_caches,
    pulls_for,
)
from vllm_ascend_kv.transport.base import BlockingLink, Link, ReadError, Transport, WorkerResources
from vllm_ascend_kv.transport.messages import Endpoint

PULL_TIMEOUT_MS = 5000
LINK_TIMEOUT_MS = 10_000
UNLINK_TIMEOUT_MS = 1000
BATCH_BYTES = 64 << 20
BATCH_PAGES = 8192


class _DataDistDetails(msgspec.Struct, frozen=True, array_like=True):
    """`Endpoint.details`: the id under which LLM-DataDist knows a worker, and the caches that it registered."""

    cluster: Number
    caches: Annotated[tuple[PagedCache, ...], msgspec.Meta(min_length=1, max_length=MAX_TENSORS)]


class _DataDistLink(BlockingLink):
    """Pulls pages from one peer, which LLM-DataDist calls a cluster."""

    def __init__(self, transport: "_DataDistTransport", peer: Endpoint, wake: Callable[[], None]) -> None:
        details = msgspec.msgpack.decode(peer.details, type=_DataDistDetails)
        self._transport = transport
        self._ours, self._theirs = transport.pages, PageMap(details.caches)
        self._cluster = transport.library.LLMClusterInfo()
        self._cluster.remote_cluster_id = details.cluster
        self._cluster.append_local_ip_info(*split_address(transport.address))
        self._cluster.append_remote_ip_info(*split_address(peer.address))
        self._link_lock = transport.lock_for(details.cluster)
        if not self._link_lock.acquire(timeout=2 * LINK_TIMEOUT_MS / 1000):
            raise TimeoutError(f"the previous link to {peer.address} is still in use")
        self._linked = True
        try:
            status, _ = transport.engine.link_clusters([self._cluster], LINK_TIMEOUT_MS)
            if status != transport.library.LLMStatusCode.LLM_SUCCESS:
                raise ReadError("transport", f"LLM-DataDist could not link to {peer.address}: {status}")
        except BaseException:
            self.disconnect()
            raise
        super().__init__(transport.device, wake)

    def reads_directly(self, plan: Plan) -> NDArray[np.bool_]:
        return is_paged(plan, self._theirs, self._ours)

    def batches(self, plan: Plan) -> Iterator[RunBatch]:
        plan = by_page(plan, self._ours)
        return map(RunBatch.of, cut(plan, max(BATCH_BYTES, int(plan.length.max())), BATCH_PAGES))

    def read(self, batch: RunBatch) -> None:
        library, manager = self._transport.library, self._transport.engine.cache_manager
        # The last page of a slot may be partly filled. It moves whole, and stays within the slot.
        for pull in pulls_for(by_page(Plan.of(*batch), self._ours), self._theirs, self._ours):
            try:
                manager.pull_blocks(
                    library.BlocksCacheKey(self._cluster.remote_cluster_id, pull.source_cache),
                    self._transport.caches[pull.target_cache],
                    pull.source_pages,
                    pull.target_pages,
                    src_layer_range=range(pull.first_source, pull.first_source + pull.tensors),
                    dst_layer_range=range(pull.first_target, pull.first_target + pull.tensors),
                    tensor_num_per_layer=1,
                )
            except library.LLMException as error:
                self.disconnect()  # After a timeout LLM-DataDist's link is unusable, so the next read makes another.
                if error.status_code != library.LLMStatusCode.LLM_PARAM_INVALID:
                    # The library does not tell when the device has stopped writing, so wait out its timeout once more.
                    time.sleep(PULL_TIMEOUT_MS / 1000)
                raise ConnectionError(f"LLM-DataDist's status was {error.status_code}") from error

    def disconnect(self) -> None:
        if not self._linked:
            return
        self._linked = False
        library = self._transport.library
        try:
            for force in (False, True):  # A forced unlink needs no answer, but leaves the peer's end behind.
                with suppress(library.LLMException):
                    status, _ = self._transport.engine.unlink_clusters([self._cluster], UNLINK_TIMEOUT_MS, force)
                    if status == library.LLMStatusCode.LLM_SUCCESS:
                        break
        finally:
            self._link_lock.release()


class _DataDistTransport(Transport):
    """The process's LLM-DataDist instance, with the worker's staging and cache tensors registered as paged caches."""

    def __init__(self, worker: WorkerResources) -> None:
        if ":" in worker.host:
            raise ValueError(f"the transport 'datadist' needs an IPv4 `host`, not {worker.host}")
        try:
            import llm_datadist as library
        except ImportError as error:
            raise RuntimeError(f"the transport 'datadist' needs CANN's llm_datadist: {error}") from error
        self.library, self.device = library, worker.device
        self.address = join_address(worker.host, _free_port(worker.host, worker.options.port_range()))
        details = _DataDistDetails(
            secrets.randbits(62), paged_caches(worker.layout, worker.regions, worker.staging.region)
        )
        self.details, self.pages = msgspec.msgpack.encode(details), PageMap(details.caches)
        self._link_locks: weakref.WeakValueDictionary[int, threading.Semaphore] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

        config = library.LLMConfig()
        config.device_id, config.listen_ip_info = worker.device.index, self.address
        config.local_comm_res, config.transfer_backend = "", "hixl"  # So that no rank table is needed.
        config.enable_cache_manager = config.enable_remote_cache_accessible = True
        config.sync_kv_timeout = PULL_TIMEOUT_MS
        worker.device.enter_thread()
        self.engine = library.LLMDataDist(library.LLMRole.PROMPT, details.cluster)  # The role is only a label.
        self.engine.init(config.generate_options())
        try:
            self.caches = [
                self._register(details.cluster, number, cache) for number, cache in enumerate(details.caches)
            ]
        except BaseException:
            self.engine.finalize()
            raise

    def _register(self, cluster: int, number: int, cache: PagedCache) -> object:
        """Return the library's handle of the cache, which a pull names as its target."""
        library, shape = self.library, [cache.pages, cache.page_bytes]
        description = library.CacheDesc(len(cache.addresses), shape, library.DataType.DT_INT8, library.Placement.DEVICE)
        key = library.BlocksCacheKey(cluster, number)
        return self.engine.cache_manager.register_blocks_cache(description, list(cache.addresses), key)

    def lock_for(self, cluster: int) -> threading.Semaphore:
        """The lock that a link holds while it lives.

        LLM-DataDist allows one link to a cluster, so a new one must wait until the failed one before it is gone.
        """
        with self._lock:
            return self._link_locks.setdefault(cluster, threading.Semaphore())

    def connect(self, peer: Endpoint, wake: Callable[[], None]) -> Link:
        return _DataDistLink(self, peer, wake)

    def close(self) -> None:
        self.engine.finalize()


def _free_port(host: str, ports: range | None) -> int:
    """Find a port for LLM-DataDist, which cannot pick one. The order is random, as a host's workers search at once."""
    candidates = list(ports or (0,))
    secrets.SystemRandom().shuffle(candidates)
    for port in candidates:
        with socket.socket() as probe, suppress(OSError):
            probe.bind((host, port))
            return probe.getsockname()[1]
    raise OSError(f"LLM-DataDist finds no free port on {host}; see the options `host` and `ports`")


open_transport = _DataDistTransport
