"""The pool's gauges on the /metrics of a real engine that only saves."""

import pytest

from harness.serving.engines import Engine, complete, start_all
from harness.serving.evidence import eventually, fresh_prompt
from harness.serving.pool import PoolServers, kill

pytestmark = [pytest.mark.full, pytest.mark.both_vllms]
B = 16


def test_they_follow_the_pool_while_the_engine_is_idle():
    with PoolServers("16MB") as pool, start_all(Engine("gqa", pool.config("producer")))[0] as engine:

        def becomes(name, value, **labels):
            eventually(lambda: engine.metric(f"ascend_kv_{name}", **labels) == value, 120)

        becomes("pool_up", 1)
        kill(pool.master)
        becomes("pool_up", 0)
        complete(engine.url, fresh_prompt(3 * B + 1))
        becomes("recently_dropped_tokens", 3 * B, path="pool")
        pool.start_master()
        becomes("pool_up", 1)
