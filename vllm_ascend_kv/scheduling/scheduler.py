"""vLLM's scheduler, with caps on a step that it meets by pausing requests.

The life cycle of one call of `schedule`:

1. `PausingPolicy` chooses which running requests to pause, so that the others fit the caps.
2. Those are marked as not eligible for this step. They stay in vLLM's `running` list and keep their blocks.
3. vLLM's own `schedule` runs. Before it starts a waiting request it asks `_is_open` and `_may_start`, which count the
   request against what is left of the caps. `compat.GatedScheduler` makes each vLLM release ask.
4. The policy is told which waiting requests were overtaken, so that none of them starves.
"""

import itertools
import logging
import math
import time
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.options.pausing import required_caps
from vllm_ascend_kv.scheduling import compat
from vllm_ascend_kv.scheduling.metrics import PauseCounters
from vllm_ascend_kv.scheduling.policy import Demand, PausingPolicy, StepBudget

logger = logging.getLogger("vllm.ascend_kv")


class PausingScheduler(compat.GatedScheduler):
    """Leaves requests out of a step, blocks kept, so that the step stays within its caps. See docs/preemption.md."""

    _step: StepBudget | None = None  # The budget of the step that `schedule` is building, and otherwise None.

    def __new__(cls, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> "PausingScheduler":
        needs_async = cls is PausingScheduler and vllm_config.scheduler_config.async_scheduling
        return super().__new__(_AsyncPausingScheduler if needs_async else cls)

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        self._policy = PausingPolicy(required_caps(vllm_config.scheduler_config.max_num_seqs))
        super().__init__(vllm_config, *args, **kwargs)
        if compat.runs_vllm_ascends_own_loop(self):  # That loop ignores our pauses or our limits.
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
        self._counted = 0  # How many requests at the front of `self.running` are counted in `_step`.
        self._passed_over: list[Request] = []  # Waiting requests that did not fit the current step.
        self._is_draining = False  # An overdue waiting request does not fit this step, so none behind it may start.
        logger.info("PausingScheduler is on: %s", self._policy.caps)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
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

    def _pause(self, paused: set[str]) -> None:
        now = time.monotonic()
        if paused or self._paused:
            still_here = sum(name in self.requests for name in self._paused)
            self._counters.add(len(paused - self._paused), still_here * (now - self._paused_at))
            # Paused requests go last: vLLM spends its token budget from the front and preempts from the back.
            self.running.sort(key=lambda r: (r.request_id in paused, r.is_prefill_chunk, r.arrival_time))
        self._paused, self._paused_at = paused, now
        for name in paused:
            request = self.requests[name]
            # vLLM skips a request until this step. It numbers the coming step `current_step + 1`.
            request.next_decode_eligible_step = max(request.next_decode_eligible_step, self.current_step + 2)
            # Drop draft placeholders: model runner V1 can fill them in only for a request that ran in the last step.
            request.spec_token_ids = []

    def _is_scheduling(self) -> bool:
        return self._step is not None

    def _is_open(self) -> bool:
        if (step := self._step) is None:
            return True
        for request in self.running[self._counted :]:
            step.add(self._demand(request))
            self._counted += 1
        return not (step.is_full or self._is_draining or (step.paused and not self._by_priority))

    def _may_start(self, request: Request) -> bool:
        if self._step is None or not self._is_open():
            # Once its limit on requests is reached, vLLM starts only KV loads, and those take no room in the step.
            return not self._is_draining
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
        """Whether the request's LoRA adapter would exceed `max_loras`, with those of paused requests counted.

        vLLM 0.23 counts only the adapters in the step, and crashes when a paused request returns with one more.
        """
        if not self._paused or not self.lora_config:
            return False
        adapters = {each.lora_request.lora_int_id for each in (*self.running, request) if each.lora_request}
        return len(adapters) > self.lora_config.max_loras

    def _next_to_displace(self, admitted: dict[str, Demand]) -> Demand | None:
        """The most urgent waiting request that could start if requests of lower priority made room for it."""
        lowest = max((demand.priority for demand in admitted.values()), default=-math.inf)
        everyone = StepBudget(self._policy.caps, len(admitted), sum(demand.context for demand in admitted.values()))
        queued = compat.waiting_by_priority(self)
        for request in itertools.takewhile(lambda request: request.priority < lowest, queued):
            if not everyone.fits(demand := self._demand(request)) and self._is_ready(request):
                return demand
        return None

    def _is_ready(self, request: Request) -> bool:
        """Whether the request lacks only room. Others are not held back for one that waits for KV or a grammar."""
        if compat.is_blocked(request):
            has_grammar = getattr(request.structured_output_request, "grammar", None) is not None
            is_loading = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            return request.request_id in self.finished_recving_kv_req_ids if is_loading else has_grammar
        if self.connector is None or request.num_computed_tokens:
            return True
        local_hit = self.kv_cache_manager.get_computed_blocks(request)[1] // self.block_size * self.block_size
        return self.connector.get_num_new_matched_tokens(request, local_hit)[0] is not None

    def _demand(self, request: Request) -> Demand:
        """A prompt counts in full from its first chunk, or its later chunks would pause requests admitted meanwhile."""
        context = request.num_tokens + request.num_output_placeholders + self.num_spec_tokens
        return Demand(context, request.priority if self._by_priority else 0)


class _AsyncPausingScheduler(PausingScheduler, AsyncScheduler):
    """The class that `PausingScheduler()` creates when async scheduling is on."""
