"""P's scheduler: which requests are on offer, who has claimed them, and when their blocks may be freed.

An offer opens when its request arrives, and moves through the states that D sees in `Offer` messages:

    From                Event                                                       To
    QUEUED, WITHDRAWN   `promise`: the prefill is sure to finish                      PROMISED
    PROMISED            `withdraw`: vLLM preempts it, and the attempt number rises  WITHDRAWN
    PROMISED            `finish`: the prefill has ended                             PROMISED, with its blocks held
    any                 the request is cut short, or P gives up                     GONE, and closed
    any                 every expected claim is released or has expired             closed

Each claim holds a lease, which D renews with every `Claim` or `Check`. The connector frees the blocks of the offers
that `take_closed` returns. Only this book decides that blocks may be reused, and only it sends `Confirm`, so the two
cannot disagree.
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
    """One claim's hold on an offer, and the processes of D that are told when the offer changes."""

    renewed: float
    listeners: dict[Peer, None] = field(default_factory=dict)  # An ordered set: D's scheduler, then its workers.

    @property
    def claimant(self) -> Peer:
        return next(iter(self.listeners))


@dataclass
class OpenOffer:
    """One request's KV on offer, as P's scheduler sees it."""

    name: str  # The request's id, with a suffix if an earlier offer still has that.
    key: OfferKey
    claims: int  # How many are expected: one for each of D's samples.
    since: float
    hello_to: Peer | None  # D's scheduler, if P was given its address and must make contact.
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    state: OfferState = OfferState.QUEUED
    attempt: int = 0
    # A P-first router gives one ticket to all of D's samples, so while one claim is open, unexpected ones are accepted.
    is_shared: bool = False
    leases: dict[str, _Lease] = field(default_factory=dict)  # By claim.
    ended: dict[str, str] = field(default_factory=dict)  # Claim to why it failed; empty if it was released.
    held: list[int] | None = None  # The blocks that are kept for D, once the request has finished.
    unclaimed_until: float = float("inf")  # The deadline for the claims that have not come yet.

    @property
    def unclaimed(self) -> int:
        """The expected claims that have not come. Negative if a shared offer has accepted more."""
        return self.claims - len(self.leases) - len(self.ended)

    def knows(self, claim: str) -> bool:
        return claim in self.leases or claim in self.ended


class OfferBook:
    """All the offers of one of P's schedulers.

    Not thread-safe: vLLM's scheduler thread, the channel's thread (`receive`, `claimant`, `tick`, `give_up_unfinished`,
    `status`) and the callback client's thread (`get`, `expect`) call it under the hand-off scheduler's lock.
    """

    def __init__(self, context: ProtocolContext, fingerprint: dict[str, str]) -> None:
        self._context, self._fingerprint = context, fingerprint
        self._offers: dict[str, OpenOffer] = {}  # By request id.
        self._by_key: dict[OfferKey, dict[str, OpenOffer]] = {}  # Then by offer id: repeated prompts share a key.
        self._failed: OrderedDict[OfferKey, str] = OrderedDict()  # Why recent offers failed, to tell late claims.
        self._closed: list[OpenOffer] = []
        self._next_hello = 0.0

    def get(self, name: str) -> OpenOffer | None:
        return self._offers.get(name)

    def has(self, key: OfferKey) -> bool:
        return key in self._by_key

    def add(self, name: str, key: OfferKey, claims: int, now: float, hello_to: Peer | None = None) -> OpenOffer | None:
        """Open an offer that expects `claims` claims. Returns None if too many offers are open."""
        if len(self._offers) >= MAX_OFFERS:
            return None
        offer = self._offers[name] = OpenOffer(name, key, claims, now, hello_to)
        self._by_key.setdefault(key, {})[offer.id] = offer
        if hello_to:
            self._context.send(hello_to, Hello(key))
        return offer

    def promise(self, name: str) -> None:
        """Tell D that the prefill is sure to finish, so that it may allocate its blocks."""
        if (offer := self.get(name)) and offer.state is not OfferState.PROMISED:
            offer.state = OfferState.PROMISED
            self._publish(offer)

    def withdraw(self, name: str) -> None:
        """vLLM has preempted the request. Call this before any worker can reuse its blocks."""
        if offer := self.get(name):
            offer.attempt += 1
            if offer.state is OfferState.PROMISED:
                offer.state = OfferState.WITHDRAWN
            self._publish(offer)

    def finish(self, name: str, blocks: list[int] | None, now: float) -> bool:
        """The request has ended. Returns whether its blocks must be held until `take_closed` returns the offer.

        `blocks` is None if the prefill was cut short.
        """
        if not (offer := self.get(name)):
            return False
        if blocks is None or offer.state is not OfferState.PROMISED:
            self._close(offer, "P's request ended before its prefill did")
            return False
        offer.held = blocks
        offer.since = now
        offer.unclaimed_until = now + self._context.timing.offer
        return True

    def expect(self, name: str, now: float, claims: int | None = None) -> None:
        """Extend the wait for claims on the proxy's word. `claims` is how many it paired, or None if more may come."""
        if not (offer := self.get(name)):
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
        return offer.state is OfferState.PROMISED and offer.attempt == attempt

    def _offer_for(self, message: Claim | Check | Release) -> OpenOffer | None:
        """The offer that a message is about: one that knows its claim, or else one with room for a new claim.

        A claim that names its offer never moves to another with the same key. That one's `Confirm` would vouch for
        blocks that D has not read.
        """
        offers = self._by_key.get(message.key, {})
        if message.offer:
            named = offers.get(message.offer)
            return named if named and named.knows(message.claim) else None
        for offer in offers.values():
            if offer.knows(message.claim):
                return offer
        for offer in offers.values():
            if offer.unclaimed > 0:
                return offer
        if not isinstance(message, Check):  # A `Release` too, in case it has overtaken its `Claim`.
            for offer in offers.values():
                extra_claims = -offer.unclaimed
                if offer.is_shared and offer.leases and extra_claims < MAX_CLAIMS:
                    return offer
        return None

    def give_up_unfinished(self, reason: str) -> None:
        """Close the offers whose prefill has not ended, because the engine has stalled."""
        for offer in list(self._offers.values()):
            if offer.held is None:
                self._context.report(offer.key, None, Failure("stalled", reason))
                self._close(offer, reason)

    def give_up_all(self, reason: str) -> None:
        for offer in list(self._offers.values()):
            self._close(offer, reason)

    def tick(self, now: float) -> None:
        """Expire leases and claims that never came, repeat each `Hello`, and close the offers that are done."""
        timing = self._context.timing
        say_hello = now >= self._next_hello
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
                self._expire(offer, offer.hello_to, f"nobody claimed the offer within {timing.offer:g} s")
            if say_hello and offer.hello_to and offer.unclaimed > 0:
                self._context.send(offer.hello_to, Hello(offer.key))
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
        del self._offers[offer.name]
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
