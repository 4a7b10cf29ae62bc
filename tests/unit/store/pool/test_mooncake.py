"""The Mooncake back end while it is being closed, and what it asks of each release."""

import threading
from types import SimpleNamespace

import mooncake
import pytest

from tests.support.store.old_mooncake import IS_OLD_MOONCAKE
from vllm_ascend_kv.options.mooncake_json import PoolSettings
from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.store.pool import mooncake as back_end
from vllm_ascend_kv.store.pool.backend import MISSING

SETTINGS = PoolSettings("127.0.0.1:1")


@pytest.fixture
def setup(monkeypatch):
    """Controls a library whose `setup` blocks until `may_end` is set, and whose master answers if `is_up`."""
    control = SimpleNamespace(began=threading.Event(), may_end=threading.Event(), is_up=True)

    class Client:
        def setup(self, *arguments):
            control.began.set()
            return 0 if control.may_end.wait(60) else -1

    library = SimpleNamespace(MooncakeDistributedStore=Client, ReplicateConfig=object)
    monkeypatch.setattr(mooncake, "store", library, raising=False)
    monkeypatch.setattr(back_end, "master_answers", lambda address: control.is_up)
    return control


def assert_every_call_misses(pool):
    assert pool.exist(["a"]) == [False]
    assert pool.get(["a"], [0], [1])[0] < 0
    assert pool.put(["a"], [0], [1])[0] < 0
    assert pool.size("a") == MISSING
    pool.remove("a")


def test_a_connection_that_ends_after_close_is_dropped(setup):
    setup.is_up, before = False, set(threading.enumerate())
    pool = back_end.MooncakePool(SETTINGS, "127.0.0.1")
    pool.open()
    (recovery,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "kv-pool")
    setup.is_up = True
    assert setup.began.wait(60)
    pool.close()
    setup.may_end.set()
    recovery.join(60)
    assert (pool.available, pool.client) == (False, None)


def test_calls_miss_while_the_client_starts(setup):
    pool = back_end.MooncakePool(SETTINGS, "127.0.0.1")
    opening = threading.Thread(target=pool.open)
    opening.start()
    assert setup.began.wait(60)
    try:
        assert_every_call_misses(pool)
    finally:
        setup.may_end.set()
        opening.join()
        pool.close()


def test_calls_miss_if_close_overtakes_them(setup):
    pool = back_end.MooncakePool(SETTINGS, "127.0.0.1")
    pool.available = True  # As a thread has read it just before `close` took the client.
    assert_every_call_misses(pool)


def test_a_tenant_is_refused_by_a_mooncake_without_tenants():
    settings = PoolSettings("127.0.0.1:1", tenant_id="one")
    if IS_OLD_MOONCAKE:
        with pytest.raises(OptionError, match=r"'tenant_id' needs Mooncake 0\.3\.12"):
            back_end.MooncakePool(settings, "127.0.0.1")
    else:
        back_end.MooncakePool(settings, "127.0.0.1").close()


def test_a_client_that_has_not_yet_found_the_new_leader_is_not_used(setup):
    pool, statuses = back_end.MooncakePool(SETTINGS, "127.0.0.1"), iter([-900, 0])
    pool.client = SimpleNamespace(batch_is_exist=lambda names: [next(statuses)])
    assert [pool.connect(), pool.connect()] == [False, True]
