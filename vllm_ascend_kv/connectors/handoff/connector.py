"""The hand-off connectors. They only pass vLLM's calls to the scheduler half or the worker half."""

from __future__ import annotations

import contextlib
import json
import os
from typing import TYPE_CHECKING, Any, ClassVar

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.platforms import current_platform

from vllm_ascend_kv.connectors import engine
from vllm_ascend_kv.connectors.admission import decode_only
from vllm_ascend_kv.connectors.base import BaseConnector
from vllm_ascend_kv.connectors.handoff.scheduler import HandoffScheduler
from vllm_ascend_kv.connectors.handoff.worker import HandoffWorker
from vllm_ascend_kv.connectors.identity.fingerprint import expects_weight_updates, handoff_fingerprint
from vllm_ascend_kv.connectors.layers import LayerCache
from vllm_ascend_kv.engine_info import CHANGING_WEIGHTS, EngineInfo
from vllm_ascend_kv.memory.layout import Unsupported
from vllm_ascend_kv.options.connectors import handoff_options
from vllm_ascend_kv.options.names import NAMES
from vllm_ascend_kv.options.parsing import OptionError, log_once
from vllm_ascend_kv.transport import hixl

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.forward_context import ForwardContext
    from vllm.v1.attention.backend import AttentionMetadata
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request


DEFAULT_KV_PORT = 14579


class AscendKVLayerwiseConnector(BaseConnector):
    """D reads each layer's KV from P while P computes the next ones."""

    HANDS_OFF = True
    LAYERWISE: ClassVar[bool] = True
    _scheduler: HandoffScheduler
    _worker: HandoffWorker | None = None

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        config = vllm_config.kv_transfer_config
        self._options = handoff_options(config)
        if role == KVConnectorRole.SCHEDULER:
            if config.kv_port != DEFAULT_KV_PORT:
                log_once("kv_port is no longer needed: free ports are chosen. The option 'ports' sets their range.")
            admission = self._join_admission(engine.supported_groups(vllm_config, kv_cache_config))
            self._scheduler = HandoffScheduler(vllm_config, kv_cache_config, admission, self._options, self._recorder)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """Keep the layout that the replaced connector chose. Another package's store may hold KV in it."""
        name, model = NAMES.get(vllm_config.kv_transfer_config.kv_connector), vllm_config.model_config
        is_wanted = name and name.asks_for_hnd and model is not None and not model.use_mla
        return "HND" if is_wanted and current_platform.device_type == "npu" else None

    @classmethod
    def _describe_engine(cls, vllm_config: VllmConfig) -> EngineInfo:
        config = vllm_config.kv_transfer_config
        identity = {}
        with contextlib.suppress(OptionError):  # An API server on a host of its own may not have the weights.
            identity = handoff_fingerprint(vllm_config, handoff_options(config))
            if expects_weight_updates(vllm_config):
                identity["weights"] = CHANGING_WEIGHTS
        scheduler = "recompute" if decode_only.uses_recompute_scheduler(vllm_config) else ""
        model = vllm_config.model_config
        return EngineInfo(
            "handoff",
            config.kv_role,
            json.dumps(identity),
            decode_only.why_no_prefill(vllm_config),
            scheduler,
            str(model.max_model_len),
            ",".join(sorted(model.get_diff_sampling_param())),
        )

    @property
    def requires_kv_delivery(self) -> bool:
        """A prefill's blocks are pinned with its last chunk, so a preemption after that need not drop its token."""
        return False

    # The scheduler's calls.

    def on_new_request(self, request: Request) -> None:
        super().on_new_request(request)
        # The hand-off begins now, or from a later `update_connector_output` if the workers must report first.
        self._admission.identity.when_known(request, self._scheduler.add)

    def _expects_async_load(self, request: Request) -> bool:
        if request.num_preemptions:
            return self.has_preempted_request(request.request_id)
        params = request.kv_transfer_params or {}
        has_prefiller = params.get("do_remote_prefill") and not params.get("prefill_failed")
        return bool(has_prefiller) and self._kv_transfer_config.is_kv_consumer

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """A load brings the recurrent state, so the attention blocks that D has cached beyond its own state count."""
        return self._kv_transfer_config.is_kv_consumer and self._admission.hits.can_be_completed

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.will_free_blocks

    # A worker's calls.

    def register_kv_caches(self, kv_caches: dict[str, LayerCache]) -> None:
        cache = engine.local_cache(self._vllm_config, self._kv_cache_config, kv_caches)
        self.shutdown()  # A runner that profiles with a small cache registers twice.
        self._require_first_place()
        if cache.device.kind == "npu" and not self._may_have_pool():
            hixl.drop_relay_buffers(os.environ, hixl.Releases.installed())
        layerwise = self.LAYERWISE or self._options.use_layerwise
        swaps = self._needs_swap_space()
        self._worker = HandoffWorker(self._vllm_config, cache, self._options, self._recorder, layerwise, swaps)

    def unregister_kv_caches(self) -> None:
        """vLLM is about to unmap the cache."""
        if self._worker:
            self._worker.sleep()

    def restore_kv_caches(self) -> None:
        if self._worker:
            self._worker.wake()

    def _require_first_place(self) -> None:
        """On an engine that cannot prefill, no other package's store may come before the hand-off.

        `MultiConnector` loads the first hit, and such a store may offer a partial one that cannot be finished.
        """
        if reason := decode_only.why_no_prefill(self._vllm_config):
            classes = engine.connector_classes(self._vllm_config)
            place = classes.index(type(self)) if type(self) in classes else 0
            for earlier in classes[:place]:
                if not hasattr(earlier, "has_preempted_request"):
                    raise Unsupported(
                        f"list the hand-off before {earlier.__name__} in 'connectors': this engine could not "
                        f"prefill the rest of a partial hit ({reason})"
                    )

    def _may_have_pool(self) -> bool:
        """Whether any other connector runs in this worker."""
        return engine.connector_classes(self._vllm_config) != [type(self)]

    def _needs_swap_space(self) -> bool:
        """The recompute scheduler needs a host tier for preempted requests, unless another connector keeps their KV."""
        foreign = [cls for cls in engine.connector_classes(self._vllm_config) if not issubclass(cls, BaseConnector)]
        return (
            decode_only.uses_recompute_scheduler(self._vllm_config)
            and not any(sibling.keeps_preempted_kv for sibling in self._siblings())
            and not any(hasattr(cls, "update_state_before_preempt") for cls in foreign)
        )

    def start_load_kv(self, forward_context: ForwardContext, **kwargs: Any) -> None:
        """Loads have started in `bind_connector_metadata`, since this call may come only after the forward pass."""
        if self._worker:
            self._worker.before_forward()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Nothing to wait for: a request runs only when its whole load is confirmed."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: LayerCache, attn_metadata: AttentionMetadata, **kwargs: Any
    ) -> None:
        if self._worker:
            self._worker.layer_done(layer_name)


class AscendKVPullConnector(AscendKVLayerwiseConnector):
    """The same hand-off without layer hooks: all layers are announced when a step ends."""

    LAYERWISE = False
