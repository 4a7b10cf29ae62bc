"""P's scheduler: which requests are on offer, who has claimed them, and when their blocks may go.

It alone decides that blocks may be reused, and it alone sends `Confirm`, so the two cannot disagree.
"""

import secrets
from collections import OrderedDict
from dataclasses import dataclass, field

from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.handoff.context import ProtocolContext
from vllm_ascend_kv.handoff.messages import (
    MAX_RANKS,
    Check,
    Claim,
    Confirm,
    Hello,
    Offer,
    OfferKey,
    OfferState,
    Release,
    TransferStatus,
)
from vllm_ascend_kv.metrics import Failure
from vllm_ascend_kv.rendezvous.tickets import MAX_CLAIMS

MAX_OFFERS = 65536
MAX_REMEMBERED_FAILURES = 4096


@dataclass
class _Lease:
    renewed: float
    listeners: dict[Peer, None] = field(default_factory=dict)  # D's scheduler, then its workers.

    @property
    def claimant(self) -> Peer:
        return next(iter(self.listeners))


@dataclass
class OpenOffer:
    request_id: str
    key: OfferKey
    claims: int
    since: float
    greet: Peer | None
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    state: OfferState = OfferState.QUEUED
    attempt: int = 0
    is_shared: bool = False  # While one claim is open, it takes more: a router gives one ticket to all samples.
    leases: dict[str, _Lease] = field(default_factory=dict)
    ended: dict[str, str] = field(default_factory=dict)  # Claim to why it failed; empty if it was released.
    held: list[int] | None = None  # Set when the request has finished.
    unclaimed_until: float = float("inf")

    @property
    def unclaimed(self) -> int:
        return self.claims - len(self.leases) - len(self.ended)

    def knows(self, claim: str) -> bool:
        return claim in self.leases or claim in self.ended


class OfferBook:
    def __init__(self, context: ProtocolContext, fingerprint: dict[str, str]) -> None:
        self._context, self._fingerprint = context, fingerprint
        self._offers: dict[str, OpenOffer] = {}
        self._by_key: dict[OfferKey, dict[str, OpenOffer]] = {}  # Repeated prompts share a key, so then by id.
        self._failed: OrderedDict[OfferKey, str] = OrderedDict()
        self._closed: list[OpenOffer] = []
        self._next_hello = 0.0

    def get(self, request_id: str) -> OpenOffer | None:
        return self._offers.get(request_id)

    def has(self, key: OfferKey) -> bool:
        return key in self._by_key

    def add(
        self, request_id: str, key: OfferKey, claims: int, now: float, greet: Peer | None = None
    ) -> OpenOffer | None:
        """`greet` is D, if P was given its address. Returns None if too many offers are open."""
        if len(self._offers) >= MAX_OFFERS:
            return None
        offer = self._offers[request_id] = OpenOffer(request_id, key, claims, now, greet)
        self._by_key.setdefault(key, {})[offer.id] = offer
        if greet:
            self._context.send(greet, Hello(key))
        return offer

    def admit(self, request_id: str) -> None:
        if (offer := self.get(request_id)) and offer.state is not OfferState.ADMITTED:
            offer.state = OfferState.ADMITTED
            self._publish(offer)

    def withdraw(self, request_id: str) -> None:
        """Call before any worker can reuse the preempted request's blocks."""
        if offer := self.get(request_id):
            offer.attempt += 1
            if offer.state is OfferState.ADMITTED:
                offer.state = OfferState.WITHDRAWN
            self._publish(offer)

    def finish(self, request_id: str, blocks: list[int] | None, now: float) -> bool:
        """`blocks` is None if the prefill was cut short. Returns whether they must be held until `take_closed`."""
        if not (offer := self.get(request_id)):
            return False
        if blocks is None or offer.state is not OfferState.ADMITTED:
            self._close(offer, "P's request ended before its prefill did")
            return False
        offer.held, offer.since, offer.unclaimed_until = blocks, now, now + self._context.timing.offer
        return True

    def expect(self, request_id: str, now: float, claims: int | None = None) -> None:
        """The proxy says how many claims were paired in all, or with None that more may still come."""
        if not (offer := self.get(request_id)):
            return
        if offer.held is not None:
            offer.unclaimed_until = now + self._context.timing.offer
        if claims is not None:
            offer.claims = min(offer.claims, claims)
            self._close_if_done(offer)

    def take_closed(self) -> list[OpenOffer]:
        closed, self._closed = self._closed, []
        return closed

    def receive(self, sender: Peer, message: Claim | Check | Release, now: float) -> None:
        claim, offer = message.claim, self._offer_for(message)
        if isinstance(message, Release):
            if offer and claim not in offer.ended:
                offer.leases.pop(claim, None)
                offer.ended[claim] = ""
                self._close_if_done(offer)
        elif offer is None or claim in offer.ended:
            reason = offer.ended[claim] if offer else self._failed.get(message.key, "")
            self._context.send(sender, Offer(claim, OfferState.GONE if reason else OfferState.UNKNOWN, reason=reason))
        else:
            lease = offer.leases.setdefault(claim, _Lease(now))
            lease.renewed = now
            if len(lease.listeners) <= MAX_RANKS:
                lease.listeners[sender] = None
            confirmed = isinstance(message, Check) and self._still_holds(offer, message.attempt)
            self._context.send(sender, Confirm(claim, offer.attempt) if confirmed else self._describe(offer, claim))

    def claimant(self, message: Claim) -> Peer | None:
        """The scheduler that made this claim."""
        offer = self._offer_for(message)
        return offer.leases[message.claim].claimant if offer and message.claim in offer.leases else None

    def _still_holds(self, offer: OpenOffer, attempt: int) -> bool:
        return offer.state is OfferState.ADMITTED and offer.attempt == attempt

    def _offer_for(self, message: Claim | Check | Release) -> OpenOffer | None:
        """A claim that names its offer never takes up another, whose blocks would vouch for those of the first."""
        offers = self._by_key.get(message.key, {})
        if message.offer:
            named = offers.get(message.offer)
            return named if named and named.knows(message.claim) else None
        known = (offer for offer in offers.values() if offer.knows(message.claim))
        vacant = (offer for offer in offers.values() if offer.unclaimed > 0)
        in_use = (
            offer for offer in offers.values() if offer.is_shared and offer.leases and -offer.unclaimed < MAX_CLAIMS
        )
        return next(known, None) or next(vacant, None) or (next(in_use, None) if isinstance(message, Claim) else None)

    def give_up_unfinished(self, reason: str) -> None:
        for offer in list(self._offers.values()):
            if offer.held is None:
                self._context.report(offer.key, None, Failure("stalled", reason))
                self._close(offer, reason)

    def give_up_all(self, reason: str) -> None:
        for offer in list(self._offers.values()):
            self._close(offer, reason)

    def tick(self, now: float) -> None:
        timing, say_hello = self._context.timing, now >= self._next_hello
        if say_hello:
            self._next_hello = now + timing.heartbeat
        for offer in list(self._offers.values()):
            overdue = offer.held is not None and now > offer.since + timing.patience
            for claim, lease in list(offer.leases.items()):
                if overdue or now > lease.renewed + timing.lease:
                    del offer.leases[claim]
                    offer.ended[claim] = "D took too long to load" if overdue else "D stopped renewing its lease"
                    self._expire(offer, lease.claimant, offer.ended[claim])
            if offer.unclaimed > 0 and (overdue or now > offer.unclaimed_until):
                offer.claims -= offer.unclaimed
                self._expire(offer, offer.greet, f"nobody claimed the offer within {timing.offer:g} s")
            if say_hello and offer.greet and offer.unclaimed > 0:
                self._context.send(offer.greet, Hello(offer.key))
            self._close_if_done(offer)

    def _expire(self, offer: OpenOffer, peer: Peer | None, reason: str) -> None:
        self._context.recorder.record("expired_leases_total")
        self._context.report(offer.key, peer, Failure("lease_expired", reason))
        self._remember_failure(offer.key, reason)

    def _remember_failure(self, key: OfferKey, reason: str) -> None:
        self._failed[key] = reason
        if len(self._failed) > MAX_REMEMBERED_FAILURES:
            self._failed.popitem(last=False)

    def _close_if_done(self, offer: OpenOffer) -> None:
        if not offer.leases and offer.unclaimed <= 0:
            self._close(offer)

    def _close(self, offer: OpenOffer, reason: str = "") -> None:
        del self._offers[offer.request_id]
        del self._by_key[offer.key][offer.id]
        if not self._by_key[offer.key]:
            del self._by_key[offer.key]
        self._closed.append(offer)
        if reason:
            self._remember_failure(offer.key, reason)
            offer.state = OfferState.GONE
            self._publish(offer, reason)

    def _describe(self, offer: OpenOffer, claim: str, reason: str = "") -> Offer:
        return Offer(claim, offer.state, offer.id, offer.attempt, self._fingerprint, reason)

    def _publish(self, offer: OpenOffer, reason: str = "") -> None:
        for claim, lease in offer.leases.items():
            for listener in lease.listeners:
                self._context.send(listener, self._describe(offer, claim, reason))

    def status(self, now: float) -> list[TransferStatus]:
        return [
            TransferStatus(
                "prefill",
                offer.key.transfer[:8],
                offer.state.value if offer.held is None else "held",
                now - offer.since,
                offer.held or [],
                [lease.claimant.address for lease in offer.leases.values()],
            )
            for offer in self._offers.values()
        ]
