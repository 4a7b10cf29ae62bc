"""A load fails on a D with several cache groups, where vLLM 0.23's scheduler would crash if it were told."""

import json
import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from harness.serving.engines import complete
from harness.serving.evidence import assert_drained, eventually, handoff_config
from harness.serving.proxy import metric_at
from tests.support.ascend.engines import (
    IS_OLD,
    RECOMPUTE_SCHEDULER,
    assert_grows,
    assert_loaded_and_right,
    assert_right,
    deployment,
    engine,
    fresh,
    ticket_for,
)

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]


def events_of_a_stream(url, prompt, **fields):
    body = {"prompt": prompt, "stream": True, "return_token_ids": True, **fields}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    with urllib.request.urlopen(request, timeout=120) as response:
        return [json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {")]


@pytest.mark.parametrize(
    ("model", "additional"),
    [("gdn", None), ("gdn", RECOMPUTE_SCHEDULER), ("sliding", None)],
    ids=["gdn", "gdn-recompute-scheduler", "sliding"],
)
def test_p_freezes_and_d_sends_no_token_and_serves_on(model, additional, tmp_path):
    trace, switch = tmp_path / "trace", tmp_path / "switch"
    tampered = handoff_config("producer", "Tampered") | {
        "kv_connector_module_path": "tests.support.connectors.tampered"
    }
    p = engine(model, tampered, env={"TAMPER_SWITCH": switch})
    d = engine(model, handoff_config("consumer", trace_file=str(trace)), additional=additional)
    with deployment(p, d) as (url, _, _), ThreadPoolExecutor() as threads:
        plain, streamed = fresh(300), fresh(129)
        tickets = [{"kv_transfer_params": ticket_for(p, prompt)} for prompt in (plain, streamed)]
        switch.write_text("crawl")
        half_loaded = threads.submit(complete, url, fresh(1000))
        eventually(lambda: trace.exists() and "received" in trace.read_text())
        p.signal(signal.SIGSTOP)
        reply = threads.submit(complete, d.url, plain, **tickets[0])
        events = threads.submit(events_of_a_stream, d.url, streamed, **tickets[1])
        assert_right(d, [complete(d.url, bystander := fresh(40))], [bystander])

        assert isinstance(reply.exception(), urllib.error.HTTPError) and reply.exception().code == 500
        assert isinstance(half_loaded.exception(), urllib.error.HTTPError) and half_loaded.exception().code >= 500
        # vLLM 0.23 takes an error before the first token for a chunk of a prefill, and leaves the stream empty.
        assert [list(event) for event in events.result()] == ([] if IS_OLD else [["error"]])
        assert_grows(partial(d.metric, "vllm:generation_tokens_total"), 0, 8)  # The bystander's.
        assert d.metric("ascend_kv_failures_total", cause="peer_silent") >= 2
        assert_drained(d)

        switch.write_text("")
        p.signal(signal.SIGCONT)
        assert_drained(p)
        eventually(lambda: metric_at(url, "ascend_kv_proxy_engine_up") == 2)
        assert_loaded_and_right(url, d, fresh(300))
