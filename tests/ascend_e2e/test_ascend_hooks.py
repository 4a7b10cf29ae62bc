"""vLLM 0.35's scheduler hooks inside vllm-ascend: early loads, divergent hits, and blocks about to be freed."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from harness.serving.engines import complete, post
from harness.serving.evidence import assert_drained, eventually, loaded_tokens
from tests.support.ascend.engines import (
    BLOCK,
    CACHED_STATES,
    RECOMPUTE_SCHEDULER,
    assert_grows,
    assert_loaded_and_right,
    assert_right,
    decoder,
    deployment,
    fresh,
    not_on_old,
    prefiller,
    ticket_for,
)

pytestmark = [pytest.mark.full, not_on_old("it has none of these hooks")]

EARLY_LOADS = ("--max-num-inflight-kv-loads", 4)
HYBRID_BLOCK = 384  # What vllm-ascend chooses for "gdn-wide", so that a block holds a state.
HEARTBEAT_SECONDS = 1


def test_a_hand_off_loads_while_the_batch_is_full():
    d = decoder("gqa", "--max-num-seqs", 1, *EARLY_LOADS)
    with ThreadPoolExecutor() as threads, deployment(prefiller("gqa"), d) as (url, p, d):
        running = threads.submit(complete, url, fresh(5), max_tokens=400)
        eventually(lambda: d.metric("vllm:num_requests_running"))
        before = loaded_tokens(d)
        answer = threads.submit(complete, url, prompt := fresh(300))
        assert_grows(partial(loaded_tokens, d), before, len(prompt) - 1, patience=60)
        assert not running.done()
        assert_right(d, [answer.result()], [prompt])
        assert_drained(p, d)


def test_early_loads_strand_no_request_under_the_recompute_scheduler():
    with deployment(prefiller("gqa"), decoder("gqa", *EARLY_LOADS, additional=RECOMPUTE_SCHEDULER)) as (url, p, d):
        assert_loaded_and_right(url, d, fresh(300))
        assert_drained(p, d)


@pytest.mark.parametrize("additional", [None, RECOMPUTE_SCHEDULER], ids=["default", "recompute"])
def test_attention_blocks_beyond_ds_own_state_are_not_loaded_again(additional):
    d = decoder("gdn-wide", *CACHED_STATES, additional=additional)
    with deployment(prefiller("gdn-wide", *CACHED_STATES), d) as (url, p, d):
        assert d.metric("vllm:cache_config_info", block_size=HYBRID_BLOCK)
        assert_loaded_and_right(url, d, first := fresh(2 * HYBRID_BLOCK + 5))  # D gets no state after the first block.
        before = loaded_tokens(d)
        answer = complete(url, prompt := first[:HYBRID_BLOCK] + fresh(40))
        assert_right(d, [answer], [prompt])
        assert_grows(partial(loaded_tokens, d), before, 39)
        assert_drained(p, d)


def test_p_waits_a_heartbeat_for_held_blocks_before_it_preempts():
    """P has two blocks. One is held for D, and a request that P decodes needs it after two tokens."""
    small = ("--num-gpu-blocks-override", 3, "--max-model-len", 2 * BLOCK, "--no-enable-prefix-caching")
    p = prefiller("gqa", *small, env={"VLLM_SERVER_DEV_MODE": 1})
    with ThreadPoolExecutor() as threads, deployment(p, decoder("gqa")) as (url, p, d):
        assert_loaded_and_right(url, d, fresh(BLOCK))
        assert_drained(p)
        post(f"{p.url}/pause?mode=keep", {})  # So that both begin in one step.
        decoded = threads.submit(complete, p.url, own := fresh(BLOCK - 2))
        time.sleep(1)
        ticket = threads.submit(ticket_for, p, prompt := fresh(100))
        time.sleep(1)
        resumed = time.monotonic()
        post(f"{p.url}/resume", {})
        eventually(lambda: p.metric("vllm:num_preemptions_total"))
        assert time.monotonic() - resumed >= HEARTBEAT_SECONDS
        answer = complete(d.url, prompt, kv_transfer_params=ticket.result())
        assert_right(d, [answer, decoded.result()], [prompt, own])
        assert_grows(partial(loaded_tokens, d), BLOCK - 1, len(prompt) - 1)
        assert_drained(p, d)
