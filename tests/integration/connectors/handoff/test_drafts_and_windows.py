"""Drafts that P lacks, DFlash's windows, and windows that vLLM replays in place of caching them."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from harness.rig.engine import IS_OLD_VLLM, RequestStatus, drafting, expected_output, managers, run
from harness.rig.fake_model import FakeLayer, layers_of
from harness.rig.handoffs import assert_hands_off, both_at_once, fresh, pair, prefill_first, warm

pytestmark = pytest.mark.both_vllms
only_on_035 = pytest.mark.skipif(IS_OLD_VLLM, reason="vLLM 0.23 has no such window")
B = 16
TARGET = layers_of(*["full"] * 4)
DRAFT = FakeLayer("model.layers.4.self_attn.attn", head_size=64)


def with_draft(vllm_config):
    drafting(vllm_config)
    if not IS_OLD_VLLM:
        vllm_config.compilation_config.static_forward_context = {DRAFT.name: SimpleNamespace(is_draft_layer=True)}


def fail_in_mid_transfer(p, d):
    on_p, on_d = both_at_once(p, d, fresh(220))
    for _ in range(3):
        p.step()
    run(d, until=lambda: on_d.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    p.abort(on_p)
    run(p, d)
    assert (on_d.status, p.used_blocks, d.used_blocks) == (RequestStatus.FINISHED_ERROR, 0, 0)


def test_a_draft_that_only_d_has_is_zeroed_where_the_prompt_is_loaded():
    on_d = {"layers": (*TARGET, replace(DRAFT, is_checked=False)), "configure": with_draft, "tp": 2}
    with pair(TARGET, {}, on_d) as (p, d):
        fail_in_mid_transfer(p, d)
        hit = warm(d, (prompt := fresh(90))[:50])
        views = [view for rank in d.ranks for view in rank.caches[DRAFT.name][1]]
        for view in views:
            view.fill_(torch.nan)
        request = d.submit(prompt, prefill_first(p, prompt))
        run(d, until=lambda: request.num_output_tokens)
        loaded = d.block_tables(request)[DRAFT.name][0][hit // B : -(-89 // B)]
        run(p, d)
        assert hit and list(request.output_token_ids) == expected_output(prompt)
        for view in views:
            assert (view == 0).flatten(1).all(1).nonzero().flatten().tolist() == sorted(loaded)


def test_a_layer_of_the_target_that_p_lacks_is_still_refused(log):
    with pair(TARGET[:3], {}, {"layers": (*TARGET, DRAFT), "configure": with_draft}) as (p, d):
        request = d.submit(prompt := fresh(40), prefill_first(p, prompt))
        run(p, d)
        assert request.status == RequestStatus.FINISHED_ERROR and f"{TARGET[3].name} is missing" in log.text


@only_on_035
def test_dflash_moves_the_window_that_its_draft_reads():
    manager = managers.DFlashSlidingWindowManager.config(sliding_window=32, num_speculative_tokens=2)
    layers = (*TARGET, replace(DRAFT, kind="tail", manager=manager))
    with pair(layers, configure=with_draft) as (p, d):
        fail_in_mid_transfer(p, d)
        for length, on_p, on_d in itertools.product((20, 63, 64, 65, 143, 200), (0, 128), (0, 50)):
            prompt = fresh(length)
            warm(p, prompt[: min(on_p, length - 1)])
            assert_hands_off(p, d, prompt, warm(d, prompt[: min(on_d, length - 1)]))


@only_on_035
def test_a_window_under_bounded_replay_moves_whole_and_is_not_replayed():
    manager = managers.SlidingWindowManager.config(sliding_window=32, bounded_replay=True)
    layers = (*TARGET, FakeLayer("model.layers.4.swa", "tail", manager=manager))
    with pair(layers) as (p, d):
        fail_in_mid_transfer(p, d)
        for length, on_p, on_d in itertools.product((20, 64, 65, 135, 200), (0, 128), (0, 50, 128)):
            prompt = fresh(length)
            warm(p, prompt[: min(on_p, length - 2)])
            assert_hands_off(p, d, prompt, warm(d, prompt[: min(on_d, length - 2)]))
