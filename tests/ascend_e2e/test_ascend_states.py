"""Recurrent state between engines of unequal TP, and with unequal numbers of speculative tokens."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.serving.engines import LOGPROB_TOLERANCE, complete, token_ids
from tests.support.ascend.engines import (
    CACHED_STATES,
    assert_hands_off,
    decoder,
    deployment,
    fresh,
    lone,
    not_on_old,
    prefiller,
)

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]

TP2 = ("--tensor-parallel-size", 2)
MAMBA2 = not_on_old("its runner sets up no Mamba2 backend, so a lone engine dies in its first decode")


def drafts(count, **settings):
    return "--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": count, **settings})


@pytest.mark.parametrize(
    ("model", "on_p", "on_d"),
    [
        pytest.param("gdn", TP2, (), id="gdn-tp-2-to-1"),
        pytest.param("gdn", (), TP2, id="gdn-tp-1-to-2"),
        pytest.param("gdn", drafts(1), drafts(3), id="gdn-drafts-1-to-3"),
        pytest.param("gdn", drafts(2), (), id="gdn-drafts-2-to-0"),
        pytest.param(
            "gdn-wide",
            (*TP2, *drafts(3), *CACHED_STATES),
            (*drafts(1), *CACHED_STATES),
            id="gdn-cached-tp-2-to-1-drafts-3-to-1",
        ),
        pytest.param("mamba2", TP2, (), id="mamba2-tp-2-to-1", marks=MAMBA2),
        pytest.param("mamba2", (), TP2, id="mamba2-tp-1-to-2", marks=MAMBA2),
        # vllm-ascend cannot decode Mamba2 with drafts, even in a lone engine.
        pytest.param("mamba2", drafts(2), (), id="mamba2-drafts-2-to-0", marks=MAMBA2),
        pytest.param("mamba2-one-group", TP2, (), id="mamba2-one-group-tp-2-to-1", marks=MAMBA2),
        pytest.param("mamba2-one-group", (), TP2, id="mamba2-one-group-tp-1-to-2", marks=MAMBA2),
    ],
)
def test_a_state_is_handed_off(model, on_p, on_d):
    with deployment(prefiller(model, *on_p), decoder(model, *on_d)) as deployed:
        assert_hands_off(*deployed)


@pytest.mark.parametrize("model", ["gdn", pytest.param("mamba2", marks=MAMBA2)])
def test_the_emulated_state_gives_the_answer_of_transformers(model):
    answer = complete(lone(model).url, prompt := fresh(300))
    reference, new = AutoModelForCausalLM.from_pretrained(lone(model).model, dtype=torch.float32), token_ids(answer)
    with torch.inference_mode():
        logits = reference(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(new)), new].tolist()
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=LOGPROB_TOLERANCE)
