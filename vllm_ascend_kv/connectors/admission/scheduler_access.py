"""What we need of vLLM's scheduler, and its connector API does not offer.

- Ending one request with an error. The API can only fail a load, and under the policy `recompute` vLLM answers that
  by computing the prompt, which may be the very thing to prevent.
- More steps while only a connector has work. vLLM 0.23 has no `has_pending_push_work`.
- Forgetting a request that was aborted during its load. vLLM keeps its id, and dies if a client uses that id again.
- Forgetting a victim that vllm-ascend 0.23 has ended. It keeps the request, and so the engine is never idle again.
- Knowing whether it preempts at all.

No other module touches the scheduler, and none of vLLM's code is replaced.
"""

import inspect
import traceback
import weakref
from types import SimpleNamespace
from typing import Any

from vllm import outputs
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.request import RequestStatus


class SchedulerAccess:
    """Must be made while vLLM's scheduler constructs its connector."""

    def __init__(self) -> None:
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(inspect.currentframe()))
        scheduler = next((caller for caller in callers if isinstance(caller, SchedulerInterface)), None)
        if scheduler is None:
            raise RuntimeError("a connector's scheduler half can only be created by vLLM's scheduler")
        self._scheduler: Any = weakref.proxy(scheduler)
        self._overriding: set[str] = set()  # The requests for which the policy `recompute` is suspended.

    def is_for(self, vllm_config: Any) -> bool:
        """False for the configuration of a `MultiConnector`'s child, which is a copy of the engine's."""
        return self._scheduler.vllm_config is vllm_config

    def preempts(self) -> bool:
        """False on a prefill engine of vllm-ascend 0.23. Known only once the scheduler's constructor has returned."""
        return not getattr(self._scheduler, "_disable_preemption", False)

    def end_with_error(self, request: Any, message: str) -> bool:
        """True if the request ends with this step and its client gets `message`. Otherwise fail a load for it."""
        scheduler = self._scheduler
        if hasattr(request, "prefix_cache_hit_limit"):
            request.prefix_cache_hit_limit = None  # With a limit, vLLM would ignore the connector's answer.
        if hasattr(scheduler, "grammar_compile_error_reqs") and hasattr(outputs, "RequestError"):
            scheduler.grammar_compile_error_reqs[request.request_id] = outputs.RequestError("kv_refused", message)
            return True
        if self._overriding or scheduler.recompute_kv_load_failures:
            self._overriding.add(request.request_id)
            scheduler.recompute_kv_load_failures = False
        return False

    def ended(self, request: Any) -> None:
        if request.request_id in self._overriding:
            self._overriding.remove(request.request_id)
            self._scheduler.recompute_kv_load_failures = not self._overriding

    def finish(self, request_ids: list[str]) -> None:
        if request_ids:
            self._scheduler.finish_requests(request_ids, RequestStatus.FINISHED_ABORTED)

    def keep_stepping(self, connector: object, has_work: bool) -> None:
        """vLLM 0.23 steps while it knows of a request that is in none of its queues."""
        if hasattr(KVConnectorBase_V1, "has_pending_push_work"):
            return
        if has_work:
            self._scheduler.requests[id(connector)] = _FINISHED
        else:
            self._scheduler.requests.pop(id(connector), None)

    def blocks_of(self, request: Any) -> list[int]:
        """All of them. `request_finished` gets only those of computed tokens, and a failed load counts none."""
        return [
            block for table in self._scheduler.kv_cache_manager.get_block_ids(request.request_id) for block in table
        ]

    def forget_aborted_load(self, request: Any) -> None:
        """For `request_finished`. The caller has pinned the blocks, and must hide the load's end from vLLM."""
        self._scheduler._free_blocks(request)

    def aborted_load_ended(self, request_id: str) -> None:
        getattr(self._scheduler, "_aborted_kv_loads", set()).discard(request_id)


_FINISHED = SimpleNamespace(is_finished=lambda: True)
