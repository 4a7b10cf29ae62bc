"""Chunked local attention on real engines. vllm-ascend cannot run it, so they are those of the CPU platform."""

import pytest

from harness.serving.engines import Engine, start_all
from harness.serving.evidence import assert_drained, assert_handed_off, fresh_prompt, handoff_config
from harness.serving.models import SMALL_VOCAB_SIZE
from harness.serving.proxy import Proxy
from tests.support.models.chunked import CHUNK, chunked_model

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]


@pytest.mark.parametrize("manager", ["--disable-hybrid-kv-cache-manager", "--no-disable-hybrid-kv-cache-manager"])
def test_a_handoff_around_the_end_of_a_chunk(manager):
    model, env = chunked_model(), {"VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE": 1}
    sides = (handoff_config("producer"), handoff_config("consumer"))
    engines = (Engine(model, config, manager, "--max-num-batched-tokens", 96, env=env) for config in sides)
    reference, p, d = start_all(Engine(model), *engines)
    with reference, p, d, Proxy([p.url], [d.url]) as proxy:
        for length in (5, CHUNK - 1, CHUNK, CHUNK + 1, CHUNK + 2, 2 * CHUNK + 17, 2 * CHUNK + 40):
            assert_handed_off(proxy.url, d, reference, fresh_prompt(length, SMALL_VOCAB_SIZE), max_tokens=4)
        assert_drained(p, d)
