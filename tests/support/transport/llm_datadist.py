"""A stand-in for CANN's `llm_datadist` that moves real bytes and holds its caller to the documented limits."""

import json
import threading
from dataclasses import dataclass
from enum import Enum
from math import prod

from tests.support.transport.remote_memory import Connection, Exporter, mode_selected_by

MAX_ADDRESSES = 240
HCCS_ALIGNMENT = 2 << 20
DISCONNECT_SECONDS = 30

LLMRole = Enum("LLMRole", "PROMPT DECODER")
Placement = Enum("Placement", "HOST DEVICE")
DataType = Enum("DataType", {"DT_INT8": 1, "DT_FLOAT16": 2, "DT_FLOAT": 4})
LLMStatusCode = Enum(
    "LLMStatusCode",
    "LLM_SUCCESS LLM_FAILED LLM_PARAM_INVALID LLM_TIMEOUT LLM_LINK_BUSY LLM_NOT_YET_LINK LLM_ALREADY_LINK"
    " LLM_LINK_FAILED LLM_KV_CACHE_NOT_EXIST",
)


class LLMException(RuntimeError):
    """The library's error, with its status code."""

    def __init__(self, message, status_code):
        super().__init__(message)
        self.status_code = status_code


def _require(condition, message, code="LLM_PARAM_INVALID"):
    if not condition:
        raise LLMException(message, LLMStatusCode[code])


def _statuses(code):
    return LLMStatusCode[code], [LLMStatusCode[code]]


@dataclass(slots=True)
class LLMConfig:
    """The settings that an instance starts with."""

    device_id: int | None = None
    listen_ip_info: str = ""
    local_comm_res: str | None = None
    transfer_backend: str | None = None
    enable_cache_manager: bool = False
    enable_remote_cache_accessible: bool = False
    sync_kv_timeout: int = 1000

    def generate_options(self):
        return {name: getattr(self, name) for name in self.__slots__}


@dataclass
class CacheDesc:
    """The number, shape and type of a cache's tensors."""

    num_tensors: int
    shape: list
    data_type: DataType
    placement: Placement = Placement.DEVICE


@dataclass
class BlocksCacheKey:
    """Names a cache that a cluster has registered."""

    cluster_id: int
    model_id: int = 0


@dataclass
class Cache:
    """The handle of a registered cache."""

    blocks: int
    block_bytes: int
    addresses: list

    def runs(self, layers, tensors_per_layer, blocks):
        _require(layers.step == 1 and len(layers), "a layer range has the step 1")
        _require(0 <= layers.start < layers.stop <= len(self.addresses) // tensors_per_layer, "no such layer")
        _require(all(type(block) is int and 0 <= block < self.blocks for block in blocks), "no such block")
        tensors = self.addresses[layers.start * tensors_per_layer : layers.stop * tensors_per_layer]
        return [address + block * self.block_bytes for address in tensors for block in blocks]


class LLMClusterInfo:
    """The two ends of a link."""

    remote_cluster_id = local = remote = None

    def append_local_ip_info(self, ip, port):
        self.local = ip, port

    def append_remote_ip_info(self, ip, port):
        self.remote = ip, port


class _Link:
    """A connection to one cluster."""

    def __init__(self, connection):
        self.connection, self.busy, self.ruined = connection, threading.Lock(), False
        self.cluster_id, self.mode, caches = json.loads(connection.greeting)
        self.caches = {int(model_id): Cache(**cache) for model_id, cache in caches.items()}


class LLMDataDist:
    """One instance of the library. It also serves as its own `cache_manager`."""

    instance = None

    def __init__(self, role, cluster_id):
        _require(isinstance(role, LLMRole) and 0 <= cluster_id < 1 << 64, "bad role or cluster id")
        self.cluster_id, self.cache_manager = cluster_id, self
        self.caches, self.links, self.pulls, self.links_made = {}, {}, [], 0
        self._links_lock, self.unlinks = threading.Lock(), 0

    def init(self, options):
        _require(LLMDataDist.instance is None, "Cannot init multiple LLMDataDists", "LLM_FAILED")
        _require(options["device_id"] is not None, "device_id is not set")
        _require(options["local_comm_res"] is not None, "link_clusters needs local_comm_res")
        _require(options["enable_remote_cache_accessible"], "A5 needs enable_remote_cache_accessible")
        host, port = options["listen_ip_info"].split(":")
        self.timeout = options["sync_kv_timeout"] / 1000
        self.mode = mode_selected_by(options["local_comm_res"])
        self._exporter = Exporter(host, int(port), self._describe)
        LLMDataDist.instance = self

    def _describe(self):
        caches = {key: vars(cache) for key, cache in self.caches.items()}
        return json.dumps([self.cluster_id, self.mode, caches]).encode()

    def register_blocks_cache(self, cache_desc, addrs, blocks_cache_key=None, remote_accessible=None):
        _require(not self.links_made, "caches are registered before linking")
        _require(type(addrs) is list and len(addrs) == cache_desc.num_tensors, "one address for each tensor")
        _require(len(self._exporter.ranges) + len(addrs) <= MAX_ADDRESSES, "more than 240 addresses")
        _require(blocks_cache_key.cluster_id == self.cluster_id, "the key names another cluster")
        _require(blocks_cache_key.model_id not in self.caches, "the key is taken")
        cache = Cache(cache_desc.shape[0], prod(cache_desc.shape[1:]) * cache_desc.data_type.value, addrs)
        size, ranges = cache.blocks * cache.block_bytes, self._exporter.ranges
        for address in addrs:
            _require(address % HCCS_ALIGNMENT == 0, "HCCS needs 2 MiB alignment")
            _require(all(address + size <= start or start + ranges[start] <= address for start in ranges), "overlap")
            ranges[address] = size
        self.caches[blocks_cache_key.model_id] = cache
        return cache

    def link_clusters(self, clusters, timeout=3000):
        (cluster,) = clusters
        _require(cluster.local and cluster.remote, "both addresses are needed")
        try:
            link = _Link(Connection(*cluster.remote, timeout / 1000))
        except OSError:
            return _statuses("LLM_LINK_FAILED")
        with self._links_lock:
            if link.mode != self.mode or cluster.remote_cluster_id in self.links:
                link.connection.close()
                return _statuses("LLM_LINK_FAILED" if link.mode != self.mode else "LLM_ALREADY_LINK")
            self.links[cluster.remote_cluster_id] = link
            self.links_made += 1
        return _statuses("LLM_SUCCESS")

    def unlink_clusters(self, clusters, timeout=3000, force=False):
        """Ignores `timeout` and `force`, waits for the peer under the lock that pulls need, and always forgets it."""
        (cluster,) = clusters
        self.unlinks += 1
        with self._links_lock:
            if (link := self.links.pop(cluster.remote_cluster_id, None)) is None:
                return _statuses("LLM_SUCCESS")
            with link.busy:
                if not link.ruined:  # Nothing promises that unlinking stops a failed pull's bytes.
                    link.connection.close()
                try:
                    Connection(*cluster.remote, DISCONNECT_SECONDS).close()
                except OSError:
                    return _statuses("LLM_FAILED")
        return _statuses("LLM_SUCCESS")

    def pull_blocks(self, src_cache_key, dst_cache, src_blocks, dst_blocks, **options):
        with self._links_lock:
            link = self.links.get(src_cache_key.cluster_id)
        _require(link and link.cluster_id == src_cache_key.cluster_id, "no link", "LLM_NOT_YET_LINK")
        _require(not link.ruined, "the link was ruined by an earlier failure", "LLM_FAILED")
        source = link.caches.get(src_cache_key.model_id)
        _require(source, "no such cache", "LLM_KV_CACHE_NOT_EXIST")
        _require(source.block_bytes == dst_cache.block_bytes, "the block sizes differ")
        per_layer = options.get("tensor_num_per_layer", 2)
        sources = source.runs(options["src_layer_range"], per_layer, src_blocks)
        targets = dst_cache.runs(options["dst_layer_range"], per_layer, dst_blocks)
        _require(0 < len(sources) == len(targets), "the two sides differ in length")
        _require(link.busy.acquire(blocking=False), "the link is in use", "LLM_LINK_BUSY")
        self.pulls.append((src_cache_key.model_id, options["src_layer_range"]))
        try:
            link.connection.read(
                [(*run, source.block_bytes) for run in zip(sources, targets, strict=True)], self.timeout
            )
        except OSError as error:
            link.ruined = True
            _require(False, str(error), "LLM_TIMEOUT" if isinstance(error, TimeoutError) else "LLM_FAILED")
        finally:
            link.busy.release()

    def finalize(self):
        locks = [self._links_lock, *(link.busy for link in self.links.values())]
        _require(not any(lock.locked() for lock in locks), "finalize must run alone")
        self._exporter.close()
        LLMDataDist.instance = None
