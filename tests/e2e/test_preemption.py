"""Real engines under tight caps and with tiny caches answer as an unconstrained one does."""

import pytest

from harness.serving.engines import Engine, assert_same_answer, complete, random_prompt, start_all
from harness.serving.evidence import assert_drained, eventually, handoff_config, loaded_tokens
from harness.serving.proxy import Proxy
from tests.support.marks import FULL_ON_OLD_VLLM

pytestmark = [pytest.mark.both_vllms, *FULL_ON_OLD_VLLM]
PAUSING = ("--scheduler-cls", "vllm_ascend_kv.PausingScheduler")
CAPS = {"ASCEND_KV_MAX_STEP_REQUESTS": 4, "ASCEND_KV_MAX_STEP_CONTEXT": 200, "ASCEND_KV_TURN_STEPS": 1}
TINY_CACHE = ("--num-gpu-blocks-override", 17, "--max-model-len", 256, "--no-enable-prefix-caching")
STORE = {
    "kv_connector": "AscendKVStoreConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"host_size": "16MiB"},
}
PROMPTS = [random_prompt(length, seed=length) for length in (33, 40, 47, 48, 64)]
SAMPLINGS = [{"max_tokens": 60}, {"max_tokens": 60, "temperature": 1, "seed": 3, "frequency_penalty": 0.5}]


@pytest.fixture(scope="module")
def expected():
    with Engine("gqa") as reference:
        return [complete(reference.url, PROMPTS, **sampling) for sampling in SAMPLINGS]


def assert_unchanged_by_pauses(url, engine, expected):
    for sampling, answer in zip(SAMPLINGS, expected, strict=True):
        assert_same_answer(complete(url, PROMPTS, **sampling), answer)
    assert engine.metric("ascend_kv_pauses_total", model_name=engine.model) > 10
    assert engine.metric("ascend_kv_paused_seconds_total") > 0
    assert_drained(engine)


@pytest.mark.full
@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--no-async-scheduling",),
        ("--pipeline-parallel-size", 2),
        ("--data-parallel-size", 2, "--api-server-count", 2),
    ],
    ids=str,
)
def test_pauses_recompute_nothing(expected, flags):
    with Engine("gqa", None, *PAUSING, *flags, env=CAPS) as engine:
        assert_unchanged_by_pauses(engine.url, engine, expected)
        assert engine.metric("vllm:num_preemptions_total") == 0
        assert "PausingScheduler is on" in engine.log()


@pytest.mark.full
def test_pauses_behind_a_hand_off(expected):
    p, d = start_all(
        Engine("gqa", handoff_config("producer")),
        Engine("gqa", handoff_config("consumer"), *PAUSING, "--no-enable-prefix-caching", env=CAPS),
    )
    with p, d, Proxy([p.url], [d.url]) as proxy:
        assert_unchanged_by_pauses(proxy.url, d, expected)
        eventually(lambda: loaded_tokens(d) == len(SAMPLINGS) * sum(len(prompt) - 1 for prompt in PROMPTS))


@pytest.mark.full
def test_pauses_with_preemptions_that_recompute(expected):
    with Engine("gqa", None, *PAUSING, *TINY_CACHE, env=CAPS) as engine:
        assert_unchanged_by_pauses(engine.url, engine, expected)
        assert engine.metric("vllm:num_preemptions_total") > 0


def assert_restored(engine):
    assert engine.metric("vllm:num_preemptions_total") > 0
    assert engine.metric("ascend_kv_restored_tokens_total") > engine.metric("ascend_kv_recomputed_tokens_total")


def test_pauses_with_preemptions_that_restore(expected):
    with Engine("gqa", STORE, *PAUSING, *TINY_CACHE, env=CAPS) as engine:
        assert_unchanged_by_pauses(engine.url, engine, expected)
        assert_restored(engine)


@pytest.mark.full
def test_pauses_and_restores_behind_a_hand_off(expected):
    children = [handoff_config("consumer"), STORE | {"kv_role": "kv_consumer"}]
    both = handoff_config("consumer", "MultiConnector", connectors=children)
    p, d = start_all(Engine("gqa", handoff_config("producer")), Engine("gqa", both, *PAUSING, *TINY_CACHE, env=CAPS))
    with p, d, Proxy([p.url], [d.url]) as proxy:
        assert_unchanged_by_pauses(proxy.url, d, expected)
        assert_restored(d)
        assert loaded_tokens(d) >= sum(len(prompt) - 1 for prompt in PROMPTS)


@pytest.mark.full
def test_a_missing_cap_stops_start_up():
    with pytest.raises(RuntimeError, match="PausingScheduler needs a cap"):
        Engine("gqa", None, *PAUSING).wait()
