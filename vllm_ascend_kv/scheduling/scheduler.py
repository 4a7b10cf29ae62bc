"""vLLM's scheduler, with caps on a step that it meets by pausing requests."""

import logging
import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_kv.config import OptionError
from vllm_ascend_kv.scheduling.metrics import PauseCounters
from vllm_ascend_kv.scheduling.options import required_caps
from vllm_ascend_kv.scheduling.policy import Demand, Policy, Step

logger = logging.getLogger("vllm.ascend_kv")

_QUEUES = ("waiting", "skipped_waiting", "kv_holding_waiting", "async_kv_waiting")  # each version has some of these


class _AdmissionLimit:
    """vLLM checks this limit before each admission. It reads as reached while the next request may not start."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, scheduler: "PausingScheduler", limit: int) -> None:
        scheduler.__dict__[self._name] = limit

    def __get__(self, scheduler: "PausingScheduler | None", owner: type) -> Any:
        if scheduler is None or self._name not in vars(scheduler):
            raise AttributeError(self._name)
        return vars(scheduler)[self._name] if scheduler._may_admit() else len(scheduler.running)


class PausingScheduler(Scheduler):
    """Leaves requests out of a step, blocks kept, so that the step stays within its caps. See docs/preemption.md."""

    max_num_running_reqs = _AdmissionLimit()  # the one that vLLM 0.23 checks
    max_num_active_reqs = _AdmissionLimit()  # the one that vLLM 0.35 checks
    _step: Step | None = None  # set during schedule()

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "PausingScheduler":
        needs_async = cls is PausingScheduler and vllm_config.scheduler_config.async_scheduling
        return super().__new__(_AsyncPausingScheduler if needs_async else cls)

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        self._policy = Policy(required_caps(vllm_config.scheduler_config.max_num_seqs))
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
        logger.info("PausingScheduler is on: %s", self._policy.caps)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        admitted = {request.request_id: self._demand(request) for request in self.running}
        has_seat = len(admitted) < self.max_num_running_reqs
        step = self._policy.plan(admitted, self._next_waiting() if has_seat else None)
        self._pause(step.paused)
        self._step, self._counted = step, len(self.running)
        try:
            output = super().schedule(*args, **kwargs)
        finally:
            self._step = None
        if len(self.running) > len(admitted):
            self._policy.note_admission()
        return output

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

    def _may_admit(self) -> bool:
        if self._step is None:
            return True
        for request in self.running[self._counted :]:
            self._step.add(self._demand(request))
            self._counted += 1
        waiting = self._next_waiting()
        return waiting is None or (self._step.admits(waiting) and not self._would_exceed_adapters())

    def _would_exceed_adapters(self) -> bool:
        """vLLM 0.23 counts only the adapters in a step, and dies when a paused one returns on top of them."""
        if not self._paused or not self.lora_config:
            return False
        adapters = {each.lora_request.lora_int_id for each in (*self.running, *self._heads()) if each.lora_request}
        return len(adapters) > self.lora_config.max_loras

    def _heads(self) -> list[Request]:
        """vLLM admits one of these next."""
        heads = [queue.peek_request() for name in _QUEUES if (queue := getattr(self, name, None))]
        return [request for request in heads if not self._is_loading(request)]

    def _next_waiting(self) -> Demand | None:
        demands = [self._demand(request) for request in self._heads()]
        if not demands:
            return None
        return Demand(max(demand.context for demand in demands), min(demand.priority for demand in demands))

    def _is_loading(self, request: Request) -> bool:
        waits_for_kv = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        return waits_for_kv and request.request_id not in self.finished_recving_kv_req_ids

    def _demand(self, request: Request) -> Demand:
        """A prompt counts in full from its first chunk, or its later chunks would pause what the first let in."""
        context = request.num_tokens + request.num_output_placeholders + self.num_spec_tokens
        return Demand(context, request.priority if self._by_priority else 0)


class _AsyncPausingScheduler(PausingScheduler, AsyncScheduler):
    pass
