"""The simulation finds planted bugs. tests/integration/handoff/test_simulation.py runs it at length without any."""

import re

import pytest

from tests.support.simulation import protocol as simulation
from tests.support.simulation.world import Violation
from vllm_ascend_kv.handoff.announcer import Announcer
from vllm_ascend_kv.handoff.claims import ClaimBook
from vllm_ascend_kv.handoff.load import Load
from vllm_ascend_kv.handoff.loader import Loader
from vllm_ascend_kv.handoff.messages import Check, Confirm
from vllm_ascend_kv.handoff.offers import OfferBook

BUGS = []


def bug(owner, name, symptom):
    """The function replaces the method, and gets the real one as its first argument."""
    return lambda planted: BUGS.append(pytest.param(owner, name, planted, symptom, id=planted.__name__))


@bug(Load, "_advance", "wrong KV")
def confirm_is_skipped(real, load, now):
    real(load, now)
    load._confirmed = load._checking


@bug(Load, "_restart_if_newer", "wrong KV")
def a_new_attempt_does_not_restart_the_load(real, load, attempt):
    load._attempt = max(load._attempt, attempt)
    for read in load._reads:
        read.attempt = load._attempt


@bug(Load, "_advance", "wrong KV")
def a_new_attempt_does_not_wait_for_old_reads(real, load, now):
    old = [read for read in load._reads if read.attempt != load._attempt]
    load._reads = [read for read in load._reads if read not in old]
    real(load, now)
    load._reads += old


@bug(Load, "fail", "landed in a released block")
def a_failure_is_reported_before_quiet(real, load, failure):
    real(load, failure)
    load._reads.clear()


@bug(Load, "read_ended", "wrong KV")
def a_failed_read_counts(real, load, read, failure, now):
    return real(load, read, None, now)


@bug(Load, "expire", "never ended|too late")
def a_load_waits_for_ever(real, load, now):
    pass


@bug(Loader, "_retire_if_ended", "reported twice")
def a_load_is_reported_twice(real, loader, load):
    real(loader, load)
    if load.failure and load.ended:
        loader._ended(load)


@bug(OfferBook, "withdraw", "wrong KV")
def a_preemption_goes_unnoticed(real, book, request_id):
    pass


@bug(OfferBook, "receive", "wrong KV")
def any_check_is_confirmed(real, book, sender, message, now):
    if isinstance(message, Check):
        book._context.send(sender, Confirm(message.claim, message.attempt))
    else:
        real(book, sender, message, now)


@bug(OfferBook, "tick", "never ended|too late")
def leases_never_expire(real, book, now):
    real(book, 0.0)


@bug(Announcer, "computed", "wrong KV")
def layers_are_announced_early(real, announcer, chunk, layers):
    return real(announcer, chunk, range(announcer._num_layers))


@bug(Announcer, "forget", "leaks")
def closed_offers_are_remembered(real, announcer, offer):
    pass


@bug(ClaimBook, "tick", "without a fault")
def a_queued_claim_is_not_renewed(real, book, now):
    book._next_heartbeat = float("inf")
    real(book, now)


@pytest.mark.parametrize(("owner", "name", "planted", "symptom"), BUGS)
def test_a_planted_bug_is_found(monkeypatch, owner, name, planted, symptom):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: planted(real, *arguments))
    for seed in range(2000):
        try:
            simulation.run([seed])
        except Violation as violation:
            if re.search(symptom, str(violation)):
                assert violation.__notes__ == [f"To replay it: python -m tests.support.simulation.protocol {seed}"]
                return
    pytest.fail("no schedule showed the bug")


@pytest.mark.parametrize("seed", [0, 1, 2, 35, 45])
def test_a_seed_replays_its_schedule(seed):
    def events():
        lines = []
        simulation.run([seed], lines.append)
        return [line.split("(")[:2] for line in lines]  # Offers and claims have random names.

    assert events() == events() != []
