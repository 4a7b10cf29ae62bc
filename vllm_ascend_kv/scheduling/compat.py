"""Every difference between the schedulers of vLLM 0.23 and 0.35 that the pausing scheduler meets."""

import heapq
from collections.abc import Iterator

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

# vLLM 0.35 asks about each waiting request before it starts it. 0.23 asks only about those with a blocked status.
ASKS_ONLY_ABOUT_BLOCKED_REQUESTS = hasattr(Scheduler, "_try_promote_blocked_waiting_request")
# The attributes that hold waiting requests. Each release has some of them.
_WAITING_QUEUES = ("waiting", "skipped_waiting", "kv_holding_waiting", "async_kv_waiting")


def is_blocked(request: Request) -> bool:
    """Whether the request waits for more than room, such as a KV load or its grammar."""
    return Scheduler._is_blocked_waiting_status(request.status)


def waiting_by_priority(scheduler: Scheduler) -> Iterator[Request]:
    """The requests of all the waiting queues that this release has. For the priority policy only."""
    return heapq.merge(*(getattr(scheduler, name, ()) for name in _WAITING_QUEUES))


def runs_vllm_ascends_own_loop(scheduler: Scheduler) -> bool:
    """vllm-ascend swaps in a copy of `schedule` for balance scheduling, and in 0.23 on a prefill engine too."""
    return getattr(scheduler, "_balance_enabled", False) or getattr(scheduler, "_disable_preemption", False)


class _AdmissionLimit:
    """Stands in for vLLM's limit on running requests. It reads as reached once the step takes no more requests."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, scheduler: "GatedScheduler", limit: int) -> None:
        scheduler.__dict__[self._name] = limit

    def __get__(self, scheduler: "GatedScheduler | None", owner: type) -> int:
        if scheduler is None or self._name not in vars(scheduler):
            raise AttributeError(self._name)
        return vars(scheduler)[self._name] if scheduler._is_open() else len(scheduler.running)


class GatedScheduler(Scheduler):
    """vLLM's scheduler, which on either release asks a subclass before it starts a waiting request."""

    max_num_running_reqs = _AdmissionLimit()  # vLLM 0.23 checks this limit before each admission.
    max_num_active_reqs = _AdmissionLimit()  # vLLM 0.35 checks this one instead.

    def _is_scheduling(self) -> bool:
        """Whether a call of `schedule` is under way."""
        raise NotImplementedError

    def _is_open(self) -> bool:
        """Whether any waiting request could still join the step."""
        raise NotImplementedError

    def _may_start(self, request: Request) -> bool:
        """Whether this waiting request may join the step. If not, vLLM goes on to the next."""
        raise NotImplementedError

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """vLLM 0.35 calls this for each waiting request, and skips the request if the result is false."""
        return super()._handle_blocked_waiting_request(request) and self._may_start(request)

    def _try_promote_blocked_waiting_request(self, request: Request) -> bool:
        """vLLM 0.23 calls this instead, but only for requests whose status counts as blocked."""
        is_free = not is_blocked(request) or super()._try_promote_blocked_waiting_request(request)
        return is_free and self._may_start(request)

    def _is_blocked_waiting_status(self, status: RequestStatus) -> bool:
        """While vLLM 0.23 schedules, every status counts as blocked, so that it asks about every request."""
        asks_about_all = ASKS_ONLY_ABOUT_BLOCKED_REQUESTS and self._is_scheduling()
        return asks_about_all or Scheduler._is_blocked_waiting_status(status)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        """A step in flight can end a preempted request. If the gate has skipped it, vLLM 0.23 would leave it queued."""
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        skipped = getattr(self, "skipped_waiting", None)
        if skipped and self.finished_req_ids:
            skipped.remove_requests({request for request in skipped if request.is_finished()})
        return outputs
