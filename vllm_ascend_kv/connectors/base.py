"""What all our connectors do alike: admission, the handshake, completions, statistics and declarations to vLLM."""

from __future__ import annotations

import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole, SupportsHMA

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.connectors.admission import decode_only
from vllm_ascend_kv.connectors.admission.parking import Parking
from vllm_ascend_kv.connectors.admission.review import WAIT, Admission, Match, blocks_between
from vllm_ascend_kv.connectors.halves import SchedulerHalf, WorkerHalf
from vllm_ascend_kv.connectors.identity.worker import ModelWatcher
from vllm_ascend_kv.connectors.metadata import Completions, Handshake, StepMetadata, WorkerReports
from vllm_ascend_kv.connectors.requests import drop_unusable_position_delta
from vllm_ascend_kv.connectors.stats import ConnectorStats, PromMetrics
from vllm_ascend_kv.engine_info import EngineInfo
from vllm_ascend_kv.memory.layout import CacheGroup
from vllm_ascend_kv.metrics import Recorder, Samples
from vllm_ascend_kv.rendezvous.tickets import RESUBMITS, SEALED

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request


_connectors: weakref.WeakSet[BaseConnector] = weakref.WeakSet()


class BaseConnector(KVConnectorBase_V1, SupportsHMA):
    """Passes vLLM's calls to a connector's scheduler half or worker half, and adds what all our connectors share.

    vLLM makes one instance in the scheduler and one in each worker. The first has a scheduler half, and is called on
    the scheduler's thread. The others have a worker half once their cache is registered, and are called on the
    model's thread. The API server calls only class methods.
    """

    HANDS_OFF: ClassVar[bool] = False  # True for the hand-off connectors, and false for the store.
    keeps_preempted_kv = False  # Whether it has a host tier, configured by the operator, for preempted requests.
    _scheduler: SchedulerHalf[Any]
    _admission: Admission
    _worker: WorkerHalf[Any] | None = None
    _watcher: ModelWatcher | None = None
    _bound: StepMetadata | None = None
    _has_handshake = False

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._recorder = Recorder()
        self._invalid_blocks: set[int] = set()
        self._failed_requests: dict[str, list[int]] = {}  # Loads to fail: see `StepMetadata.failed_requests`.
        self._refuses = False  # Whether this is the connector that ends the requests which the engine cannot compute.
        self._loads_async = False  # Of the latest match. vLLM allocates for that request before it matches another.
        _connectors.add(self)

    def _siblings(self) -> list[BaseConnector]:
        """Our connectors of this scheduler or this worker, itself included."""
        return [c for c in _connectors if c._kv_cache_config is self._kv_cache_config and c.role == self.role]

    def _join_admission(self, groups: list[CacheGroup]) -> Admission:
        """Share a sibling's `Admission`, or make the engine's first."""
        shared = (sibling._admission for sibling in self._siblings() if hasattr(sibling, "_admission"))
        admission = self._admission = next(shared, None) or Admission(self._vllm_config, groups)
        # A store within a `MultiConnector` refuses no request: the hand-off beside it, ours or another package's, may
        # have the whole prompt.
        self._refuses = self.HANDS_OFF or admission.scheduler.is_for(self._vllm_config)
        if self.HANDS_OFF or not any(sibling.HANDS_OFF for sibling in self._siblings()):
            admission.why_no_prefill = decode_only.why_no_prefill(self._vllm_config)
            admission.computes_first_token = decode_only.computes_first_token(self._vllm_config)
        return admission

    # Declarations, which any process may ask for.

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> Any:
        return compat.registers_memory()

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: Samples | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> PromMetrics:
        info = cls._describe_engine(vllm_config)
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues, info)

    @classmethod
    def _describe_engine(cls, vllm_config: VllmConfig) -> EngineInfo:
        """Runs in the API server, so that a proxy can read it before the first request."""
        return EngineInfo("store", vllm_config.kv_transfer_config.kv_role)

    # The scheduler's calls, in the order in which vLLM makes them.

    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        self._admission.ledger.block_pool = gpu_block_pool

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: Mapping[int, Handshake] | Mapping[tuple[int, int], Handshake]
    ) -> None:
        if self._has_handshake:  # vLLM repeats it after sleep. A worker tells its peers itself what has changed.
            return
        self._has_handshake = True
        if not all(isinstance(handshake, Handshake) for handshake in metadata.values()):
            raise ValueError(f"{type(self).__name__} got another connector's handshake; vLLM 0.23 passes on only one")
        handshakes = [handshake for _, handshake in sorted(metadata.items(), key=lambda item: item[0])]
        self._admission.identity.on_handshake([handshake.weights for handshake in handshakes])
        name = self._kv_transfer_config.kv_connector
        self._scheduler.on_handshake([handshake.descriptions[name] for handshake in handshakes])

    set_xfer_handshake_metadata = set_xfer_handshake_metadata_pp_aware

    def on_new_request(self, request: Request) -> None:
        # Without a queue, vLLM's scheduler dies when a client that chooses its ids sends one twice.
        request.streaming_queue = request.streaming_queue or deque()
        # A client can send any type here through `vllm_xargs`, and vLLM's scheduler dies of all but a dictionary.
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None
        else:
            drop_unusable_position_delta(request, self._vllm_config.model_config.max_model_len)
            if self.HANDS_OFF and isinstance(sealed := request.kv_transfer_params.get(SEALED), dict):
                request.kv_transfer_params = dict(sealed)
        if self._admission.why_no_decode:
            request.max_tokens = 1
        self._admission.identity.try_identify(request)  # Starts to identify the request's adapter and the weights.

    def update_state_before_preempt(
        self, request: Request, block_ids: tuple[list[int], ...], num_computed_tokens: int
    ) -> bool:
        """vllm-ascend's recompute scheduler preempts the request if this is true, and otherwise cuts its answer short.

        Only our proxy can repair a cut answer. For any other client the request is preempted even without its KV,
        and then recomputed or, where that cannot be, refused.
        """
        is_kept = self._scheduler.swap_out(request, block_ids, num_computed_tokens)
        self._admission.hits.preempted(request)
        if is_kept:
            return True
        if not self._refuses:  # The hand-off beside this store decides, and another package's has its own proxy.
            return False
        is_repaired = (request.kv_transfer_params or {}).get(RESUBMITS) is True and request.num_output_tokens
        return not (is_repaired and decode_only.reports_ended_victims(self._vllm_config))

    def has_preempted_request(self, request_id: str) -> bool:
        """vllm-ascend's `MultiConnector` matches a request first with the child that keeps its KV."""
        return self._scheduler.has_swapped_out(request_id)

    def may_load_async(self, request: Request) -> bool:
        return self._admission.scheduler.serves_load_queue() and self._expects_async_load(request)

    @abstractmethod
    def _expects_async_load(self, request: Request) -> bool:
        """Whether the request should start its load even while the batch is full."""

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        match = self._parking.match(request, num_computed_tokens)
        if match.tokens is not None and not self._admission.hits.accept(request, num_computed_tokens, match.tokens > 0):
            match = WAIT
        self._loads_async = match.is_async
        return match

    @cached_property
    def _parking(self) -> Parking:
        """It calls `_match` and then `Admission.review`, when vLLM asks and again between steps for those that wait."""
        review = partial(self._admission.review, recorder=self._recorder if self._refuses else None)
        return Parking(self._match, review)

    def _match(self, request: Request, local_hit: int) -> Match:
        salt = request.cache_salt
        if not self._admission.identity.try_identify(request):
            return WAIT
        if request.cache_salt != salt:  # `try_identify` has changed it, so vLLM must repeat its prefix cache lookup.
            return WAIT
        return self._scheduler.match(request, local_hit)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """Only the windows under bounded replay, which vLLM would otherwise compute again.

        It does not zero the new blocks of a group that is named here, and a load may fill only part of its last block.
        """
        return tuple(index for index, group in enumerate(self._admission.groups) if group.replayed)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self._admission.allocated(request, num_external_tokens > 0, self._loads_async)
        if num_external_tokens and self._admission.is_refused(request):
            # `Admission.review` has matched these tokens only so that their load can fail and end the request.
            start = request.num_tokens - num_external_tokens
            targets = blocks_between(self._admission.groups, blocks.get_block_ids(), start, request.num_tokens)
            self._failed_requests[request.request_id] = targets
            num_external_tokens = 0
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepMetadata:
        self._admission.scheduled(scheduler_output)
        self._parking.park_waiting()
        step = self._scheduler.build(scheduler_output)
        # A sleeping engine is paused and can still take an empty step, in which its weights may be unmapped.
        if scheduler_output.total_num_scheduled_tokens or not self._admission.scheduler.is_paused():
            step.identity_query = self._admission.identity.query(scheduler_output)
        step.failed_requests.update(self._failed_requests)
        self._failed_requests = {}
        self._keep_stepping()
        return step

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        had_work = self.has_pending_push_work()
        self._admission.received(connector_output.finished_recving or set())
        self._scheduler.receive(connector_output)
        if (reports := connector_output.kv_connector_worker_meta) and reports.identity:
            self._admission.identity.receive(reports.identity)
        self._parking.poll()
        # vLLM 0.23 has already taken this step's statistics, so those of work that has just ended need one more step.
        self._admission.scheduler.keep_stepping(self, had_work or self.has_pending_push_work())

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Never asks vLLM to delay freeing the blocks, which would keep the request's id too. We pin what we need."""
        self._admission.identity.finished(request)
        params = self._scheduler.finished(request, block_ids)
        self._admission.finished(request)
        self._keep_stepping()
        return False, params

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_work or self._admission.has_work

    def _keep_stepping(self) -> None:
        self._admission.scheduler.keep_stepping(self, self.has_pending_push_work())

    def reset_cache(self) -> bool:
        self._admission.identity.reset()
        self._scheduler.reset()
        return True

    # A worker's calls, in the order in which vLLM makes them. Subclasses add registration and the layer hooks.

    def get_handshake_metadata(self) -> Handshake:
        siblings = self._siblings()
        watcher = self._watcher or ModelWatcher.of_calling_worker(self._vllm_config)
        for sibling in siblings:
            sibling._watcher = watcher
        descriptions = {
            sibling._kv_transfer_config.kv_connector: sibling._worker.description() if sibling._worker else None
            for sibling in siblings
        }
        return Handshake(descriptions, watcher.first_sample if watcher else None)

    def handle_preemptions(self, kv_connector_metadata: StepMetadata) -> None:
        if self._worker:
            self._worker.swap_out(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: StepMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if connector_metadata is self._bound:  # vLLM does not forbid this, and no load may start twice.
            return
        self._bound = connector_metadata
        if self._watcher and connector_metadata.identity_query:
            self._watcher.begin_step(connector_metadata.identity_query)
            if self._watcher.has_unacknowledged_change:
                connector_metadata.stop_sharing(self._watcher.has_unacknowledged_weights)
        self._failed_requests.update(connector_metadata.failed_requests)
        if self._worker:
            self._worker.begin_step(connector_metadata)

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """vLLM 0.35 takes the loads that have ended here, failed ones too."""
        completions = self._take_completions()
        return compat.transfer_results(completions.received, set(completions.failed))

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        """vLLM 0.23 takes the loads that have ended here, and then the blocks of those that failed."""
        completions = self._take_completions()
        self._invalid_blocks.update(*completions.failed.values())
        return set(), completions.received

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks, set()
        return blocks

    def _take_completions(self) -> Completions:
        completions = self._worker.take_completions() if self._worker else Completions()
        completions.received.update(self._failed_requests)
        completions.failed.update(self._failed_requests)
        self._failed_requests = {}
        return completions

    def build_connector_worker_meta(self) -> WorkerReports | None:
        reports = self._worker.take_reports() if self._worker else None
        if self._watcher and (identity := self._watcher.take_reports()):
            return WorkerReports(reports.jobs if reports else [], identity)
        return reports

    # Calls of both.

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        samples = self._recorder.take()
        must_report = compat.STATS_NEED_A_WORKER and self.role == KVConnectorRole.WORKER
        return ConnectorStats(samples) if samples or must_report else None

    def shutdown(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()
        if self.role == KVConnectorRole.SCHEDULER:
            self._scheduler.close()
            self._admission.identity.close()
        elif self._watcher:
            self._watcher.close()
