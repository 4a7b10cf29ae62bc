"""The two-sided transport between real engines. On a CPU its groups are Gloo's."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness.serving.engines import Engine, assert_same_answer, complete, start_all
from harness.serving.evidence import assert_drained, assert_handed_off, eventually, fresh_prompt, handoff_config
from harness.serving.proxy import Proxy

pytestmark = pytest.mark.full


def test_hand_offs_go_on_after_either_side_is_killed_mid_transfer(tmp_path):
    trace, switch = tmp_path / "trace", tmp_path / "switch"

    def engine(role, *flags):
        config = handoff_config(role, "Tampered", "recompute", transport="hccl", trace_file=str(trace))
        config["kv_connector_module_path"] = "tests.support.connectors.tampered"
        return Engine("gqa", config, *flags, env={"TAMPER_SWITCH": switch})

    with ExitStack() as stack:
        producer = engine("producer", "--long-prefill-token-threshold", 16)
        reference, p, d = map(stack.enter_context, start_all(Engine("gqa"), producer, engine("consumer")))
        proxy, threads = stack.enter_context(Proxy([p.url], [d.url])), stack.enter_context(ThreadPoolExecutor(1))
        assert_handed_off(proxy.url, d, reference, fresh_prompt(100))

        for victim, survivor in ((p, d), (d, p)):
            trace.write_text("")
            switch.write_text("crawl")
            interrupted = threads.submit(complete, proxy.url, prompt := fresh_prompt(600))
            eventually(lambda: "received" in trace.read_text())
            victim.signal(signal.SIGKILL)
            switch.write_text("")
            if victim is p:
                assert_same_answer(interrupted.result(), complete(reference.url, prompt))
            else:
                assert interrupted.exception() is not None
            assert_drained(survivor)

            victim.restart()
            eventually(lambda: proxy.metric("ascend_kv_proxy_engine_up") == 2)
            assert_handed_off(proxy.url, d, reference, fresh_prompt(100))
            assert_drained(p, d)
