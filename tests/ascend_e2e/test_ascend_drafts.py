"""Draft layers inside vllm-ascend: on D alone, and those of DFlash and DSpark, with and without a window."""

from functools import partial

import pytest
import torch

from harness.serving.engines import complete
from harness.serving.evidence import assert_drained, loaded_tokens
from tests.support.ascend import step_probe
from tests.support.ascend.engines import (
    BLOCK,
    IS_OLD,
    MTP,
    assert_grows,
    assert_hands_off,
    assert_right,
    decoder,
    deployment,
    engine,
    fresh,
    not_on_old,
    prefiller,
)
from tests.support.models.drafts import DFLASH_WINDOW, dflash_flags, dspark_flags, eagle3_flags

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]

DRAFT_LAYERS = ("model.layers.4.", "model.layers.5.")
CONTEXT_ONLY = {"prefill_context_kv_only": True}
TP2, PP2 = ("--tensor-parallel-size", 2), ("--pipeline-parallel-size", 2)
NO_WINDOWS = not_on_old("its DFlash has no windows")
NO_DSPARK = not_on_old("it has no DSpark")


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        pytest.param("gqa", eagle3_flags, id="eagle3"),
        pytest.param("mla-mtp", lambda: MTP, id="mtp"),
        pytest.param("gqa", partial(dflash_flags, window=not IS_OLD), id="dflash"),
        pytest.param("gqa", dspark_flags, id="dspark", marks=NO_DSPARK),
    ],
)
def test_a_draft_on_d_alone_changes_no_answer(model, flags):
    with deployment(prefiller(model), decoder(model, *flags())) as (url, p, d):
        assert_hands_off(url, p, d)
        assert d.metric("vllm:spec_decode_num_draft_tokens_total") > 0


@pytest.mark.parametrize(
    ("flags", "window", "on_p", "p_ranks"),
    [
        pytest.param(dflash_flags, True, {}, (), id="dflash", marks=NO_WINDOWS),
        pytest.param(dflash_flags, True, CONTEXT_ONLY, (), id="dflash-context-only", marks=NO_WINDOWS),
        pytest.param(dflash_flags, False, {}, (), id="dflash-no-window"),
        pytest.param(dspark_flags, True, {}, (), id="dspark", marks=NO_DSPARK),
        pytest.param(dspark_flags, False, CONTEXT_ONLY, (), id="dspark-no-window-context-only", marks=NO_DSPARK),
        pytest.param(dflash_flags, not IS_OLD, {"num_speculative_tokens": 1}, TP2, id="dflash-tp-2-and-one-token-on-p"),
        pytest.param(dspark_flags, True, {}, PP2, id="dspark-pp-2-on-p", marks=NO_DSPARK),
    ],
)
def test_d_drafts_as_a_lone_engine_does(flags, window, on_p, p_ranks):
    """No answer depends on a draft's cache, so only its own outputs show that the cache has arrived."""
    probed = (*flags(window), *step_probe.FLAGS)
    reference = engine("gqa", None, *probed, env=step_probe.ENV)
    engines = prefiller("gqa", *flags(window, **on_p), *p_ranks), decoder("gqa", *probed, env=step_probe.ENV)
    with reference, deployment(*engines) as (url, p, d):
        for server in (reference, d):
            step_probe.ask(server, "note_draft_outputs")

        def drafts_of(server, address, prompt, **fields):
            answer = complete(address, prompt, max_tokens=4, **fields)
            assert_right(d, [answer], [prompt], max_tokens=4)
            return torch.tensor(step_probe.ask(server, "take_draft_outputs"))

        edge = BLOCK + DFLASH_WINDOW  # D loads one token less there; see test_ascend_windows.py.
        for length in (5, BLOCK + 1, edge - 1, edge, edge + 1, 600):
            before, prompt = loaded_tokens(d), fresh(length)
            expected, drafts = drafts_of(reference, reference.url, prompt), drafts_of(d, url, prompt)
            if IS_OLD:  # A lone engine drafts after each chunk of its prefill too.
                expected = expected[-len(drafts) :]
            assert len(drafts) and (drafts - expected).abs().max() < 1e-3, length
            assert_grows(partial(loaded_tokens, d), before, length - 1 - (window and length == edge))

        tensors = step_probe.ask(d, "cache_tensors")
        for layer in DRAFT_LAYERS:
            step_probe.ask(d, "erase_for_next_request", *next(each for each in tensors if each[1].startswith(layer)))
            assert (drafts_of(d, url, prompt, cache_salt=layer) - expected).abs().max() > 1e-2, layer
        assert_drained(p, d)


def test_an_mla_model_with_a_gqa_draft_across_unequal_tp():
    """Every rank has the model's one latent head, and its own share of the draft's heads."""
    flags = dflash_flags(window=False)
    with deployment(prefiller("mla", *flags, *TP2), decoder("mla", *flags)) as (url, p, d):
        assert_hands_off(url, p, d, max_tokens=4, allowed_token_ids=[100])
        assert d.metric("vllm:spec_decode_num_draft_tokens_total") > 0
