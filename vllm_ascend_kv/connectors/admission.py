"""Decides, for all our connectors in one engine, whether a waiting request may go on with the KV that they found.

Every way into the batch passes `Admission.review`: a hand-off, a store hit, a miss, a failed load that is to be
recomputed, a return from preemption. So this is the one place that keeps an engine from computing what it cannot.
"""

import logging
from typing import Any, NamedTuple

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.connectors.request_errors import RequestErrors
from vllm_ascend_kv.memory.layout import NULL_BLOCK, Group
from vllm_ascend_kv.metrics import Recorder

logger = logging.getLogger("vllm.ascend_kv")


class Match(NamedTuple):
    """A connector's answer to vLLM: the tokens that it will load beyond the local hit, or None to be asked again."""

    tokens: int | None
    is_async: bool = False


WAIT, MISS = Match(None), Match(0)


class Admission:
    """One for each scheduler, shared by our children of a `MultiConnector`. For the scheduler's thread only."""

    def __init__(self, vllm_config: Any, groups: list[Group]) -> None:
        self.block_pool: Any = None
        self.why_no_prefill = ""
        self.in_flight = compat.InFlight(vllm_config)
        self.groups = groups
        self._errors = RequestErrors()
        self.has_one_connector = self._errors.is_for(vllm_config)
        self._refused: dict[str, str] = {}  # The reason for each, until it ends.
        self._loading: dict[str, Any] = {}  # Requests that hold blocks for a load and have not run since.
        self._last_output: Any = None

    def review(self, request: Any, local_hit: int, match: Match, recorder: Recorder | None) -> Match:
        """What to tell vLLM. One connector of the engine passes its `recorder`, and that one reports refusals."""
        if match.tokens is None:
            return match
        may_wait = not self.in_flight.must_not_wait(request)
        others = [other for other in self._loading.values() if other is not request]
        if may_wait and compat.would_block_loads(request, self.block_pool, self.groups, others):
            return WAIT
        if not (reason := self._refused.get(request.request_id) or self._objection(request, local_hit + match.tokens)):
            return match
        if recorder is None:
            return MISS  # A partial hit must not win over a sibling's whole one.
        if request.request_id not in self._refused:
            self._refused[request.request_id] = reason
            recorder.record("failures_total", label="cannot_prefill")
            logger.error("Refusing request %r: %s", request.request_id, reason)
        if self._errors.end(request, f"The decode engine refuses this request: {reason}."):
            return WAIT
        return Match(request.num_tokens - local_hit, True)  # A load that fails, so none of these is ever used.

    def _objection(self, request: Any, known_tokens: int) -> str:
        """Why the engine cannot compute the request from `known_tokens` on. The last token is a decoding step."""
        if not self.why_no_prefill or request.num_tokens == 1:
            return ""
        if compat.skips_external_kv(request):
            need = "it asks for the whole prompt to be computed, as for prompt log-probabilities"
        elif known_tokens >= request.num_tokens - 1:
            return ""
        elif request.num_preemptions:
            need = "it was preempted, and its KV could not be kept"
        else:
            need = "no prefill engine has supplied its KV"
        return f"{need}, and this engine cannot prefill ({self.why_no_prefill})"

    def is_refused(self, request: Any) -> bool:
        return request.request_id in self._refused

    def allocated(self, request: Any) -> None:
        """vLLM has given the request blocks for a load."""
        self._loading[request.request_id] = request

    def scheduled(self, output: Any) -> None:
        if output is self._last_output:
            return
        self._last_output = output
        self.in_flight.add(output)
        if self._loading:
            for request_id in output.num_scheduled_tokens:
                self._loading.pop(request_id, None)

    def finished(self, request: Any) -> None:
        self._loading.pop(request.request_id, None)
        self._refused.pop(request.request_id, None)
        self._errors.ended(request)


def blocks_between(groups: list[Group], tables: tuple[list[int], ...], start: int, stop: int) -> list[int]:
    """The blocks that a load of these tokens writes."""
    return [
        block
        for group, table in zip(groups, tables, strict=True)
        for block in table[start // group.block_size : -(-stop // group.block_size)]
        if block != NULL_BLOCK
    ]
