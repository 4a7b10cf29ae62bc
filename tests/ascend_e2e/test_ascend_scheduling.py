"""Preemption and the pausing scheduler inside vllm-ascend."""

import pytest

from harness.serving.evidence import assert_drained, handoff_config, loaded_tokens
from tests.support.ascend.engines import assert_right, deployment, engine, fresh, host_store, prefiller, together
from tests.support.connectors.multi import multi_config

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]

LENGTH, ANSWER = 248, 40  # A request needs its third block after 8 tokens.


@pytest.mark.parametrize("with_store", [False, True], ids=["alone", "with the store"])
def test_a_preempted_request_ends_with_the_right_answer(with_store):
    """D has room for three prompts, but not for their answers."""
    config = handoff_config("consumer")
    small = ("--num-gpu-blocks-override", 8, "--max-model-len", 384, "--no-enable-prefix-caching")
    d = engine("gqa", multi_config(config, host_store("consumer")) if with_store else config, *small)
    with deployment(prefiller("gqa"), d) as (url, p, d):
        prompts = [fresh(LENGTH) for _ in range(3)]
        assert_right(d, together(url, prompts, max_tokens=ANSWER), prompts, max_tokens=ANSWER)
        assert loaded_tokens(d) == 3 * (LENGTH - 1)
        assert d.metric("vllm:num_preemptions_total") > 0
        assert_drained(p, d)


def test_paused_requests_end_with_the_right_answers():
    env = {"ASCEND_KV_MAX_STEP_CONTEXT": 760, "ASCEND_KV_TURN_STEPS": 2}
    with engine("gqa", None, "--scheduler-cls", "vllm_ascend_kv.PausingScheduler", env=env) as server:
        prompts = [fresh(LENGTH) for _ in range(3)]
        assert_right(server, together(server.url, prompts, max_tokens=ANSWER), prompts, max_tokens=ANSWER)
        assert server.metric("ascend_kv_pauses_total") > 0
