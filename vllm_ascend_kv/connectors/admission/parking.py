"""Makes a request that waits for a connector cost a scheduler step almost nothing.

When a connector answers None, vLLM asks again in every step, and each time it first looks the whole prompt up in its
prefix cache. It does neither for a request whose grammar is still compiling. So between two answers a request is parked
under that status, with its grammar hidden, and we repeat only our own part of the question. Its tokens and hashes are
untouched, and no other connector is asked about it until it has its status back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

from vllm_ascend_kv.connectors.admission.review import Match

_PARKED = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR


class WaitWhile(Match):
    """The answer None, with a check that is cheaper than matching again. While it is true, the answer stands."""

    holds: Callable[[], bool]

    def __new__(cls, holds: Callable[[], bool]) -> "WaitWhile":
        match = super().__new__(cls, None)
        match.holds = holds
        return match


@dataclass
class _Wait:
    """What vLLM last asked about a request, and the fields that parking replaces."""

    local_hit: int
    match: Match  # Before its review. With tokens, the request has its KV source and waits only to be admitted.
    status: Any
    grammar: Any


class Parking:
    """One connector's waiting requests. For the scheduler's thread only."""

    def __init__(self, match: Callable[[Any, int], Match], review: Callable[[Any, int, Match], Match]) -> None:
        self._match, self._review = match, review
        self._told_to_wait: dict[Any, _Wait] = {}  # In this step.
        self._parked: dict[Any, _Wait] = {}
        self._has_polled = False

    def answer(self, request: Any, local_hit: int) -> Match:
        """What to tell vLLM."""
        self._unpark(request)
        match = self._match(request, local_hit)
        answer = self._review(request, local_hit, match)
        if answer.tokens is None:
            self._told_to_wait[request] = _Wait(local_hit, match, request.status, request.structured_output_request)
        else:
            self._told_to_wait.pop(request, None)
        return answer

    def end_step(self) -> None:
        """Park only now, since vLLM may ignore an answer and go on with the request."""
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
        """Give back to vLLM the requests that may go on. Called between steps, it delays none of them."""
        self._has_polled, may_admit = True, False
        for request, wait in list(self._parked.items()):
            if request.status is _PARKED:
                if isinstance(wait.match, WaitWhile) and wait.match.holds():
                    continue
                if wait.match.tokens is None:
                    wait.match = self._match(request, wait.local_hit)
                    if wait.match.tokens is None:
                        continue
                # A review depends on the requests admitted before, so after the first that passes it is vLLM's turn.
                may_admit = may_admit or self._review(request, wait.local_hit, wait.match).tokens is not None
                if not may_admit:
                    continue
            self._unpark(request)

    def _unpark(self, request: Any) -> None:
        if wait := self._parked.pop(request, None):
            request.structured_output_request = wait.grammar
            if request.status is _PARKED:  # Otherwise it has ended.
                request.status = wait.status
