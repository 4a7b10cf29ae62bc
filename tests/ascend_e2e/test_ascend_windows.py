"""vllm-ascend reads one token more than vLLM's sliding window, and that token can lie in a block of its own."""

from functools import partial

import pytest

from harness.serving.engines import assert_same_answer, complete
from harness.serving.evidence import loaded_tokens
from harness.serving.models import MODELS
from tests.support.ascend.engines import (
    BLOCK,
    assert_grows,
    assert_right,
    decoder,
    deployment,
    engine,
    fresh,
    host_store,
    prefiller,
)

pytestmark = [pytest.mark.full, pytest.mark.both_vllms]
WINDOW = MODELS["sliding"]["sliding_window"]


def test_a_handoff_moves_that_token():
    with deployment(prefiller("sliding"), decoder("sliding")) as (url, _, d):
        for length, loaded in ((BLOCK + WINDOW, -2), (3 * BLOCK + WINDOW, -2), (BLOCK + WINDOW + 1, -1)):
            before = loaded_tokens(d)
            assert_right(d, [complete(url, prompt := fresh(length))], [prompt])
            assert_grows(partial(loaded_tokens, d), before, length + loaded)


def test_a_store_hit_loads_that_token():
    """As in real models, the window is a multiple of the block size, so a prompt of whole blocks meets the edge."""
    window = ("--hf-overrides", f'{{"sliding_window": {BLOCK}}}', "--no-enable-prefix-caching")
    with engine("sliding", host_store(), *window) as server:
        computed = complete(server.url, prompt := fresh(3 * BLOCK))
        assert_grows(partial(server.metric, "ascend_kv_saved_tokens_total", path="host"), 0, 3 * BLOCK)
        assert_same_answer(complete(server.url, prompt), computed)
        assert_grows(partial(server.metric, "ascend_kv_tokens_total", path="host"), 0, 3 * BLOCK - 2)
