"""The gauges that the API server keeps, with a clock that the test moves."""

from types import SimpleNamespace

import pytest

from vllm_ascend_kv.store import health


@pytest.fixture
def world(monkeypatch):
    world = SimpleNamespace(now=0.0, answers=True, gauges={})
    monkeypatch.setattr(health, "master_answers", lambda address: world.answers)
    return world


def watch(world, master="pool:1"):
    def gauge(*series):
        return SimpleNamespace(set=lambda value: world.gauges.update({series: value}))

    return health.StoreHealth(master, [0, 1], gauge, lambda: world.now)


def refreshed(world, store, name, label="", after=0):
    world.now += after
    store.refresh()
    return [world.gauges.get((name, label, engine)) for engine in (0, 1)]


def test_the_pool_goes_down_and_up_without_any_step(world):
    store = watch(world)
    for world.answers in (True, False, True):
        assert refreshed(world, store, "pool_up") == [int(world.answers)] * 2


def test_a_worker_without_the_pool_outranks_a_master_that_answers_until_it_stops_saying_so(world):
    store = watch(world)
    store.observe({"pool_unavailable_steps_total": 3}, 1)
    assert refreshed(world, store, "pool_up", after=9) == [1, 0]
    assert refreshed(world, store, "pool_up", after=2) == [1, 1]


def test_drops_count_for_a_minute_and_only_an_engine_with_a_pool_says_if_it_is_up(world):
    store = watch(world, master=None)
    store.observe({"dropped_tokens_total:host": 16, "dropped_tokens_total:pool": 128}, 0)
    world.now += 40
    store.observe({"dropped_tokens_total:host": 32}, 0)
    for after, tokens in ((0, 48), (30, 32), (31, 0)):
        assert refreshed(world, store, "recently_dropped_tokens", "host", after) == [tokens, 0]
    assert refreshed(world, store, "pool_up") == [None, None]
