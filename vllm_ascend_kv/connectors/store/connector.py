"""The store connector. It only passes vLLM's calls to the scheduler half or the worker half."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from vllm_ascend_kv.connectors import compat, engine
from vllm_ascend_kv.connectors.base import BaseConnector
from vllm_ascend_kv.connectors.layers import LayerCache
from vllm_ascend_kv.connectors.store.policies import is_keyed
from vllm_ascend_kv.connectors.store.scheduler import StoreScheduler
from vllm_ascend_kv.connectors.store.worker import StoreWorker
from vllm_ascend_kv.options.connectors import store_options
from vllm_ascend_kv.options.parsing import convert

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.distributed.kv_events import KVCacheEvent
    from vllm.forward_context import ForwardContext
    from vllm.v1.attention.backend import AttentionMetadata
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request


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

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return () if self._scheduler.needs_replay(request) else super().get_loaded_kv_cache_group_ids(request)

    def _expects_async_load(self, request: Request) -> bool:
        """A hit is not known yet. Beside a hand-off none is claimed, since a miss would hold back its loads."""
        if request.num_preemptions and self.has_preempted_request(request.request_id):
            return True
        is_beside_decoder = any(each.HANDS_OFF and each._kv_transfer_config.is_kv_consumer for each in self._siblings())
        return self._scheduler.loads_async and self._scheduler.may_load(request) and not is_beside_decoder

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

    def wait_for_layer_load_ready(self, layer_name: str) -> None:
        """vllm-ascend's KVPP calls this before it broadcasts a layer. Under KVPP every load ends before its step."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: LayerCache, attn_metadata: AttentionMetadata, **kwargs: Any
    ) -> None:
        if self._worker and self._options.use_layerwise:
            self._worker.after_layer(layer_name)
