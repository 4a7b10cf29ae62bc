"""D's scheduler: finds out, holding no blocks, whether P has a request's KV, and keeps the lease alive."""

import enum
import secrets
from dataclasses import dataclass, field

from vllm_ascend_kv.control.channel import OtherVersion, Peer
from vllm_ascend_kv.engine_info import fingerprint_differences
from vllm_ascend_kv.handoff.context import ProtocolContext, logger
from vllm_ascend_kv.handoff.messages import Claim, Hello, Offer, OfferKey, OfferState, Release, TransferStatus
from vllm_ascend_kv.metrics import Failure


class ClaimStage(enum.Enum):
    SEEKING = "seeking"  # P's address is not known yet.
    WAITING = "waiting"
    OFFERED = "offered"
    LOADING = "loading"  # The workers decide the outcome from here on.
    MISSED = "missed"
    DECLINED = "declined"  # To break a cycle of engines that each wait for the other's blocks.
    FAILED = "failed"


_OPEN = (ClaimStage.SEEKING, ClaimStage.WAITING, ClaimStage.OFFERED, ClaimStage.LOADING)


@dataclass
class OpenClaim:
    key: OfferKey
    since: float
    id: str
    deadline: float  # For P's next word.
    stage: ClaimStage = ClaimStage.SEEKING
    producer: Peer | None = None
    offer: str = ""
    attempt: int = 0
    failure: Failure | None = None
    blocks: list[int] = field(default_factory=list)
    offered_at: float = 0.0


class ClaimBook:
    def __init__(self, context: ProtocolContext, fingerprint: dict[str, str]) -> None:
        self._context, self._fingerprint = context, fingerprint
        self._by_request: dict[str, OpenClaim] = {}
        self._by_id: dict[str, OpenClaim] = {}
        self._next_heartbeat = 0.0
        self._last_refused: Peer | None = None

    def get(self, request_id: str) -> OpenClaim | None:
        return self._by_request.get(request_id)

    def add(
        self, request_id: str, key: OfferKey, now: float, seek_seconds: float, expects_hello: bool = False
    ) -> OpenClaim:
        """With `expects_hello`, the transfer id is this request's own, and P will call with it."""
        claim = OpenClaim(key, now, key.transfer if expects_hello else secrets.token_hex(8), now + seek_seconds)
        self._by_request[request_id] = self._by_id[claim.id] = claim
        return claim

    def found(self, claim: OpenClaim, producer: Peer, now: float) -> None:
        """P's address has arrived, possibly after the request stopped needing it."""
        if claim.producer is not None:
            return
        claim.producer = producer
        if claim.stage is ClaimStage.SEEKING and claim.id in self._by_id:
            claim.stage, claim.deadline = ClaimStage.WAITING, now + self._context.timing.lease
            self._context.send(producer, Claim(claim.key, claim.id))
        else:
            self._let_go(claim)

    def not_found(self, claim: OpenClaim, failure: Failure | None) -> None:
        """The search for P has ended. Without a failure, P never had this prompt."""
        if claim.stage is not ClaimStage.SEEKING or claim.id not in self._by_id:
            return
        if failure:
            self._fail(claim, failure)
        else:
            self._miss(claim)

    def release(self, request_id: str) -> None:
        """The request is done with P, for whatever reason, and never asks again."""
        if claim := self._by_request.pop(request_id, None):
            del self._by_id[claim.id]
            if claim.stage not in (
                ClaimStage.FAILED,
                ClaimStage.DECLINED,
            ):  # A second release could use up a repeated prompt's offer.
                self._let_go(claim)

    def receive(self, sender: Peer, message: Hello | Offer | OtherVersion, now: float) -> None:
        if isinstance(message, OtherVersion):
            self._refuse_version(sender, message)
        elif isinstance(message, Hello):
            claim = self._by_id.get(message.key.transfer)
            if claim and claim.key == message.key and claim.producer in (None, sender):
                self.found(claim, sender, now)
            else:
                self._context.send(sender, Release(message.key, message.key.transfer))
        elif (claim := self._by_id.get(message.claim)) and claim.producer == sender:
            self._on_offer(claim, message, now)

    def _refuse_version(self, sender: Peer, versions: OtherVersion) -> None:
        detail = f"protocol version differs: {versions.theirs} on P, {versions.ours} on D"
        affected = [
            claim for claim in self._by_id.values() if claim.producer == sender and claim.stage is ClaimStage.WAITING
        ]
        for claim in affected:
            self._fail(claim, Failure("incompatible", detail))
        if not affected and sender != self._last_refused:
            logger.error("Ignoring the engine at %s: %s", sender.address, detail)
        self._last_refused = sender

    def _on_offer(self, claim: OpenClaim, offer: Offer, now: float) -> None:
        if claim.stage not in (ClaimStage.WAITING, ClaimStage.OFFERED):
            return
        if claim.offer and offer.offer not in ("", claim.offer):
            return
        claim.deadline = now + self._context.timing.lease
        if offer.state is OfferState.UNKNOWN:
            self._miss(claim)
        elif offer.state is OfferState.GONE:
            self._fail(claim, Failure("offer_gone", offer.reason))
        elif differences := fingerprint_differences(offer.fingerprint, self._fingerprint):
            self._fail(claim, Failure("incompatible", differences))
        elif now > claim.since + self._context.timing.patience:
            self._fail(claim, Failure("timeout", f"P is alive, but no load has begun in {now - claim.since:.0f} s"))
        elif offer.attempt > claim.attempt or (offer.attempt == claim.attempt and claim.stage is ClaimStage.WAITING):
            claim.offer, claim.attempt, claim.offered_at = offer.offer, offer.attempt, now
            claim.stage = ClaimStage.OFFERED if offer.state is OfferState.ADMITTED else ClaimStage.WAITING

    def tick(self, now: float) -> None:
        timing = self._context.timing
        if renew := now >= self._next_heartbeat:
            self._next_heartbeat = now + timing.heartbeat
        for claim in self._by_id.values():
            # A load that began late in P's silence would wait a whole lease of its own.
            if claim.stage is ClaimStage.OFFERED and now > claim.deadline - timing.lease * 2 / 3:
                claim.stage = ClaimStage.WAITING
            if claim.stage in (ClaimStage.SEEKING, ClaimStage.WAITING, ClaimStage.OFFERED) and now > claim.deadline:
                detail = "P stopped answering" if claim.producer else "P never made contact"
                self._fail(claim, Failure("peer_silent", f"{detail}; waited {now - claim.since:.0f} s in all"))
            elif claim.stage in _OPEN and now > claim.since + timing.patience * (2 if claim.blocks else 1):
                self._fail(claim, Failure("timeout", f"the hand-off has not ended in {now - claim.since:.0f} s"))
            elif (
                renew and claim.producer and claim.stage in (ClaimStage.WAITING, ClaimStage.OFFERED, ClaimStage.LOADING)
            ):
                self._context.send(claim.producer, Claim(claim.key, claim.id, claim.offer))

    def fail_all(self, failure: Failure) -> None:
        """Every P gets its blocks back. A load that is under way fails when P no longer confirms it."""
        for claim in self._by_id.values():
            if claim.stage in _OPEN:
                self._fail(claim, failure)

    def decline(self, claim: OpenClaim) -> None:
        """P gets its blocks back, and the request will be computed here."""
        claim.stage = ClaimStage.DECLINED
        self._context.recorder.record("misses_total")
        logger.warning("This engine is full of KV for its peers; computing transfer %r here", claim.key.transfer)
        self._let_go(claim)

    def offered(self) -> list[OpenClaim]:
        return [claim for claim in self._by_id.values() if claim.stage is ClaimStage.OFFERED]

    def _miss(self, claim: OpenClaim) -> None:
        claim.stage = ClaimStage.MISSED
        self._context.recorder.record("misses_total")
        logger.warning("P has no offer for this prompt in transfer %r; computing it here", claim.key.transfer)

    def _fail(self, claim: OpenClaim, failure: Failure) -> None:
        claim.stage, claim.failure = ClaimStage.FAILED, failure
        self._context.report(claim.key, claim.producer, failure)
        self._let_go(claim)

    def _let_go(self, claim: OpenClaim) -> None:
        if claim.producer:
            self._context.send(claim.producer, Release(claim.key, claim.id, claim.offer))

    def status(self, now: float) -> list[TransferStatus]:
        return [
            TransferStatus(
                "decode",
                claim.key.transfer[:8],
                claim.stage.value,
                now - claim.since,
                claim.blocks,
                [claim.producer.address] if claim.producer else [],
            )
            for claim in self._by_id.values()
        ]
