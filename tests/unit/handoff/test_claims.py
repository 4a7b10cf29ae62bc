import pytest

from tests.support.simulation.bench import FINGERPRINT, KEY, TIMING, P, Wire, peer
from vllm_ascend_kv.control.channel import OtherVersion, Peer
from vllm_ascend_kv.handoff.claims import ClaimBook, ClaimStage
from vllm_ascend_kv.handoff.messages import Claim, Hello, Offer, OfferKey, OfferState, Release


class Bench(Wire):
    """A `ClaimBook` whose messages are recorded."""

    def __init__(self):
        super().__init__()
        self.book = ClaimBook(self.context, FINGERPRINT)
        self.claim = self.book.add("request", KEY, 0, TIMING.offer, expects_hello=True)

    def hear(self, state=OfferState.PROMISED, attempt=0, now=0, sender=P, offer="offer", fingerprint=FINGERPRINT):
        self.book.receive(sender, Offer(self.claim.id, state, offer, attempt, fingerprint), now)
        return self.claim.stage


@pytest.fixture
def d():
    bench = Bench()
    bench.book.receive(P, Hello(KEY), 0)
    assert bench.take() == [Claim(KEY, bench.claim.id)]
    return bench


def test_blocks_are_taken_only_for_the_latest_promised_attempt(d):
    assert d.hear(OfferState.QUEUED) is ClaimStage.WAITING
    assert d.hear(OfferState.PROMISED) is ClaimStage.OFFERED
    assert d.hear(OfferState.QUEUED) is ClaimStage.OFFERED
    assert d.hear(OfferState.WITHDRAWN, 1) is ClaimStage.WAITING
    assert d.hear(OfferState.PROMISED, 0) is ClaimStage.WAITING
    assert d.hear(OfferState.PROMISED, 1) is ClaimStage.OFFERED


def test_other_senders_and_other_offers_are_ignored(d):
    d.hear(OfferState.QUEUED)
    assert d.hear(sender=Peer(P.address, "restarted")) is ClaimStage.WAITING
    assert d.hear(offer="another") is ClaimStage.WAITING


def test_another_fingerprint_is_refused_with_both_values_and_released_once(d):
    assert d.hear(fingerprint={"dtype": "bfloat16"}) is ClaimStage.FAILED
    assert d.claim.failure == ("incompatible", "dtype differs: bfloat16 on P, float16 on D")
    d.book.release("request")
    assert d.take() == [Release(KEY, d.claim.id)]


def test_another_protocol_version_is_refused_with_both_values(d):
    d.book.receive(P, OtherVersion(theirs=2, ours=1), 0)
    assert d.claim.failure == ("incompatible", "protocol version differs: 2 on P, 1 on D")


def test_no_blocks_are_taken_for_a_silent_producer(d):
    d.hear()
    d.book.tick(TIMING.lease / 2)
    assert d.claim.stage is ClaimStage.WAITING
    assert d.hear(now=TIMING.lease / 2) is ClaimStage.OFFERED
    d.book.tick(TIMING.lease * 1.6)
    assert d.claim.failure.cause == "peer_silent"


def test_a_live_producer_is_waited_for_until_patience_ends(d):
    assert d.hear(OfferState.QUEUED, now=TIMING.patience - 1) is ClaimStage.WAITING
    assert d.hear(OfferState.QUEUED, now=TIMING.patience + 1) is ClaimStage.FAILED
    assert d.claim.failure.cause == "timeout"


@pytest.mark.parametrize(
    ("sender", "key"), [(peer(0), KEY), (P, OfferKey(KEY.transfer, "another")), (P, OfferKey("old", "x"))]
)
def test_a_hello_that_nobody_needs_is_released(d, sender, key):
    d.book.receive(sender, Hello(key), 0)
    assert d.sent == [(sender, Release(key, key.transfer))]


def test_a_producer_found_after_an_abort_is_released():
    d = Bench()
    d.book.release("request")
    d.book.found(d.claim, P, 1)
    assert d.take() == [Release(KEY, d.claim.id)]
