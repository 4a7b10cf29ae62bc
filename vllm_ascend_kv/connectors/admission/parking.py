"""Makes a request that waits for a connector cost a scheduler step almost nothing.

When a connector matches None, vLLM asks again in every step, and each time it first looks the whole prompt up in its
prefix cache. It does neither for a request whose grammar is still compiling. So a waiting request is parked under that
status, with its grammar hidden, and only our own match is repeated. Its tokens and hashes are untouched, and no other
connector is asked about it until it has its status back.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm.v1.request import RequestStatus

from vllm_ascend_kv.connectors.admission.review import Match

if TYPE_CHECKING:
    from vllm.v1.request import Request
    from vllm.v1.structured_output.request import StructuredOutputRequest


_PARKED = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR


class WaitWhile(Match):
    """A match that says to wait, and stands while `holds()` is true. That check is cheaper than matching again."""

    holds: Callable[[], bool]

    def __new__(cls, holds: Callable[[], bool]) -> WaitWhile:
        match = super().__new__(cls, None)
        match.holds = holds
        return match


@dataclass
class _Wait:
    """A waiting request's latest match, and the fields of the request that parking replaces."""

    local_hit: int
    match: Match  # Before its review. With tokens, the request has its KV source and waits only to be admitted.
    status: RequestStatus
    grammar: StructuredOutputRequest | None


class Parking:
    """One connector's waiting requests. For the scheduler's thread only.

    1. `match` notes each request that it tells vLLM to leave waiting.
    2. `park_waiting` parks those that vLLM did leave in its queue.
    3. `poll` repeats their matches between steps, and restores the status of those that may go on.
    4. vLLM then looks such a request up and calls `match` again.
    """

    def __init__(self, match: Callable[[Request, int], Match], review: Callable[[Request, int, Match], Match]) -> None:
        self._match, self._review = match, review
        self._told_to_wait: dict[Request, _Wait] = {}  # In this step.
        self._parked: dict[Request, _Wait] = {}
        self._has_polled = False

    def match(self, request: Request, local_hit: int) -> Match:
        """The connector's match as admission has reviewed it, which is what vLLM is told."""
        self._unpark(request)
        match = self._match(request, local_hit)
        reviewed = self._review(request, local_hit, match)
        if reviewed.tokens is None:
            self._told_to_wait[request] = _Wait(local_hit, match, request.status, request.structured_output_request)
        else:
            self._told_to_wait.pop(request, None)
        return reviewed

    def park_waiting(self) -> None:
        """Park only now, since vLLM may ignore being told to wait and go on with the request."""
        if not self._has_polled:  # vLLM passes on the workers' output only if there is some.
            self.poll()
        self._has_polled = False
        for request, wait in self._told_to_wait.items():
            is_queued = request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)
            if is_queued and not request.num_computed_tokens:
                request.status, request.structured_output_request = _PARKED, None
                self._parked[request] = wait
        self._told_to_wait.clear()

    def poll(self) -> None:
        """Give back to vLLM the requests that may go on. It runs between steps, so parking costs them no step."""
        self._has_polled = True
        may_admit = False
        for request, wait in list(self._parked.items()):
            if request.status is _PARKED:
                if isinstance(wait.match, WaitWhile) and wait.match.holds():
                    continue
                if wait.match.tokens is None:
                    wait.match = self._match(request, wait.local_hit)
                    if wait.match.tokens is None:
                        continue
                # A review depends on the requests admitted before it. So once one passes, all later requests that have
                # a match go back too, and are reviewed as vLLM admits them.
                may_admit = may_admit or self._review(request, wait.local_hit, wait.match).tokens is not None
                if not may_admit:
                    continue
            self._unpark(request)

    def _unpark(self, request: Request) -> None:
        if wait := self._parked.pop(request, None):
            request.structured_output_request = wait.grammar
            if request.status is _PARKED:  # Otherwise it has ended.
                request.status = wait.status
