"""The hand-off connectors. They only pass vLLM's calls to the scheduler half or the worker half."""

from typing import Any, ClassVar

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from vllm_ascend_kv.config import handoff_options, log_once
from vllm_ascend_kv.connectors import engine
from vllm_ascend_kv.connectors.base import Connector
from vllm_ascend_kv.connectors.handoff_scheduler import HandoffScheduler
from vllm_ascend_kv.connectors.handoff_step import Step
from vllm_ascend_kv.connectors.handoff_worker import HandoffWorker

DEFAULT_KV_PORT = 14579


class AscendKVLayerwiseConnector(Connector):
    """D reads each layer's KV from P while P computes the next ones."""

    LAYERWISE: ClassVar[bool] = True
    _scheduler: HandoffScheduler
    _worker: HandoffWorker | None = None

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        config = vllm_config.kv_transfer_config
        self._options = handoff_options(config)
        if role == KVConnectorRole.SCHEDULER:
            if config.kv_port != DEFAULT_KV_PORT:
                log_once("kv_port is no longer needed: free ports are chosen. The option 'ports' sets their range.")
            self._scheduler = HandoffScheduler(vllm_config, kv_cache_config, self._options, self._recorder)

    # The scheduler's calls.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._scheduler.bind_block_pool(gpu_block_pool)

    def on_new_request(self, request: Any) -> None:
        super().on_new_request(request)
        self._scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        return self._scheduler.match(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.build(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.finished_recving:
            self._scheduler.received(connector_output.finished_recving)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finished(request)

    # A worker's calls.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        cache = engine.local_cache(self._vllm_config, self._kv_cache_config, kv_caches)
        self.shutdown()  # A runner that profiles with a small cache registers twice.
        layerwise = self.LAYERWISE or self._options.use_layerwise
        self._worker = HandoffWorker(self._vllm_config, cache, self._options, self._recorder, layerwise)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads start at binding, since this call may come only after the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only when its whole load is confirmed."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        if self._worker:
            self._worker.layer_done(layer_name)

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.end_step()


class AscendKVPullConnector(AscendKVLayerwiseConnector):
    """The same hand-off without layer hooks: all layers are announced when a step ends."""

    LAYERWISE = False
