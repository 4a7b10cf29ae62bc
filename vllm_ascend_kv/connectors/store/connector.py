"""The store connector. It only passes vLLM's calls to the scheduler half or the worker half."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from vllm_ascend_kv.connectors import compat, engine
from vllm_ascend_kv.connectors.admission import decode_only
from vllm_ascend_kv.connectors.base import BaseConnector
from vllm_ascend_kv.connectors.layers import LayerCache, uses_nz
from vllm_ascend_kv.connectors.store.scheduler import StoreScheduler
from vllm_ascend_kv.connectors.store.worker import StoreWorker
from vllm_ascend_kv.memory.layout import CacheGroup, Unsupported
from vllm_ascend_kv.options.connectors import StoreOptions, store_options
from vllm_ascend_kv.options.parsing import convert

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.distributed.kv_events import KVCacheEvent
    from vllm.forward_context import ForwardContext
    from vllm.v1.attention.backend import AttentionMetadata
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request


def is_keyed(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, options: StoreOptions) -> bool:
    """Whether the store finds and saves prefixes by their keys.

    False if this cache's prefixes cannot be reused and the store is only there for preempted requests. If it is there
    for more, that raises `Unsupported`.
    """
    groups = engine.supported_groups(vllm_config, kv_cache_config)
    if not groups:
        raise Unsupported("this model has no KV cache to store")
    try:
        _require_reusable(vllm_config, kv_cache_config, groups)
    except Unsupported:
        if options.load or options.save or not decode_only.uses_recompute_scheduler(vllm_config):
            raise
        return False
    return True


def _require_reusable(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, groups: list[CacheGroup]) -> None:
    if uses_nz(vllm_config):
        raise Unsupported("the store does not support enable_kv_nz, under which the rest of a hit cannot be prefilled")
    if any(group.recurrent for group in groups):
        raise Unsupported(
            "the store does not support recurrent state (Mamba, GDN) or rings; the hand-off connectors do"
        )
    parallel = vllm_config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise Unsupported("the store does not support context parallelism; the hand-off connectors do")
    for group, described in zip(groups, kv_cache_config.kv_cache_groups, strict=True):
        if any(compat.tokens_per_row(spec) > 1 for spec in compat.layer_specs(described).values()):
            raise Unsupported("the store does not support compressed KV caches (DeepSeek V4)")
        if any(compat.indexer_shards(spec) > 1 for spec in compat.layer_specs(described).values()):
            raise Unsupported("the store does not support an indexer that is split by tokens")
        if group.reach is None:
            continue
        if group.replayed or compat.is_a(getattr(described, "manager_cls", None), "DFlash"):
            raise Unsupported("the store does not support windows under bounded replay, or DFlash's")
        if any(compat.is_a(spec, "ChunkedLocal") for spec in compat.layer_specs(described).values()):
            raise Unsupported("the store needs --disable-hybrid-kv-cache-manager for chunked local attention")
        if compat.has_auxiliary_outputs(vllm_config):  # vLLM then shortens a connector's hits.
            raise Unsupported("the store needs --disable-hybrid-kv-cache-manager for auxiliary outputs with windows")


class AscendKVStoreConnector(BaseConnector):
    """Reuses KV from host memory, and from a Mooncake pool if one is configured."""

    _scheduler: StoreScheduler
    _worker: StoreWorker | None = None

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = store_options(vllm_config.kv_transfer_config)
        self.keeps_preempted_kv = self._options.restore
        if role == KVConnectorRole.SCHEDULER:
            keyed = is_keyed(vllm_config, kv_cache_config, self._options)
            admission = self._join_admission(engine.supported_groups(vllm_config, kv_cache_config))
            self._scheduler = StoreScheduler(
                vllm_config, kv_cache_config, admission, self._options, self._recorder, keyed
            )

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return convert("option 'use_layerwise'", extra_config.get("use_layerwise", False), bool)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    # The scheduler's calls.

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[Any, int]:
        pooled = self._scheduler.pooled_tokens(request, num_external_tokens)
        return compat.hit_sources(host=num_external_tokens - pooled, external_unspecified=pooled)

    def _expects_async_load(self, request: Request) -> bool:
        """A hit is not known yet. Beside a hand-off none is claimed, since a miss would hold back its loads."""
        if request.num_preemptions and self.has_preempted_request(request.request_id):
            return True
        is_beside_decoder = any(each.HANDS_OFF and each._kv_transfer_config.is_kv_consumer for each in self._siblings())
        return self._options.load_async and self._scheduler.may_load(request) and not is_beside_decoder

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.will_free_blocks

    def take_events(self) -> list[KVCacheEvent]:
        return self._scheduler.events.take()

    # A worker's calls.

    def register_kv_caches(self, kv_caches: dict[str, LayerCache]) -> None:
        keyed = is_keyed(self._vllm_config, self._kv_cache_config, self._options)
        cache = engine.local_cache(self._vllm_config, self._kv_cache_config, kv_caches)
        self.shutdown()  # A runner that profiles with a small cache registers twice.
        self._worker = StoreWorker(self._vllm_config, cache, self._options, self._recorder, keyed)

    def start_load_kv(self, forward_context: ForwardContext, **kwargs: Any) -> None:
        if self._worker:
            self._worker.before_forward()

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._worker and self._options.use_layerwise:
            self._worker.before_layer(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: LayerCache, attn_metadata: AttentionMetadata, **kwargs: Any
    ) -> None:
        if self._worker and self._options.use_layerwise:
            self._worker.after_layer(layer_name)
