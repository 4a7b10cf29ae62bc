"""Lookups against a master and a clock that the test controls."""

import threading
from types import SimpleNamespace

import pytest

from vllm_ascend_kv.store.keys import BlockKey
from vllm_ascend_kv.store.pool import lookup as lookups
from vllm_ascend_kv.store.pool.lookup import MAX_CALL_NAMES, PoolFinder

SECONDS, PATIENCE, CUTS = 0.5, 60, ((0, 1),)


class Master:
    """Has every object. Each call waits for the test to `allow` it."""

    def __init__(self):
        self.calls, self.suspensions, self.now = [], [], 0.0
        self.called, self._allowed = threading.Semaphore(0), threading.Semaphore(0)

    def exist(self, names):
        self.calls.append(len(names))
        self.called.release()
        assert self._allowed.acquire(timeout=PATIENCE)
        if "broken" in names:
            raise RuntimeError("broken")
        return [True] * len(names)

    def allow(self, calls):
        self._allowed.release(calls)

    def await_call(self):
        assert self.called.acquire(timeout=PATIENCE)

    def suspend(self, reason):
        self.suspensions.append(reason)

    def close(self):
        self.allow(1000)


@pytest.fixture
def master(monkeypatch):
    master = Master()
    monkeypatch.setattr(lookups, "time", SimpleNamespace(monotonic=lambda: master.now))
    return master


@pytest.fixture
def finder(master):
    catalog = SimpleNamespace(own_cuts=lambda group: CUTS, names=lambda key, cuts: [key.digests.decode()])
    yield (finder := PoolFinder(master, catalog, SECONDS))
    finder.close()


def start(finder, name, blocks=1):
    return finder.start([[BlockKey(0, f"{name}{block or ''}".encode()) for block in range(blocks)]])


def test_a_burst_shares_its_calls(master, finder):
    start(finder, "first")
    master.await_call()
    burst = [start(finder, f"{index}-", 4) for index in range(1000)]
    master.allow(2)
    assert [len(lookup.answer.result(PATIENCE)) for lookup in burst] == [4] * 1000
    assert master.calls == [1, 4000]


def test_a_long_prompt_does_not_hold_up_a_short_one(master, finder):
    long = start(finder, "long", 10 * MAX_CALL_NAMES)
    master.await_call()
    short = start(finder, "short")
    master.allow(2)
    assert short.answer.result(PATIENCE) and not long.answer.done()
    master.allow(100)
    assert len(long.answer.result(PATIENCE)) == 10 * MAX_CALL_NAMES and max(master.calls) <= MAX_CALL_NAMES


def test_our_own_queue_ends_a_wait_but_does_not_suspend_the_pool(master, finder):
    *_, last = [start(finder, f"{index}-", MAX_CALL_NAMES) for index in range(10)]
    master.await_call()
    for _ in range(2):
        assert not finder.gives_up(last)
        master.now += 0.6 * SECONDS
        master.allow(1)
        master.await_call()
    assert finder.gives_up(last) and not master.suspensions


def test_a_frozen_master_is_suspended_when_its_call_is_late(master, finder):
    lookup = start(finder, "first")
    master.await_call()
    master.now = 0.9 * SECONDS
    later = start(finder, "later")
    assert not finder.gives_up(lookup) and not master.suspensions
    master.now = SECONDS
    assert finder.gives_up(lookup) and finder.gives_up(later) and master.suspensions


def test_an_error_or_a_cancellation_does_not_touch_later_lookups(master, finder):
    broken = start(finder, "broken")
    master.await_call()
    start(finder, "cancelled").answer.cancel()
    later = start(finder, "later")
    master.allow(2)
    assert isinstance(broken.answer.exception(PATIENCE), RuntimeError)
    assert later.answer.result(PATIENCE) and master.calls == [1, 1]
