"""Engines that span two nodes (`--nnodes`). Each node has its own command and its own loopback address."""

from contextlib import contextmanager

import pytest

from harness.serving.engines import free_port
from harness.serving.evidence import handoff_config
from harness.serving.pool import PoolServers
from harness.serving.proxy import Proxy
from tests.ascend_e2e.test_ascend_handoff import PP2, TP2
from tests.support.ascend.engines import assert_hands_off, assert_reuses, engine

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]

ONE_NPU = {"ASCEND_RT_VISIBLE_DEVICES": "0"}  # vLLM tells a rank's node by the number of devices.


@contextmanager
def on_two_nodes(model, kv_config, *flags):
    """Yields the first node, which has the API server and the scheduler. It may not serve yet."""
    flags = *flags, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    first = engine(model, kv_config, *flags, "--node-rank", 0, env=ONE_NPU)
    headless = "--node-rank", 1, "--headless", "--api-server-count", 0
    second = engine(model, kv_config, *flags, *headless, env=ONE_NPU | {"VLLM_HOST_IP": "127.0.0.2"})
    try:
        yield first
    except Exception as error:
        error.add_note(f"--- log of the second node ---\n{second.log()[-8000:]}")
        raise
    finally:
        first.stop()
        second.stop()


def test_a_handoff_from_two_stages_to_two_tp_ranks():
    with (
        on_two_nodes("gqa", handoff_config("producer"), *PP2) as p,
        on_two_nodes("gqa", handoff_config("consumer"), *TP2) as d,
        p,
        d,
        Proxy([p.url], [d.url]) as proxy,
    ):
        assert_hands_off(proxy.url, p, d)


def test_mla_ranks_load_from_the_host_tier_and_from_the_pool():
    with (
        PoolServers() as pool,
        on_two_nodes("mla", pool.config(), *TP2, "--no-enable-prefix-caching") as spanning,
        engine("mla", pool.config()) as other,
        spanning,
    ):
        assert_reuses(spanning)
        assert_reuses(other, spanning, tier="pool")
        assert_reuses(spanning, other, tier="pool")
