import pytest

from tests.support.simulation.bench import FINGERPRINT, KEY, TIMING, D, Wire, peer
from vllm_ascend_kv.handoff import announcer, offers
from vllm_ascend_kv.handoff.messages import (
    MAX_RANKS,
    Check,
    Claim,
    Confirm,
    Hello,
    OfferKey,
    OfferState,
    Release,
    Watch,
)


class Bench(Wire):
    """An `OfferBook` whose messages are recorded."""

    def __init__(self):
        super().__init__()
        self.book = offers.OfferBook(self.context, FINGERPRINT)

    def hold(self, request_id="request", claims=1, key=KEY, now=0):
        offer = self.book.add(request_id, key, claims, now)
        self.book.promise(request_id)
        assert self.book.finish(request_id, [1, 2], now)
        return offer

    def ask(self, message, now=0, sender=D):
        self.take()
        self.book.receive(sender, message, now)
        return next(iter(self.take()), None)

    def closed(self, now):
        self.book.tick(now)
        return [offer.name for offer in self.book.take_closed()]


@pytest.fixture
def p():
    return Bench()


def test_blocks_are_held_until_every_claim_is_released(p):
    p.hold(claims=2)
    for _ in range(2):
        p.ask(Release(KEY, "a"))
    assert p.closed(1) == []
    p.ask(Release(KEY, "b"))
    assert p.closed(1) == ["request"]
    assert p.closed(100) == []


def test_a_further_samples_release_may_overtake_its_claim(p):
    p.hold().is_shared = True
    for message in (Claim(KEY, "a"), Release(KEY, "b"), Claim(KEY, "b"), Release(KEY, "a")):
        p.ask(message)
    assert p.closed(0) == ["request"]


def test_a_used_ticket_or_another_prompt_finds_nothing(p):
    p.hold()
    assert p.ask(Claim(OfferKey(KEY.transfer, "another"), "a")).state is OfferState.UNKNOWN
    assert p.ask(Claim(KEY, "a")).state is OfferState.PROMISED
    assert p.ask(Claim(KEY, "b")).state is OfferState.UNKNOWN


def test_an_expired_claim_is_not_confirmed_by_a_repeated_prompts_offer(p):
    first, second = p.hold("first"), p.hold("second")
    assert p.ask(Claim(KEY, "a")).offer == first.id
    assert p.closed(TIMING.lease + 1) == ["first"]
    for message in (Claim(KEY, "a", first.id), Claim(KEY, "a"), Check(KEY, "a", first.id, 0)):
        assert not isinstance(answer := p.ask(message, TIMING.lease + 1), Confirm)
    assert answer.state is OfferState.GONE
    assert p.ask(Check(KEY, "a", second.id, 0)) == Confirm("a", 0)


def test_a_repeated_release_leaves_a_repeated_prompts_offer(p):
    first, _ = p.hold("first"), p.hold("second")
    p.ask(Claim(KEY, "a"))
    for _ in range(2):
        p.ask(Release(KEY, "a", first.id))
    assert p.closed(1) == ["first"]


def test_only_the_promised_attempt_is_confirmed(p):
    offer = p.book.add("request", KEY, 1, 0)
    p.ask(Claim(KEY, "a"))
    assert p.ask(Check(KEY, "a", offer.id, 0)).state is OfferState.QUEUED
    p.book.promise("request")
    p.book.withdraw("request")
    assert p.ask(Check(KEY, "a", offer.id, 1)).state is OfferState.WITHDRAWN
    p.book.promise("request")
    assert p.ask(Check(KEY, "a", offer.id, 0)).attempt == 1
    assert p.ask(Check(KEY, "a", offer.id, 1)) == Confirm("a", 1)


def test_an_unclaimed_offer_expires_unless_the_proxy_says_to_wait(p):
    p.hold("forgotten"), p.hold("expected")
    p.book.expect("expected", 20)
    assert p.closed(TIMING.offer - 1) == []
    assert p.closed(TIMING.offer + 1) == ["forgotten"]
    assert p.closed(TIMING.offer + 21) == ["expected"]
    assert p.context.recorder.take()["expired_leases_total"] == 2


def test_renewals_cannot_hold_blocks_for_ever(p):
    p.hold()
    p.ask(Claim(KEY, "a"), TIMING.patience - 1)
    assert p.closed(TIMING.patience - 1) == []
    assert p.closed(TIMING.patience + 1) == ["request"]


def test_hello_is_repeated_until_it_is_answered(p):
    p.book.add("request", KEY, 1, 0, hello_to=D)
    p.book.tick(1)
    assert p.take() == [Hello(KEY)] * 2
    p.ask(Claim(KEY, "a"), 1)
    p.book.tick(3)
    assert p.take() == []


def test_open_offers_and_remembered_failures_are_limited(p, monkeypatch):
    monkeypatch.setattr(offers, "MAX_OFFERS", 3)
    monkeypatch.setattr(offers, "MAX_REMEMBERED_FAILURES", 2)
    keys = [OfferKey(str(i), "digest") for i in range(3)]
    for key in keys:
        p.hold(key.transfer, key=key)
    assert p.book.add("one more", KEY, 1, 0) is None
    assert len(p.closed(TIMING.offer + 1)) == 3
    assert [p.ask(Claim(key, "a")).state for key in keys] == [OfferState.UNKNOWN, OfferState.GONE, OfferState.GONE]
    assert p.book.add("one more", KEY, 1, 0)


def test_a_claims_listeners_are_limited(p):
    p.book.add("request", KEY, 1, 0)
    for i in range(2 * MAX_RANKS):
        p.ask(Claim(KEY, "a"), sender=peer(i))
    p.book.promise("request")
    assert len(p.take()) == MAX_RANKS + 1


def test_watches_are_limited_and_expire(monkeypatch):
    monkeypatch.setattr(announcer, "MAX_WATCHES", 2)
    wire = Wire()
    worker = announcer.Announcer(wire.context, 1)
    for offer in "abca":
        worker.receive(D, Watch(offer), 0)
    assert [ready.offer for ready in wire.take()] == ["a", "b", "a"]
    worker.tick(TIMING.lease + 1)
    worker.receive(D, Watch("c"), TIMING.lease + 1)
    assert [ready.offer for ready in wire.take()] == ["c"]
