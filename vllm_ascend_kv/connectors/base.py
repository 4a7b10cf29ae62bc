"""What all our connectors answer alike: admission, the handshake, completions, statistics and declarations."""

import weakref
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.connectors.admission import decode_only
from vllm_ascend_kv.connectors.admission.parking import Parking
from vllm_ascend_kv.connectors.admission.review import WAIT, Admission, Match, blocks_between
from vllm_ascend_kv.connectors.identity.metadata import IdentityQuery, IdentityReport
from vllm_ascend_kv.connectors.identity.worker import ModelWatcher
from vllm_ascend_kv.connectors.requests import drop_unusable_position_delta
from vllm_ascend_kv.connectors.stats import ConnectorStats, PromMetrics
from vllm_ascend_kv.engine_info import EngineInfo
from vllm_ascend_kv.identity.parameters import WeightSample
from vllm_ascend_kv.memory.layout import CacheGroup
from vllm_ascend_kv.metrics import Recorder, Samples
from vllm_ascend_kv.rendezvous.tickets import RESUBMITS, SEALED
from vllm_ascend_kv.store.jobs import JobReport


@dataclass
class Completions:
    """Request ids that one worker reports, each exactly once. Failed loads are in `received` too."""

    received: set[str] = field(default_factory=set)
    failed: dict[str, list[int]] = field(default_factory=dict)  # With the blocks that the load was to fill.


@dataclass
class StepMetadata(KVConnectorMetadata):
    """What any scheduler half tells its workers with a step."""

    # Only a worker can report a load error. Each request comes with the blocks that its load was to fill.
    failed_requests: dict[str, list[int]] = field(default_factory=dict)
    question: IdentityQuery | None = None

    def disown(self, has_other_weights: bool) -> None:
        """Share none of this step's KV: it was planned before the scheduler heard of new weights or adapters."""


@dataclass
class WorkerReports(KVConnectorWorkerMetadata):
    """What workers tell the scheduler after a step, beside completions."""

    reports: list[JobReport]
    answers: list[IdentityReport] = field(default_factory=list)

    def aggregate(self, other: "WorkerReports") -> "WorkerReports":
        return WorkerReports(self.reports + other.reports, self.answers + other.answers)


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    """One worker's descriptions, by connector name: vLLM 0.23's MultiConnector passes on only its first child's."""

    descriptions: dict[str, Any]
    weights: WeightSample | None = None


_connectors: "weakref.WeakSet[BaseConnector]" = weakref.WeakSet()


class BaseConnector(KVConnectorBase_V1, SupportsHMA):
    """An instance has a scheduler half or, once its cache is registered, a worker half."""

    HANDS_OFF: ClassVar[bool] = False
    keeps_victims = False  # Whether it has a host tier, configured by the operator, for preempted requests.
    _scheduler: Any
    _admission: Admission
    _worker: Any = None
    _watcher: ModelWatcher | None = None

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._recorder = Recorder()
        self._invalid_blocks: set[int] = set()
        self._failed_requests: dict[str, list[int]] = {}  # On their way to the workers, or back to the scheduler.
        self._refuses = False
        self._loads_async = False  # As the latest match said. vLLM allocates for that request before it asks again.
        _connectors.add(self)

    def _siblings(self) -> list["BaseConnector"]:
        """Our connectors of this scheduler or this worker, itself included."""
        return [c for c in _connectors if c._kv_cache_config is self._kv_cache_config and c.role == self.role]

    def _join_admission(self, groups: list[CacheGroup]) -> Admission:
        shared = (sibling._admission for sibling in self._siblings() if hasattr(sibling, "_admission"))
        admission = self._admission = next(shared, None) or Admission(self._vllm_config, groups)
        # A store leaves this to a hand-off beside it, ours or another package's, which may have the whole prompt.
        self._refuses = self.HANDS_OFF or admission.scheduler.is_for(self._vllm_config)
        if self.HANDS_OFF or not any(sibling.HANDS_OFF for sibling in self._siblings()):
            admission.why_no_prefill = decode_only.why_no_prefill(self._vllm_config)
        return admission

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._admission.ledger.block_pool = gpu_block_pool

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        match = self._parking.answer(request, num_computed_tokens)
        self._loads_async = match.is_async
        return match

    @cached_property
    def _parking(self) -> Parking:
        review = partial(self._admission.review, recorder=self._recorder if self._refuses else None)
        return Parking(self._match, review)

    def _match(self, request: Any, local_hit: int) -> Match:
        salt = request.cache_salt
        # With a new salt, vLLM has to look the request up in its prefix cache again.
        if not self._admission.identity.knows(request) or request.cache_salt != salt:
            return WAIT
        return self._scheduler.match(request, local_hit)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._admission.allocated(request, num_external_tokens > 0, self._loads_async)
        if num_external_tokens and self._admission.is_refused(request):
            start, num_external_tokens = request.num_tokens - num_external_tokens, 0
            targets = blocks_between(self._admission.groups, blocks.get_block_ids(), start, request.num_tokens)
            self._failed_requests[request.request_id] = targets
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def update_state_before_preempt(
        self, request: Any, block_ids: tuple[list[int], ...], num_computed_tokens: int
    ) -> bool:
        """vllm-ascend's recompute scheduler preempts the request if this is true, and otherwise cuts its answer short.

        Only our proxy can repair a cut answer. For any other client the request is preempted even without its KV,
        and then recomputed or, where that cannot be, refused.
        """
        if self._scheduler.swap_out(request, block_ids, num_computed_tokens):
            return True
        if not self._refuses:  # The hand-off beside this store decides, and another package's has its own proxy.
            return False
        is_repaired = (request.kv_transfer_params or {}).get(RESUBMITS) is True and request.num_output_tokens
        return not (is_repaired and decode_only.reports_ended_victims(self._vllm_config))

    def has_preempted_request(self, request_id: str) -> bool:
        """vllm-ascend's `MultiConnector` asks such a child before the others."""
        return self._scheduler.has_swapped_out(request_id)

    def build_connector_meta(self, scheduler_output: Any) -> StepMetadata:
        self._admission.scheduled(scheduler_output)
        self._parking.end_step()
        step = self._scheduler.build(scheduler_output)
        step.question = self._admission.identity.question(scheduler_output)
        step.failed_requests.update(self._failed_requests)
        self._failed_requests = {}
        self._keep_stepping()
        return step

    def update_connector_output(self, connector_output: Any) -> None:
        self._admission.received(connector_output.finished_recving or set())
        self._scheduler.receive(connector_output)
        if (reports := connector_output.kv_connector_worker_meta) and reports.answers:
            self._admission.identity.receive(reports.answers)
        self._parking.poll()
        self._keep_stepping()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_work or self._admission.has_work

    def _keep_stepping(self) -> None:
        self._admission.scheduler.keep_stepping(self, self.has_pending_push_work())

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """vLLM never has to keep a request's blocks, and with them its id: what is still needed is pinned."""
        self._admission.identity.finished(request)
        params = self._scheduler.finished(request, block_ids)
        self._admission.finished(request)
        self._keep_stepping()
        return False, params

    def bind_connector_metadata(self, connector_metadata: StepMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._watcher and connector_metadata.question:
            self._watcher.begin_step(connector_metadata.question)
            if self._watcher.has_unheard_change:
                connector_metadata.disown(self._watcher.has_unheard_weights)
        self._failed_requests.update(connector_metadata.failed_requests)
        if self._worker:
            self._worker.begin_step(connector_metadata)

    def handle_preemptions(self, kv_connector_metadata: StepMetadata) -> None:
        if self._worker:
            self._worker.swap_out(kv_connector_metadata)

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.end_step()

    def get_handshake_metadata(self) -> Handshake:
        siblings = self._siblings()
        watcher = self._watcher or ModelWatcher.of_calling_worker(self._vllm_config)
        for sibling in siblings:
            sibling._watcher = watcher
        descriptions = {c._kv_transfer_config.kv_connector: c._worker and c._worker.description() for c in siblings}
        return Handshake(descriptions, watcher.first_sample if watcher else None)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Any]) -> None:
        if not all(isinstance(handshake, Handshake) for handshake in metadata.values()):
            raise ValueError(f"{type(self).__name__} got another connector's handshake; vLLM 0.23 passes on only one")
        self._admission.identity.describe_workers([metadata[rank].weights for rank in sorted(metadata)])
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
            self._admission.identity.close()
        elif self._watcher:
            self._watcher.close()

    def reset_cache(self) -> bool:
        self._admission.identity.reset()
        self._scheduler.reset()
        return True

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def _take_completions(self) -> Completions:
        completions = self._worker.take_completions() if self._worker else Completions()
        completions.received.update(self._failed_requests)
        completions.failed.update(self._failed_requests)
        self._failed_requests = {}
        return completions

    def build_connector_worker_meta(self) -> WorkerReports | None:
        reports = self._worker.take_reports() if self._worker else None
        if self._watcher and (answers := self._watcher.take_answers()):
            return WorkerReports(reports.reports if reports else [], answers)
        return reports

    def on_new_request(self, request: Any) -> None:
        # Without a queue, vLLM's scheduler dies when a client that chooses its ids sends one twice.
        request.streaming_queue = request.streaming_queue or deque()
        # A client can send any type here through `vllm_xargs`, and vLLM's scheduler dies of all but a dictionary.
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None
        else:
            drop_unusable_position_delta(request, self._vllm_config.model_config.max_model_len)
            if self.HANDS_OFF and isinstance(sealed := request.kv_transfer_params.get(SEALED), dict):
                request.kv_transfer_params = dict(sealed)
        self._admission.identity.knows(request)  # It starts to find out.

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        completions = self._take_completions()
        self._invalid_blocks.update(*completions.failed.values())
        return set(), completions.received

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        completions = self._take_completions()
        return compat.transfer_results(completions.received, set(completions.failed))

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks, set()
        return blocks

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        samples = self._recorder.take()
        must_answer = compat.STATS_NEED_A_WORKER and self.role == KVConnectorRole.WORKER
        return ConnectorStats(samples) if samples or must_answer else None

    @classmethod
    def build_kv_connector_stats(cls, data: Samples | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: Any,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[Any]],
    ) -> PromMetrics:
        info = cls._describe_engine(vllm_config)
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues, info)

    @classmethod
    def _describe_engine(cls, vllm_config: Any) -> EngineInfo:
        """Runs in the API server, so that a proxy can read it before the first request."""
        return EngineInfo("store", vllm_config.kv_transfer_config.kv_role)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return compat.registers_memory()

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        """Sleep remaps the cache, which ends its registration with the transport."""
        return False
