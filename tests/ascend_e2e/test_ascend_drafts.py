"""Draft layers inside vllm-ascend: on D alone, and DFlash's, of which one has a window."""

from functools import partial

import pytest
import torch

from harness.serving.engines import complete
from harness.serving.evidence import assert_drained, loaded_tokens
from tests.support.ascend import step_probe
from tests.support.ascend.engines import (
    BLOCK,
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
from tests.support.models.drafts import DFLASH_WINDOW, dflash_flags, eagle3_flags

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]

DRAFT_LAYERS = ("model.layers.4.", "model.layers.5.")
NO_WINDOWS = not_on_old("its DFlash has no windows")


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        pytest.param("gqa", eagle3_flags, id="eagle3"),
        pytest.param("mla-mtp", lambda: MTP, id="mtp"),
        pytest.param("gqa", dflash_flags, id="dflash", marks=NO_WINDOWS),
    ],
)
def test_a_draft_on_d_alone_changes_no_answer(model, flags):
    with deployment(prefiller(model), decoder(model, *flags())) as (url, p, d):
        assert_hands_off(url, p, d)
        assert d.metric("vllm:spec_decode_num_draft_tokens_total") > 0


@NO_WINDOWS
@pytest.mark.parametrize("on_p", [{}, {"prefill_context_kv_only": True}], ids=["drafting", "context-only"])
def test_dflash_drafts_as_in_a_lone_engine(on_p):
    """No answer depends on a draft's cache, so only its own outputs show that the cache has arrived."""
    probed = (*dflash_flags(), *step_probe.FLAGS)
    reference = engine("gqa", None, *probed, env=step_probe.ENV)
    engines = prefiller("gqa", *dflash_flags(**on_p)), decoder("gqa", *probed, env=step_probe.ENV)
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
            expected = drafts_of(reference, reference.url, prompt)
            assert len(expected) and (drafts_of(d, url, prompt) - expected).abs().max() < 1e-3, length
            assert_grows(partial(loaded_tokens, d), before, length - 1 - (length == edge))

        tensors = step_probe.ask(d, "cache_tensors")
        for layer in DRAFT_LAYERS:
            step_probe.ask(d, "erase_for_next_request", *next(each for each in tensors if each[1].startswith(layer)))
            assert (drafts_of(d, url, prompt, cache_salt=layer) - expected).abs().max() > 1e-2, layer
        assert_drained(p, d)
