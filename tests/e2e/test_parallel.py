"""Real engines that are sharded differently, and real models with other kinds of cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.serving.engines import Engine, assert_same_answer, complete, start_all
from harness.serving.evidence import assert_drained, assert_handed_off, fresh_prompt, handoff_config
from harness.serving.proxy import Proxy
from vllm_ascend_kv.connectors.compat import CAN_FAIL_REQUESTS

pytestmark = pytest.mark.full
B = 16
CHUNKED = ("--max-num-batched-tokens", 64)
EITHER_LEG = handoff_config("both")


@pytest.fixture(scope="module")
def gqa():
    """A reference, an engine of one rank and an engine of two."""
    reference, single, tp2 = start_all(
        Engine("gqa"),
        Engine("gqa", EITHER_LEG, *CHUNKED, "--block-size", 32, layout="split"),
        Engine("gqa", EITHER_LEG, *CHUNKED, "--tensor-parallel-size", 2),
    )
    with reference, single, tp2:
        yield reference, single, tp2


def assert_hands_off(p, d, reference, lengths=(2, B + 1, 2 * B, 200)):
    with Proxy([p.url], [d.url]) as proxy:
        for length in lengths:
            assert_handed_off(proxy.url, d, reference, fresh_prompt(length), max_tokens=4)
        prompt = fresh_prompt(150)
        complete(p.url, prompt[:100], max_tokens=1)
        complete(d.url, prompt[: 4 * B + 1], max_tokens=1)
        assert_handed_off(proxy.url, d, reference, prompt, 149 - 4 * B, max_tokens=4)
    assert_drained(p, d)
    assert p.metric("ascend_kv_expired_leases_total") == 0


def test_tp_2_to_1(gqa):
    reference, single, tp2 = gqa
    assert_hands_off(tp2, single, reference)


def test_tp_1_to_2(gqa):
    reference, single, tp2 = gqa
    assert_hands_off(single, tp2, reference)


@pytest.mark.both_vllms
def test_pp_2_to_tp_2_and_back(gqa):
    """A pipeline skips idle steps, yet a waiting request, a finished load and a release each need one."""
    reference, _, tp2 = gqa
    flags, partition = (*CHUNKED, "--pipeline-parallel-size", 2), {"VLLM_PP_LAYER_PARTITION": "1,3"}
    with Engine("gqa", EITHER_LEG, *flags, env=partition) as pp2:
        assert_hands_off(pp2, tp2, reference)
        assert_hands_off(tp2, pp2, reference)


@pytest.mark.both_vllms
def test_dp_2_on_either_side(gqa):
    reference, single, _ = gqa
    with Engine("gqa", EITHER_LEG, *CHUNKED, "--data-parallel-size", 2) as dp2:
        for p, d, counter in ((dp2, single, "vllm:prompt_tokens_total"), (single, dp2, "ascend_kv_tokens_total")):
            prompts = [fresh_prompt(40 + 15 * index) for index in range(12)]
            before = d.metric("ascend_kv_tokens_total", path="handoff")
            with Proxy([p.url], [d.url]) as proxy, ThreadPoolExecutor(len(prompts)) as threads:
                answers = list(threads.map(lambda prompt, url=proxy.url: complete(url, prompt), prompts))
            for prompt, answer in zip(prompts, answers, strict=True):
                assert_same_answer(answer, complete(reference.url, prompt))
            assert_drained(p, d)
            assert d.metric("ascend_kv_tokens_total", path="handoff") - before == sum(map(len, prompts)) - len(prompts)
            assert all(dp2.metric(counter, engine=rank) > 0 for rank in range(2))


@pytest.mark.both_vllms
def test_a_sliding_window_hybrid():
    flags = CHUNKED if CAN_FAIL_REQUESTS else (*CHUNKED, "--disable-hybrid-kv-cache-manager")
    engines = (Engine("sliding", handoff_config(role), *flags) for role in ("producer", "consumer"))
    reference, p, d = start_all(Engine("sliding"), *engines)
    with reference, p, d:
        with Proxy([p.url], [d.url]) as proxy:
            assert_handed_off(proxy.url, d, reference, fresh_prompt(200))
        window_blocks, layer_block_bytes = 3 if CAN_FAIL_REQUESTS else 13, B * 1024
        assert d.metric("ascend_kv_bytes_total", path="handoff") == 2 * (13 + window_blocks) * layer_block_bytes
        assert_hands_off(p, d, reference, lengths=(31, 32, 33, 47, 48, 62, 63, 64, 65))


@pytest.mark.both_vllms
def test_mla_from_tp_2():
    reference, p, d = start_all(
        Engine("mla"),
        Engine("mla", handoff_config("producer"), *CHUNKED, "--tensor-parallel-size", 2, layout="split"),
        Engine("mla", handoff_config("consumer"), *CHUNKED, "--block-size", 32, layout="split"),
    )
    with reference, p, d:
        assert_hands_off(p, d, reference)
