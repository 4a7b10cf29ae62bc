"""The rule of evidence for real engines: the answer equals a lone engine's, and D's counters show loaded KV."""

import itertools
import time

from harness.serving.engines import assert_same_answer, complete, random_prompt
from harness.serving.models import VOCAB_SIZE

_seeds = itertools.count(10_000)


def fresh_prompt(length, vocab_size=VOCAB_SIZE):
    return random_prompt(length, next(_seeds), vocab_size)


def handoff_config(role, connector="AscendKVLayerwiseConnector", policy="fail", **options):
    return {
        "kv_connector": connector,
        "kv_role": f"kv_{role}",
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": options,
    }


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def loaded_tokens(d):
    return d.metric("ascend_kv_tokens_total", path="handoff")


def assert_drained(*engines, seconds=60):
    for engine in engines:
        eventually(lambda engine=engine: not engine.metric("vllm:kv_cache_usage_perc"), seconds)
        assert engine.metric("ascend_kv_held_blocks") == 0


def assert_handed_off(url, d, reference, prompt, loaded=None, **fields):
    """By default D must have loaded all of the prompt but its last token."""
    before = loaded_tokens(d)
    assert_same_answer(complete(url, prompt, **fields), complete(reference.url, prompt, **fields))
    expected = len(prompt) - 1 if loaded is None else loaded
    eventually(lambda: loaded_tokens(d) - before >= expected, 10)
    assert loaded_tokens(d) - before == expected
