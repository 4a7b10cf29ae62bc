"""Pairs the visits that the two engines make for one transfer. `rendezvous/tickets.py` describes the protocol."""

import asyncio
import secrets
from collections import defaultdict, deque
from dataclasses import dataclass, field

from vllm_ascend_kv.proxy.engines import EngineInstance
from vllm_ascend_kv.proxy.errors import ErrorReply
from vllm_ascend_kv.rendezvous.tickets import Pairing, Registration

MAX_VISITS = 65536
LATE_PREFILL_VISIT_SECONDS = 2.0


@dataclass(eq=False)
class PendingRegistration:
    visit: Registration
    claims: int = 0
    pairing: Pairing | None = None  # Stays None if the transfer ends without an answer for it.
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    def settle(self, pairing: Pairing | None) -> None:
        self.pairing = pairing
        self.settled.set()


class HandoffAttempt:
    """One attempt at a hand-off between two engines."""

    def __init__(self, prefill: EngineInstance, decode: EngineInstance, claims: int) -> None:
        self.id = secrets.token_hex(16)
        self.engines = {"prefill": prefill, "decode": decode}
        self.claims = claims
        self.paired = False
        self._visitors: dict[tuple[str, str], PendingRegistration] = {}
        # Unsettled visitors by prompt digest. For any digest, one of the two queues is empty.
        self._givers: defaultdict[str, deque[PendingRegistration]] = defaultdict(deque)
        self._takers: defaultdict[str, deque[PendingRegistration]] = defaultdict(deque)
        self._givers_may_come = True
        self._ended = False
        self._timer: asyncio.TimerHandle | None = None

    def was_visited_by(self, role: str) -> bool:
        return any(visitor_role == role for visitor_role, _ in self._visitors)

    def admit(self, visit: Registration) -> PendingRegistration:
        if known := self._visitors.get((visit.role, visit.id)):
            if known.visit != visit:
                raise ErrorReply.saying(409, "This visit id was already used with another ticket.")
            return known
        if len(self._visitors) >= MAX_VISITS:
            raise ErrorReply.saying(429, f"A transfer takes at most {MAX_VISITS} visits.")
        visitor = self._visitors[visit.role, visit.id] = PendingRegistration(visit)
        if self._ended:
            visitor.settle(Pairing(claims=0) if visit.role == "prefill" else None)
        else:
            (self._givers if visit.role == "prefill" else self._takers)[visit.ticket.digest].append(visitor)
            self._pair(visit.ticket.digest)
        return visitor

    def prefill_ended(self) -> None:
        """P's visits leave on a thread of their own, so its reply can overtake them."""
        if not self._ended:
            self._timer = asyncio.get_running_loop().call_later(LATE_PREFILL_VISIT_SECONDS, self._stop_expecting_givers)

    def end(self) -> None:
        """D's leg is over, so no more claims can come."""
        self._ended = True
        if self._timer:
            self._timer.cancel()
        for visitor in self._visitors.values():
            if not visitor.settled.is_set():
                visitor.settle(Pairing(claims=visitor.claims) if visitor.visit.role == "prefill" else None)
        self._givers.clear()
        self._takers.clear()

    def _stop_expecting_givers(self) -> None:
        self._givers_may_come = False
        for digest in self._takers:
            self._pair(digest)

    def _pair(self, digest: str) -> None:
        givers, takers = self._givers[digest], self._takers[digest]
        while givers and takers:
            giver = givers[0]
            takers.popleft().settle(Pairing(ticket=giver.visit.ticket))
            self.paired = True
            giver.claims += 1
            if giver.claims == self.claims:
                givers.popleft().settle(Pairing(claims=giver.claims))
        while takers and not self._givers_may_come:
            takers.popleft().settle(Pairing(ticket=None))
