"""D's scheduler: finds out whether P has a request's KV, and keeps renewing its lease on that KV.

Each of D's requests has one claim. D allocates no blocks until the claim is OFFERED, so a request that waits for P
costs no cache.

    From                Event                                                   To
    SEEKING             P's address arrives, in a ticket or a `Hello`           WAITING
    WAITING             P's `Offer` says that the prefill is sure to finish     OFFERED
    OFFERED             P preempts the request, or is silent for 1/3 lease      WAITING
    OFFERED, WAITING    vLLM allocates the blocks (the connector sets this)     LOADING
    OFFERED             this engine and its peer wait for each other's blocks   DECLINED
    before LOADING      P has no offer for this prompt                          MISSED
    before LOADING      P gives the offer up, is incompatible, or is silent     FAILED
    up to LOADING       the overall time limit passes, or `fail_all`            FAILED

After MISSED or DECLINED, D computes the prompt itself. After FAILED, `kv_load_failure_policy` decides. In any stage,
`ClaimBook.release` ends the claim and lets P free its blocks.
"""

import enum
import secrets
from dataclasses import dataclass, field

from vllm_ascend_kv.control.channel import OtherVersion, Peer
from vllm_ascend_kv.engine_info import fingerprint_differences
from vllm_ascend_kv.handoff.context import ProtocolContext, logger
from vllm_ascend_kv.handoff.messages import Claim, Hello, Offer, OfferKey, OfferState, Release, TransferStatus
from vllm_ascend_kv.metrics import Failure


class ClaimStage(enum.Enum):
    """Where a claim is in the table above."""

    SEEKING = "seeking"  # P's address is not known yet.
    WAITING = "waiting"  # For P to promise the prefill.
    OFFERED = "offered"
    LOADING = "loading"  # The workers decide the outcome from here on.
    MISSED = "missed"
    DECLINED = "declined"  # To break a cycle of engines that each wait for the other's blocks.
    FAILED = "failed"


_BEFORE_LOAD = (ClaimStage.SEEKING, ClaimStage.WAITING, ClaimStage.OFFERED)
_OPEN = (*_BEFORE_LOAD, ClaimStage.LOADING)
_RENEWS_LEASE = (ClaimStage.WAITING, ClaimStage.OFFERED, ClaimStage.LOADING)
_ALREADY_RELEASED = (ClaimStage.FAILED, ClaimStage.DECLINED)


@dataclass
class OpenClaim:
    """One request's claim on P's KV, as D's scheduler sees it."""

    key: OfferKey
    since: float
    id: str
    deadline: float  # Before its load, the claim fails unless P is heard from by then.
    stage: ClaimStage = ClaimStage.SEEKING
    producer: Peer | None = None
    offer: str = ""  # The offer's id, once P has named it.
    attempt: int = 0
    failure: Failure | None = None
    blocks: list[int] = field(default_factory=list)  # D's blocks that the load writes.
    offered_at: float = 0.0


class ClaimBook:
    """All the claims of one of D's schedulers.

    Not thread-safe: vLLM's scheduler thread, the channel's thread (`receive`, `tick`, `fail_all`, `status`) and the
    callback client's thread (`found`, `not_found`) call it under the hand-off scheduler's lock.
    """

    def __init__(self, context: ProtocolContext, fingerprint: dict[str, str]) -> None:
        self._context, self._fingerprint = context, fingerprint
        self._by_request: dict[str, OpenClaim] = {}
        self._by_id: dict[str, OpenClaim] = {}
        self._next_heartbeat = 0.0
        self._last_refused: Peer | None = None  # So that a peer of another version is logged only once in a row.

    def get(self, request_id: str) -> OpenClaim | None:
        return self._by_request.get(request_id)

    def add(
        self, request_id: str, key: OfferKey, now: float, seek_seconds: float, expects_hello: bool = False
    ) -> OpenClaim:
        """Open a claim, which waits `seek_seconds` for P's address.

        With `expects_hello`, the transfer id is unique to this request and serves as the claim's id, so that P's
        `Hello` finds the claim.
        """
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
            self._send_release(claim)

    def not_found(self, claim: OpenClaim, failure: Failure | None) -> None:
        """The search for P has ended. Without a failure, P never had this prompt."""
        if claim.stage is not ClaimStage.SEEKING or claim.id not in self._by_id:
            return
        if failure:
            self._fail(claim, failure)
        else:
            self._miss(claim)

    def begin_load(self, claim: OpenClaim, blocks: list[int]) -> None:
        """vLLM has given the request these blocks, and the workers will fill them."""
        claim.stage, claim.blocks = ClaimStage.LOADING, blocks

    def release(self, request_id: str) -> None:
        """The request is done with P, for whatever reason, and never asks again."""
        if claim := self._by_request.pop(request_id, None):
            del self._by_id[claim.id]
            # Repeated prompts share a key, so a second `Release` could use up another request's offer.
            if claim.stage not in _ALREADY_RELEASED:
                self._send_release(claim)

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
        if claim.offer and offer.offer not in ("", claim.offer):  # It is about another offer with the same key.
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
            claim.stage = ClaimStage.OFFERED if offer.state is OfferState.PROMISED else ClaimStage.WAITING

    def tick(self, now: float) -> None:
        """Fail the claims that are overdue, and renew the others' leases once a heartbeat."""
        timing = self._context.timing
        is_heartbeat = now >= self._next_heartbeat
        if is_heartbeat:
            self._next_heartbeat = now + timing.heartbeat
        for claim in self._by_id.values():
            # Start no load while P is silent: the load would wait a whole lease of its own before it failed.
            if claim.stage is ClaimStage.OFFERED and now > claim.deadline - timing.lease * 2 / 3:
                claim.stage = ClaimStage.WAITING
            # A load has a time limit of its own on the workers, so the claim's is doubled once it has begun.
            patience = timing.patience * (2 if claim.blocks else 1)
            if claim.stage in _BEFORE_LOAD and now > claim.deadline:
                detail = "P stopped answering" if claim.producer else "P never made contact"
                self._fail(claim, Failure("peer_silent", f"{detail}; waited {now - claim.since:.0f} s in all"))
            elif claim.stage in _OPEN and now > claim.since + patience:
                self._fail(claim, Failure("timeout", f"the hand-off has not ended in {now - claim.since:.0f} s"))
            elif is_heartbeat and claim.producer and claim.stage in _RENEWS_LEASE:
                self._context.send(claim.producer, Claim(claim.key, claim.id, claim.offer))

    def fail_all(self, failure: Failure) -> None:
        """Fail and release every open claim. A load that is under way then fails, as P no longer confirms it."""
        for claim in self._by_id.values():
            if claim.stage in _OPEN:
                self._fail(claim, failure)

    def decline(self, claim: OpenClaim) -> None:
        """Release an offered claim so that P can free its blocks. D will compute the prompt itself."""
        claim.stage = ClaimStage.DECLINED
        self._context.recorder.record("misses_total")
        logger.warning("This engine is full of KV for its peers; computing transfer %r here", claim.key.transfer)
        self._send_release(claim)

    def offered(self) -> list[OpenClaim]:
        return [claim for claim in self._by_id.values() if claim.stage is ClaimStage.OFFERED]

    def _miss(self, claim: OpenClaim) -> None:
        claim.stage = ClaimStage.MISSED
        self._context.recorder.record("misses_total")
        logger.warning("P has no offer for this prompt in transfer %r; computing it here", claim.key.transfer)

    def _fail(self, claim: OpenClaim, failure: Failure) -> None:
        claim.stage, claim.failure = ClaimStage.FAILED, failure
        self._context.report(claim.key, claim.producer, failure)
        self._send_release(claim)

    def _send_release(self, claim: OpenClaim) -> None:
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
