"""vLLM's scheduler, with caps on a step that it meets by pausing requests."""

import heapq
import itertools
import logging
import math
import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.options.pausing import required_caps
from vllm_ascend_kv.scheduling.metrics import PauseCounters
from vllm_ascend_kv.scheduling.policy import Demand, PausingPolicy, StepBudget

logger = logging.getLogger("vllm.ascend_kv")

_QUEUES = ("waiting", "skipped_waiting", "kv_holding_waiting", "async_kv_waiting")  # each version has some of these
_ASKS_ONLY_IF_BLOCKED = hasattr(Scheduler, "_try_promote_blocked_waiting_request")
_is_blocked = Scheduler._is_blocked_waiting_status


class _AdmissionLimit:
    """vLLM checks this limit before each admission. It reads as reached once no more requests may start."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, scheduler: "PausingScheduler", limit: int) -> None:
        scheduler.__dict__[self._name] = limit

    def __get__(self, scheduler: "PausingScheduler | None", owner: type) -> Any:
        if scheduler is None or self._name not in vars(scheduler):
            raise AttributeError(self._name)
        return vars(scheduler)[self._name] if scheduler._is_open() else len(scheduler.running)


class PausingScheduler(Scheduler):
    """Leaves requests out of a step, blocks kept, so that the step stays within its caps. See docs/preemption.md."""

    max_num_running_reqs = _AdmissionLimit()  # the one that vLLM 0.23 checks
    max_num_active_reqs = _AdmissionLimit()  # the one that vLLM 0.35 checks
    _step: StepBudget | None = None  # set during schedule()

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "PausingScheduler":
        needs_async = cls is PausingScheduler and vllm_config.scheduler_config.async_scheduling
        return super().__new__(_AsyncPausingScheduler if needs_async else cls)

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        self._policy = PausingPolicy(required_caps(vllm_config.scheduler_config.max_num_seqs))
        super().__init__(vllm_config, *args, **kwargs)
        # In these modes vllm-ascend puts its own copy of schedule() under ours, and the copy ignores pauses or limits.
        if getattr(self, "_balance_enabled", False) or getattr(self, "_disable_preemption", False):
            raise OptionError(
                "PausingScheduler cannot run with vllm-ascend's enable_balance_scheduling, "
                "nor on a prefill engine (kv_producer) of vllm-ascend 0.23"
            )
        self._by_priority = vllm_config.scheduler_config.policy == "priority"
        self._counters = PauseCounters(
            str(vllm_config.model_config.served_model_name), vllm_config.parallel_config.data_parallel_index
        )
        self._paused: set[str] = set()
        self._paused_at = time.monotonic()
        self._counted = 0  # how many of self.running the current step accounts for
        self._passed_over: list[Request] = []  # in the current step, for lack of room
        self._is_draining = False  # the current step has met an overdue request that does not fit
        logger.info("PausingScheduler is on: %s", self._policy.caps)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        admitted = {request.request_id: self._demand(request) for request in self.running}
        has_seat = len(admitted) < self.max_num_running_reqs
        step = self._policy.plan(admitted, self._next_to_displace(admitted) if has_seat and self._by_priority else None)
        self._pause(step.paused)
        self._step, self._counted, self._passed_over, self._is_draining = step, len(self.running), [], False
        try:
            output = super().schedule(*args, **kwargs)
        finally:
            self._step = None
        if started := self.running[len(admitted) :]:
            latest, running = max(request.arrival_time for request in started), {r.request_id for r in self.running}
            overtaken = (request.request_id for request in self._passed_over if request.arrival_time < latest)
            self._policy.note_admission(overtaken, self.requests.keys() - running)
        return output

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """vLLM 0.35 asks this about each waiting request, and goes on to the next if the answer is no."""
        return super()._handle_blocked_waiting_request(request) and self._may_start(request)

    def _is_blocked_waiting_status(self, status: RequestStatus) -> bool:
        """vLLM 0.23 asks its question, the next method, only about requests for which this is true."""
        return (self._step is not None and _ASKS_ONLY_IF_BLOCKED) or _is_blocked(status)

    def _try_promote_blocked_waiting_request(self, request: Request) -> bool:
        is_free = not _is_blocked(request.status) or super()._try_promote_blocked_waiting_request(request)
        return is_free and self._may_start(request)

    def _pause(self, paused: set[str]) -> None:
        now = time.monotonic()
        if paused or self._paused:
            still_here = sum(name in self.requests for name in self._paused)
            self._counters.add(len(paused - self._paused), still_here * (now - self._paused_at))
            # vLLM hands out its token budget from the front, and preempts from the back.
            self.running.sort(key=lambda r: (r.request_id in paused, r.is_prefill_chunk, r.arrival_time))
        self._paused, self._paused_at = paused, now
        for name in paused:
            request = self.requests[name]
            # The coming step is current_step + 1.
            request.next_decode_eligible_step = max(request.next_decode_eligible_step, self.current_step + 2)
            request.spec_token_ids = []  # Model runner V1 fills in draft placeholders only from the previous step.

    def _is_open(self) -> bool:
        """Whether any waiting request could still join the step."""
        if (step := self._step) is None:
            return True
        for request in self.running[self._counted :]:
            step.add(self._demand(request))
            self._counted += 1
        return not (step.is_full or self._is_draining or (step.paused and not self._by_priority))

    def _may_start(self, request: Request) -> bool:
        if self._step is None or not self._is_open():
            return not self._is_draining  # At its limit vLLM starts only loads, which take no room in the step.
        if self._would_exceed_adapters(request):
            return False
        if self._step.admits(self._demand(request)):
            return True
        self._passed_over.append(request)
        if self._policy.is_overdue(request.request_id):
            self._is_draining = self._is_ready(request)
            if not self._is_draining:
                self._policy.note_not_ready(request.request_id)
        return False

    def _would_exceed_adapters(self, request: Request) -> bool:
        """vLLM 0.23 counts only the adapters in a step, and dies when a paused one returns on top of them."""
        if not self._paused or not self.lora_config:
            return False
        adapters = {each.lora_request.lora_int_id for each in (*self.running, request) if each.lora_request}
        return len(adapters) > self.lora_config.max_loras

    def _next_to_displace(self, admitted: dict[str, Demand]) -> Demand | None:
        """The most urgent waiting request that could start if requests of lower priority made room for it."""
        lowest = max((demand.priority for demand in admitted.values()), default=-math.inf)
        everyone = StepBudget(self._policy.caps, len(admitted), sum(demand.context for demand in admitted.values()))
        queued = heapq.merge(*(getattr(self, name, ()) for name in _QUEUES))
        for request in itertools.takewhile(lambda request: request.priority < lowest, queued):
            if not everyone.fits(demand := self._demand(request)) and self._is_ready(request):
                return demand
        return None

    def _is_ready(self, request: Request) -> bool:
        """Whether only room keeps the request from starting. Nobody is held back for one that waits for more."""
        if _is_blocked(request.status):
            has_grammar = getattr(request.structured_output_request, "grammar", None) is not None
            is_loading = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            return request.request_id in self.finished_recving_kv_req_ids if is_loading else has_grammar
        if self.connector is None or request.num_computed_tokens:
            return True
        local_hit = self.kv_cache_manager.get_computed_blocks(request)[1] // self.block_size * self.block_size
        return self.connector.get_num_new_matched_tokens(request, local_hit)[0] is not None

    def _demand(self, request: Request) -> Demand:
        """A prompt counts in full from its first chunk, or its later chunks would pause what the first let in."""
        context = request.num_tokens + request.num_output_placeholders + self.num_spec_tokens
        return Demand(context, request.priority if self._by_priority else 0)


class _AsyncPausingScheduler(PausingScheduler, AsyncScheduler):
    pass
