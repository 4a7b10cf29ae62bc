"""Decides, for all our connectors in one engine, whether a waiting request may go on with the KV that they found.

Every way into the batch passes `Admission.review`: a hand-off, a store hit, a miss, a failed load that is to be
recomputed, a return from preemption. So this is the one place that keeps an engine from computing what it cannot.
"""

import logging
from typing import Any, NamedTuple

from vllm.platforms import current_platform

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.connectors.admission.block_ledger import BlockLedger, Pins
from vllm_ascend_kv.connectors.admission.scheduler_access import SchedulerAccess
from vllm_ascend_kv.connectors.identity.scheduler import IdentityTracker
from vllm_ascend_kv.memory.layout import NULL_BLOCK, CacheGroup
from vllm_ascend_kv.metrics import Recorder

logger = logging.getLogger("vllm.ascend_kv")


class Match(NamedTuple):
    """A connector's answer to vLLM: the tokens that it will load beyond the local hit, or None to be asked again."""

    tokens: int | None
    is_async: bool = False


WAIT, MISS = Match(None), Match(0)


class Admission:
    """One for each scheduler, shared by our children of a `MultiConnector`. For the scheduler's thread only."""

    def __init__(self, vllm_config: Any, groups: list[CacheGroup]) -> None:
        self.groups, self.why_no_prefill = groups, ""
        self.in_flight = compat.InFlight(vllm_config)
        self.scheduler = SchedulerAccess()
        self.ledger = BlockLedger(vllm_config, groups, self.scheduler.preempts)
        self.identity = IdentityTracker(vllm_config)
        self._refused: dict[str, str] = {}  # The reason for each, until it ends.
        self._unreported: set[str] = set()  # Loads whose end vLLM waits for.
        self._aborted_loads: dict[str, Pins] = {}  # Bytes may still land in their blocks.
        self._last_output: Any = None

    @property
    def has_work(self) -> bool:
        return bool(self._aborted_loads)

    def loadable(self, tokens: int) -> int:
        """How many of the first `tokens` tokens to load, so that the next one finds all that it reads."""
        if current_platform.device_type == "npu" and any(group.loses_a_block_at(tokens) for group in self.groups):
            can_step_back = not self.why_no_prefill and not any(group.recurrent for group in self.groups)
            return tokens - can_step_back
        return tokens

    def review(self, request: Any, local_hit: int, match: Match, recorder: Recorder | None) -> Match:
        """What to tell vLLM. One connector of the engine passes its `recorder`, and that one reports refusals."""
        # Objections come first: for a request that scores its prompt, vLLM 0.35 ignores being told to wait.
        if reason := self._refused.get(request.request_id) or self._objection(request, local_hit, match):
            if recorder is None:
                return MISS  # A partial hit must not win over a sibling's whole one.
            self.refuse(request, "cannot_prefill", reason, recorder)
            if self.scheduler.end_with_error(request, f"The decode engine refuses this request: {reason}."):
                return WAIT
            match = Match(request.num_tokens - local_hit, True)  # A load that fails, so none of these is ever used.
        if match.tokens is None or request.request_id in self._aborted_loads:
            return WAIT
        return match if self.in_flight.must_not_wait(request) or self.ledger.has_room(request) else WAIT

    def refuse(self, request: Any, cause: str, reason: str, recorder: Recorder) -> None:
        """The request will end with an error, and none of its tokens is computed."""
        if request.request_id not in self._refused:
            self._refused[request.request_id] = reason
            recorder.record("failures_total", label=cause)
            logger.error("Refusing request %r: %s", request.request_id, reason)

    def _objection(self, request: Any, local_hit: int, match: Match) -> str:
        """Why the engine cannot compute what the hits leave. The last token is a decoding step."""
        if not self.why_no_prefill or request.num_tokens == 1:
            return ""
        if compat.skips_external_kv(request):
            need = "it asks for the whole prompt to be computed, as for prompt log-probabilities"
        elif match.tokens is None or local_hit + match.tokens >= request.num_tokens - 1:
            return ""
        elif request.num_preemptions:
            need = "it was preempted, and its KV could not be kept"
        else:
            need = "no prefill engine has supplied its KV"
        return f"{need}, and this engine cannot prefill ({self.why_no_prefill})"

    def is_refused(self, request: Any) -> bool:
        return request.request_id in self._refused

    def allocated(self, request: Any, loads: bool, is_async: bool) -> None:
        """vLLM has given the request blocks. The other two arguments are about the calling connector alone."""
        self.ledger.admitted(request, loads)
        if loads and is_async:
            self._unreported.add(request.request_id)

    def scheduled(self, output: Any) -> None:
        if output is not self._last_output:
            self._last_output = output
            self.in_flight.add(output)
            self.ledger.scheduled(output)
            self.scheduler.finish(compat.ended_without_notice(output))

    def received(self, request_ids: set[str]) -> None:
        """These loads have ended. Those of requests that vLLM has forgotten are taken out of the set."""
        self._unreported -= request_ids
        for request_id in request_ids & self._aborted_loads.keys():
            request_ids.remove(request_id)
            self.ledger.unpin(self._aborted_loads.pop(request_id))
            self.scheduler.aborted_load_ended(request_id)

    def finished(self, request: Any) -> None:
        self.ledger.finished(request.request_id)
        self._refused.pop(request.request_id, None)
        self.scheduler.ended(request)
        if request.request_id in self._unreported:
            self._unreported.remove(request.request_id)
            self._aborted_loads[request.request_id] = self.ledger.pin(self.scheduler.blocks_of(request))
            self.scheduler.forget_aborted_load(request)


def blocks_between(groups: list[CacheGroup], tables: tuple[list[int], ...], start: int, stop: int) -> list[int]:
    """The blocks that a load of these tokens writes."""
    return [
        block
        for group, table in zip(groups, tables, strict=True)
        for block in table[start // group.block_size : -(-stop // group.block_size)]
        if block != NULL_BLOCK
    ]
