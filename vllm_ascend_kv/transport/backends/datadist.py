"""The transport `datadist`. LLM-DataDist moves whole pages of registered tensors; all else goes through staging."""

import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from vllm_ascend_kv.control.addresses import join_address, split_address
from vllm_ascend_kv.control.messages import Number
from vllm_ascend_kv.memory.cutting import RunBatch, cut
from vllm_ascend_kv.memory.device import Device, Npu
from vllm_ascend_kv.memory.plan import Plan
from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.transport import hixl
from vllm_ascend_kv.transport.backends.datadist_calls import DataDistCalls
from vllm_ascend_kv.transport.backends.datadist_pages import (
    MAX_TENSORS,
    PagedCache,
    PageMap,
    PagePull,
    by_page,
    is_paged,
    paged_caches,
    pulls_for,
)
from vllm_ascend_kv.transport.base import BlockingLink, Link, ReadError, Transport, WorkerResources
from vllm_ascend_kv.transport.messages import Endpoint

logger = logging.getLogger("vllm.ascend_kv")

LINK_TIMEOUT_MS = 10_000
IDLE_UNLINK_SECONDS = 600.0  # How long the unlinking of an unused link waits for a lull.
CLOSE_SECONDS = 5.0
BATCH_BYTES = 64 << 20
BATCH_PAGES = 8192


class _DataDistDetails(msgspec.Struct, frozen=True, array_like=True):
    """`Endpoint.details`: the id under which LLM-DataDist knows a worker, and the caches that it registered."""

    cluster: Number
    caches: Annotated[tuple[PagedCache, ...], msgspec.Meta(min_length=1, max_length=MAX_TENSORS)]


class _DataDistLink(BlockingLink):
    """Pulls pages from one peer, which LLM-DataDist calls a cluster.

    Once it is made, only its own thread calls the library.
    """

    def __init__(self, transport: "_DataDistTransport", peer: Endpoint, wake: Callable[[], None]) -> None:
        details = msgspec.msgpack.decode(peer.details, type=_DataDistDetails)
        self._transport = transport
        self._ours, self._theirs = transport.pages, PageMap(details.caches)
        self._cluster = transport.library.LLMClusterInfo()
        self._cluster.remote_cluster_id = details.cluster
        self._cluster.append_local_ip_info(*split_address(transport.address))
        self._cluster.append_remote_ip_info(*split_address(peer.address))
        if not transport.calls.reserve(details.cluster, 2 * LINK_TIMEOUT_MS / 1000):
            raise TimeoutError(f"the previous link to {peer.address} is still in use")
        try:
            with transport.calls.call():
                status, _ = transport.engine.link_clusters([self._cluster], LINK_TIMEOUT_MS)
            if status != transport.library.LLMStatusCode.LLM_SUCCESS:
                raise ReadError("transport", f"LLM-DataDist could not link to {peer.address}: {status}")
        except BaseException:
            transport.calls.release(details.cluster)
            raise
        self._linked = True
        super().__init__(transport.device, wake)

    def reads_directly(self, plan: Plan) -> NDArray[np.bool_]:
        return is_paged(plan, self._theirs, self._ours)

    def batches(self, plan: Plan) -> Iterator[RunBatch]:
        plan = by_page(plan, self._ours)
        return map(RunBatch.of, cut(plan, max(BATCH_BYTES, int(plan.length.max())), BATCH_PAGES))

    def read(self, batch: RunBatch) -> None:
        library = self._transport.library
        # The last page of a slot may be partly filled. It moves whole, and stays within the slot.
        pulls = pulls_for(by_page(Plan.of(*batch), self._ours), self._theirs, self._ours)
        try:
            with self._transport.calls.call():
                for pull in pulls:
                    self._pull(pull)
        except library.LLMException as error:
            if error.status_code != library.LLMStatusCode.LLM_PARAM_INVALID:  # Which has started nothing.
                self._wait_until_quiet()
            raise ConnectionError(f"LLM-DataDist's status was {error.status_code}") from error

    def _pull(self, pull: PagePull) -> None:
        self._transport.engine.cache_manager.pull_blocks(
            self._transport.library.BlocksCacheKey(self._cluster.remote_cluster_id, pull.source_cache),
            self._transport.caches[pull.target_cache],
            pull.source_pages,
            pull.target_pages,
            src_layer_range=range(pull.first_source, pull.first_source + pull.tensors),
            dst_layer_range=range(pull.first_target, pull.first_target + pull.tensors),
            tensor_num_per_layer=1,
        )

    def _wait_until_quiet(self) -> None:
        """The library does not tell when the network card has stopped writing: unlink, and wait out its retries."""
        seconds = self._transport.quiet_seconds
        quiet_at = time.monotonic() + seconds
        self._unlink(patience=seconds)
        time.sleep(max(0.0, quiet_at - time.monotonic()))

    def disconnect(self) -> None:
        self._unlink(patience=0.0 if self._transport.closing else IDLE_UNLINK_SECONDS)

    def _unlink(self, patience: float) -> None:
        """End the link, in a lull between other peers' pulls if one comes within `patience` seconds.

        The library holds up every pull while it unlinks, which takes 30 s if the peer is silent. It ignores the timeout
        and `force`, and forgets the link even if it reports a failure, so one call is enough.
        """
        if not self._linked:
            return
        self._linked = False
        calls, cluster = self._transport.calls, self._cluster.remote_cluster_id
        try:
            calls.wait_for_lull(cluster, patience)
            with suppress(self._transport.library.LLMException, ConnectionError), calls.call():
                self._transport.engine.unlink_clusters([self._cluster], LINK_TIMEOUT_MS)
        finally:
            calls.release(cluster)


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
        self.calls = DataDistCalls()
        self.quiet_seconds = hixl.card_timeout_ms(os.environ) / 1000
        resources, mode = _choose_mode(worker.device)
        self.link_mode = str(mode)

        config = library.LLMConfig()
        config.device_id, config.listen_ip_info = worker.device.index, self.address
        config.local_comm_res, config.transfer_backend = resources, "hixl"  # So that no rank table is needed.
        config.enable_cache_manager = config.enable_remote_cache_accessible = True
        config.sync_kv_timeout = hixl.transfer_timeout_ms(os.environ)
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

    def connect(self, peer: Endpoint, wake: Callable[[], None]) -> Link:
        if conflict := hixl.mode_conflict(self.link_mode, peer.link_mode):
            raise ReadError("incompatible", conflict)
        return _DataDistLink(self, peer, wake)

    def close(self) -> None:
        if self.calls.close(CLOSE_SECONDS):
            self.engine.finalize()
        else:  # `finalize` must run alone. The end of the process frees as much.
            logger.warning("LLM-DataDist still waits for a silent peer, and is left running")


def _choose_mode(device: Device) -> tuple[str, hixl.LinkMode]:
    """The library's `local_comm_res`, and the mode that it selects. No other setting of the mode reaches HIXL."""
    releases = hixl.Releases.installed()
    chip = hixl.chip_of(device.name if isinstance(device, Npu) else "")
    settings = {name: value for name, value in os.environ.items() if name == hixl.MODE_VARIABLE}
    hixl.set_default_mode(settings, releases, chip)
    if chip is hixl.Chip.A5 and not settings[hixl.MODE_VARIABLE]:
        raise OptionError(f"LLM-DataDist on an A5 cannot run with an empty {hixl.MODE_VARIABLE}: unset it")
    mode = hixl.link_mode(settings, chip, releases)
    hixl.log_mode("LLM-DataDist", mode, chip, releases)
    return settings[hixl.MODE_VARIABLE], mode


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
