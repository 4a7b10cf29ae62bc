"""Pairs the registrations of P and D for one transfer. `rendezvous/tickets.py` describes the HTTP exchange.

A client request can hold several prompts and samples. P registers once for each prompt and D once for each sample, in
any order. A registration waits, under its prompt's digest, until it is settled:

    Role    Event                                               Answer
    D       P has registered the same digest                    P's ticket
    D       P's request ended a while ago without that digest   no ticket, so D computes the prompt
    D       the request to D has ended                          none (HTTP 410)
    P       all of D's samples have been paired with it         that number of claims
    P       the request to D has ended                          the number of claims paired so far
"""

import asyncio
import secrets
from collections import defaultdict, deque
from dataclasses import dataclass, field

from vllm_ascend_kv.proxy.engines import EngineInstance
from vllm_ascend_kv.proxy.errors import ErrorReply
from vllm_ascend_kv.rendezvous.tickets import Pairing, Registration, Setback

MAX_REGISTRATIONS = 65536
LATE_PREFILL_REGISTRATION_SECONDS = 2.0


@dataclass(eq=False)
class PendingRegistration:
    """A registration and, once it is settled, the proxy's answer to it."""

    registration: Registration
    claims: int = 0  # For P's: how many of D's have been paired with it.
    pairing: Pairing | None = None  # Stays None if the transfer ends without an answer for it.
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    def settle(self, pairing: Pairing | None) -> None:
        self.pairing = pairing
        self.settled.set()

    def settle_as_ended(self) -> None:
        """The transfer is over: P learns how many claims it got, and D gets no pairing."""
        self.settle(Pairing(claims=self.claims) if self.registration.role == "prefill" else None)


class Transfer:
    """One attempt at a hand-off between two engines, and their registrations for it."""

    def __init__(self, prefill: EngineInstance, decode: EngineInstance, claims: int) -> None:
        self.id = secrets.token_hex(16)
        self.engines = {"prefill": prefill, "decode": decode}
        self.claims = claims
        self.paired = False
        self.setback: Setback | None = None  # The first that D has reported.
        self.has_setback = asyncio.Event()
        self._registrations: dict[tuple[str, str], PendingRegistration] = {}  # By role and id.
        # Unsettled registrations by prompt digest. For any digest, one of the two queues is empty.
        self._waiting_prefills: defaultdict[str, deque[PendingRegistration]] = defaultdict(deque)
        self._waiting_decodes: defaultdict[str, deque[PendingRegistration]] = defaultdict(deque)
        self._prefill_may_register = True
        self._ended = False
        self._timer: asyncio.TimerHandle | None = None

    def has_registered(self, role: str) -> bool:
        return any(registered_role == role for registered_role, _ in self._registrations)

    def register(self, registration: Registration) -> PendingRegistration:
        """Record a registration and pair it if possible. A repeated post gets the record of the first."""
        if known := self._registrations.get((registration.role, registration.id)):
            if known.registration != registration:
                raise ErrorReply.saying(409, "This registration id was already used with another ticket.")
            return known
        if len(self._registrations) >= MAX_REGISTRATIONS:
            raise ErrorReply.saying(429, f"A transfer takes at most {MAX_REGISTRATIONS} registrations.")
        pending = self._registrations[registration.role, registration.id] = PendingRegistration(registration)
        if self._ended:
            pending.settle_as_ended()
        else:
            waiting = self._waiting_prefills if registration.role == "prefill" else self._waiting_decodes
            waiting[registration.ticket.digest].append(pending)
            self._pair(registration.ticket.digest)
        return pending

    def note_setback(self, setback: Setback) -> None:
        self.setback = self.setback or setback
        self.has_setback.set()

    def prefill_ended(self) -> None:
        """P has answered. It registers from another thread, which its answer can overtake, so D waits a bit longer."""
        if not self._ended:
            self._timer = asyncio.get_running_loop().call_later(
                LATE_PREFILL_REGISTRATION_SECONDS, self._stop_expecting_prefill
            )

    def end(self) -> None:
        """The request to D is over, so no more claims can come."""
        self._ended = True
        if self._timer:
            self._timer.cancel()
        for pending in self._registrations.values():
            if not pending.settled.is_set():
                pending.settle_as_ended()
        self._waiting_prefills.clear()
        self._waiting_decodes.clear()

    def _stop_expecting_prefill(self) -> None:
        self._prefill_may_register = False
        for digest in self._waiting_decodes:
            self._pair(digest)

    def _pair(self, digest: str) -> None:
        prefills, decodes = self._waiting_prefills[digest], self._waiting_decodes[digest]
        while prefills and decodes:
            prefill = prefills[0]
            decodes.popleft().settle(Pairing(ticket=prefill.registration.ticket))
            self.paired = True
            prefill.claims += 1
            if prefill.claims == self.claims:
                prefills.popleft().settle(Pairing(claims=prefill.claims))
        while decodes and not self._prefill_may_register:
            decodes.popleft().settle(Pairing(ticket=None))
