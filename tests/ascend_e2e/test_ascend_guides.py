"""The deployment that most of vllm-ascend's guides describe, behind each kind of router, and its negative controls.

The model is a MoE. P is eager. D has DP, expert parallelism, the recompute scheduler and full decode graphs.
`tests/support/ascend/engines.py` says how to run and write these tests.
"""

import json
import urllib.request

import pytest

from harness.serving.engines import assert_same_answer, free_port
from harness.serving.evidence import assert_drained, handoff_config, loaded_tokens
from tests.support.ascend import device_faults
from tests.support.ascend.device_faults import faults
from tests.support.ascend.engines import (
    MOE_DP,
    RECOMPUTE_SCHEDULER,
    assert_grows,
    assert_hands_off,
    assert_loaded_and_right,
    deployment,
    engine,
    fresh,
    lone,
)
from tests.support.routers.metaserver import Metaserver
from tests.support.routers.vllm_router import vllm_router

pytestmark = pytest.mark.both_vllms


def as_in_the_guides(role):
    sizes = {"prefill": {"dp_size": 1, "tp_size": 1}, "decode": {"dp_size": 2, "tp_size": 1}}
    return {**handoff_config(role, **sizes), "kv_port": str(free_port())}


@pytest.fixture(scope="module")
def deployed():
    p = engine("moe", as_in_the_guides("producer"), *device_faults.FLAGS, env=device_faults.ENV)
    d = engine("moe", as_in_the_guides("consumer"), *MOE_DP, graphs="FULL_DECODE_ONLY", additional=RECOMPUTE_SCHEDULER)
    with deployment(p, d) as deployed:
        yield deployed


def test_our_proxy(deployed):
    assert_hands_off(*deployed)


@pytest.mark.parametrize("rank", [0, 1])
def test_each_dp_rank_loads(deployed, rank):
    url, _, d = deployed

    def loaded():
        return d.metric("ascend_kv_tokens_total", path="handoff", engine=rank)

    before = loaded()
    assert_loaded_and_right(url, d, fresh(200), headers={"X-data-parallel-rank": str(rank)})
    assert_grows(loaded, before, 199)


@pytest.mark.parametrize("start_router", [vllm_router, Metaserver])
def test_other_routers(deployed, start_router):
    _, p, d = deployed
    with start_router(p.url, d.url) as router:
        for length in (129, 300):
            assert_loaded_and_right(router.url, d, fresh(length))
        assert_drained(p, d)


def stream_chat(url, tokens):
    """The chunks of a streamed chat, joined into the form that `complete` returns."""
    body = {"messages": [{"role": "user", "content": " ".join(f"t{token}" for token in tokens)}], "stream": True}
    body |= {"max_tokens": 8, "temperature": 0, "logprobs": True, "ignore_eos": True}
    body["stream_options"] = {"include_usage": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=300) as response:
        *events, last, end = [line.removeprefix(b"data: ").strip() for line in response if line.strip()]
    assert end == b"[DONE]"
    choices = [json.loads(event)["choices"][0] for event in events]
    steps = [step for choice in choices if choice.get("logprobs") for step in choice["logprobs"]["content"]]
    logprobs = {"tokens": [step["token"] for step in steps], "token_logprobs": [step["logprob"] for step in steps]}
    return {"choices": [{**choices[-1], "logprobs": logprobs}], "usage": json.loads(last)["usage"]}


def test_streaming_chat(deployed):
    url, _, d = deployed
    prompt, before = fresh(300), loaded_tokens(d)
    answer = stream_chat(url, prompt)
    assert_same_answer(answer, stream_chat(lone("moe").url, prompt))
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (8, "length")
    assert_grows(lambda: loaded_tokens(d), before, answer["usage"]["prompt_tokens"] - 1)


def test_a_slow_device_is_waited_for(deployed):
    url, p, d = deployed
    with faults(p, "slow device"):
        assert_loaded_and_right(url, d, fresh(200))


@pytest.mark.parametrize("names", [("slow device", "no events"), ("one wrong block",)], ids=" and ".join)
def test_wrong_kv_fails_the_comparison(deployed, names):
    url, p, d = deployed
    with faults(p, *names), pytest.raises(AssertionError, match=r"(tokens|log-probabilities) differ"):
        assert_loaded_and_right(url, d, fresh(200))


def test_an_answer_that_was_computed_and_not_loaded_fails_the_comparison(deployed):
    _, p, d = deployed
    with pytest.raises(AssertionError, match="grew by 0"):
        assert_loaded_and_right(p.url, d, fresh(200), patience=1)
