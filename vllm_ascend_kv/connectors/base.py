"""What all our connectors answer alike: the handshake, completions, statistics, and what they declare to vLLM."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorRole,
    SupportsHMA,
)

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.connectors.stats import PromMetrics, Stats
from vllm_ascend_kv.metrics import Recorder, Samples


@dataclass
class Completions:
    """Request ids that one worker reports, each exactly once. Failed loads are in `received` too."""

    sent: set[str] = field(default_factory=set)
    received: set[str] = field(default_factory=set)
    failed: dict[str, list[int]] = field(default_factory=dict)  # With the blocks that the load was to fill.


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    """One worker's descriptions, by connector name: vLLM 0.23's MultiConnector passes on only its first child's."""

    descriptions: dict[str, Any]


_connectors: "weakref.WeakSet[Connector]" = weakref.WeakSet()


class Connector(KVConnectorBase_V1, SupportsHMA):
    """An instance has a scheduler half or, once its cache is registered, a worker half."""

    _scheduler: Any
    _worker: Any = None

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._recorder = Recorder()
        self._invalid_blocks: set[int] = set()
        _connectors.add(self)

    def get_handshake_metadata(self) -> Handshake:
        siblings = [c for c in _connectors if c._kv_cache_config is self._kv_cache_config and c.role == self.role]
        return Handshake({c._kv_transfer_config.kv_connector: c._worker and c._worker.description() for c in siblings})

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Any]) -> None:
        if not all(isinstance(handshake, Handshake) for handshake in metadata.values()):
            raise ValueError(f"{type(self).__name__} got another connector's handshake; vLLM 0.23 passes on only one")
        self._scheduler.describe_workers(
            [metadata[rank].descriptions[self._kv_transfer_config.kv_connector] for rank in sorted(metadata)]
        )

    set_xfer_handshake_metadata = set_xfer_handshake_metadata_pp_aware

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """vLLM would not zero these groups' new blocks, and a load may fill only part of its last."""
        return ()

    def shutdown(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()
        if self.role == KVConnectorRole.SCHEDULER:
            self._scheduler.close()

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def _take_completions(self) -> Completions:
        return self._worker.take_completions() if self._worker else Completions()

    def on_new_request(self, request: Any) -> None:
        # A client can send any type here through `vllm_xargs`, and vLLM's scheduler dies of all but a dictionary.
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None
        else:  # This key serves prompts that come without their media. vLLM's worker dies of a large value.
            request.kv_transfer_params.pop("mrope_position_delta", None)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        completions = self._take_completions()
        self._invalid_blocks.update(*completions.failed.values())
        return completions.sent, completions.received

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        completions = self._take_completions()
        return compat.transfer_results(completions.sent, completions.received, set(completions.failed))

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks, set()
        return blocks

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def get_kv_connector_stats(self) -> Stats | None:
        samples = self._recorder.take()
        must_answer = compat.STATS_NEED_A_WORKER and self.role == KVConnectorRole.WORKER
        return Stats(samples) if samples or must_answer else None

    @classmethod
    def build_kv_connector_stats(cls, data: Samples | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: Any,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[Any]],
    ) -> PromMetrics:
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return compat.registers_memory()

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        """Sleep remaps the cache, which ends its registration with the transport."""
        return False
