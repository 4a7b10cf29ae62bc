"""What we need of vLLM's scheduler, and its connector API does not offer.

- Ending one request with an error. The API can only fail a load, and under the policy `recompute` vLLM then
  computes the prompt, which may be the very thing to prevent.
- More steps while only a connector has work. vLLM 0.23 has no `has_pending_push_work`.
- Forgetting a request that was aborted during its load. vLLM keeps its id, and dies if a client uses that id again.
- Forgetting a preempted request that vllm-ascend 0.23 has ended. It keeps the request, so the engine never idles.
- The blocks that a request had when it was preempted.
- Knowing whether it preempts at all, whether it is paused, which queues it serves, and each cache group's prefix hit.

No other module holds the scheduler. Only `compat.allow_hybrid_load_errors` replaces any of its code.
"""

from __future__ import annotations

import inspect
import traceback
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING

from vllm.v1.core.sched.interface import PauseState, SchedulerInterface
from vllm.v1.request import RequestStatus

from vllm_ascend_kv.connectors import compat

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


class SchedulerAccess:
    """A handle on vLLM's scheduler. For the scheduler's thread only.

    It finds the scheduler on the call stack, so it must be made while the scheduler constructs its connector.
    """

    def __init__(self, groups: int) -> None:
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(inspect.currentframe()))
        scheduler = next((caller for caller in callers if isinstance(caller, SchedulerInterface)), None)
        if scheduler is None:
            raise RuntimeError("a connector's scheduler half can only be created by vLLM's scheduler")
        self._scheduler: Scheduler = weakref.proxy(scheduler)
        compat.allow_hybrid_load_errors(self._scheduler, groups)
        self._overriding: set[str] = set()  # The requests for which the policy `recompute` is suspended.

    def is_for(self, vllm_config: VllmConfig) -> bool:
        """False for the configuration of a `MultiConnector`'s child, which is a copy of the engine's."""
        return self._scheduler.vllm_config is vllm_config

    def engine_config(self) -> VllmConfig:
        return self._scheduler.vllm_config

    def is_paused(self) -> bool:
        return self._scheduler.pause_state != PauseState.UNPAUSED

    def block_size(self) -> int:
        return self._scheduler.block_size

    def cache_coordinator(self) -> KVCacheCoordinator:
        return self._scheduler.kv_cache_manager.coordinator

    def hits_states(self) -> bool:
        return not compat.never_hits_states(self._scheduler)

    def serves_load_queue(self) -> bool:
        return not compat.ignores_load_queue(self._scheduler)

    def preempts(self) -> bool:
        """False on a prefill engine of vllm-ascend 0.23. Known only once the scheduler's constructor has returned."""
        return not compat.never_preempts(self._scheduler)

    def end_with_error(self, request: Request, message: str) -> bool:
        """True if the request ends with this step and its client gets `message`.

        Otherwise the caller must fail a load for it. The policy `recompute` is then suspended until `ended`, so that
        the failure ends the request.
        """
        scheduler = self._scheduler
        compat.clear_hit_limit(request)
        if compat.can_end_with_error(scheduler):
            scheduler.grammar_compile_error_reqs[request.request_id] = compat.request_error("kv_refused", message)
            return True
        if self._overriding or scheduler.recompute_kv_load_failures:
            self._overriding.add(request.request_id)
            scheduler.recompute_kv_load_failures = False
        return False

    def ended(self, request: Request) -> None:
        """Restore the policy `recompute` once the last request for which it was suspended has ended."""
        if request.request_id in self._overriding:
            self._overriding.remove(request.request_id)
            self._scheduler.recompute_kv_load_failures = not self._overriding

    def finish(self, request_ids: list[str]) -> None:
        if request_ids:
            self._scheduler.finish_requests(request_ids, RequestStatus.FINISHED_ABORTED)

    def keep_stepping(self, connector: object, has_work: bool) -> None:
        """vLLM 0.23 steps while it knows a request that is in none of its queues, so give it a placeholder for one."""
        if compat.STEPS_FOR_CONNECTORS:
            return
        if has_work:
            self._scheduler.requests[id(connector)] = _PLACEHOLDER_REQUEST
        else:
            self._scheduler.requests.pop(id(connector), None)

    def blocks_of(self, request_id: str) -> list[int]:
        """All the request's blocks. `request_finished` gets only those of computed tokens: none after a failed load."""
        return [block for table in self._scheduler.kv_cache_manager.get_block_ids(request_id) for block in table]

    def live_tables(self, request_id: str) -> tuple[Sequence[KVCacheBlock], ...]:
        """vLLM's own lists of the request's blocks. They grow with it, and are left as they are when it is freed."""
        return self._scheduler.kv_cache_manager.get_blocks(request_id).blocks

    def request(self, request_id: str) -> Request:
        return self._scheduler.requests[request_id]

    def forget_aborted_load(self, request: Request) -> None:
        """For `request_finished`. The caller has pinned the blocks, and must hide the load's end from vLLM."""
        self._scheduler._free_blocks(request)

    def aborted_load_ended(self, request_id: str) -> None:
        compat.aborted_loads(self._scheduler).discard(request_id)


_PLACEHOLDER_REQUEST = SimpleNamespace(is_finished=lambda: True)
