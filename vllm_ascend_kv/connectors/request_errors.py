"""Ends one waiting request with an error, whatever `kv_load_failure_policy` says.

The connector API can only fail a load, and under `recompute` vLLM answers that by computing the prompt, which is the
very thing to prevent. So this module, and no other, touches the scheduler that owns the connector.
"""

import inspect
import weakref
from typing import Any

from vllm import outputs
from vllm.v1.core.sched.interface import SchedulerInterface


class RequestErrors:
    """Must be made while vLLM's scheduler constructs its connector."""

    def __init__(self) -> None:
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), SchedulerInterface):
            frame = frame.f_back
        self._scheduler: Any = weakref.proxy(frame.f_locals["self"]) if frame else None
        self._overriding: set[str] = set()  # The requests for which the policy `recompute` is suspended.

    def is_for(self, vllm_config: Any) -> bool:
        """False for the configuration of a `MultiConnector`'s child, which is a copy of the engine's."""
        return getattr(self._scheduler, "vllm_config", None) is vllm_config

    def end(self, request: Any, message: str) -> bool:
        """True if the request ends with this step and its client gets `message`. Otherwise fail a load for it."""
        if hasattr(request, "prefix_cache_hit_limit"):
            request.prefix_cache_hit_limit = None  # With a limit, vLLM would ignore the connector's answer.
        if hasattr(self._scheduler, "grammar_compile_error_reqs") and hasattr(outputs, "RequestError"):
            self._scheduler.grammar_compile_error_reqs[request.request_id] = outputs.RequestError("kv_refused", message)
            return True
        if self._overriding or getattr(self._scheduler, "recompute_kv_load_failures", False):
            self._overriding.add(request.request_id)
            self._scheduler.recompute_kv_load_failures = False
        return False

    def ended(self, request: Any) -> None:
        if request.request_id in self._overriding:
            self._overriding.remove(request.request_id)
            self._scheduler.recompute_kv_load_failures = not self._overriding
