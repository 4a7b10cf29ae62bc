"""Qwen4Exp inside vllm-ascend: GDN, GQA over the groups that an indexer picks, a ring, and an n-gram convolution."""

from dataclasses import replace
from functools import partial
from statistics import median

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.ascend_e2e.test_ascend_drafts import PP2
from tests.ascend_e2e.test_ascend_states import TP2, drafts
from tests.support.ascend.as_documented import documented
from tests.support.ascend.engines import RECOMPUTE_SCHEDULER, deployment, not_on_old
from tests.support.ascend.exact import ExactModel, errors_against
from tests.support.models.qwen4 import qwen4, qwen4_int8

pytestmark = [pytest.mark.full, not_on_old("it has no Qwen4Exp")]

# The last token opens, continues or completes a group of 4. A step has 256 tokens.
QWEN = ExactModel(qwen4, ("--language-model-only",), singly=(2, 4, 129, 257, 258), batch=(43, 531), decodes_last=True)


def test_the_emulated_model_answers_as_transformers_does():
    """In float32 the indexer sometimes picks another group, so only most tokens agree."""
    reference = AutoModelForImageTextToText.from_pretrained(QWEN.folder(), dtype=torch.float32)
    errors = errors_against(QWEN.lone, lambda tokens: reference(tokens).logits, (30, 126, 300))
    assert median(errors) < 0.06  # One step of bfloat16, for logits of 8 to 16.


def test_a_handoff_brings_every_tensor_that_the_answer_needs():
    with deployment(QWEN.prefiller(), QWEN.decoder()) as (url, p, d):
        QWEN.assert_hands_off(url, p, d)
        QWEN.assert_every_tensor_matters(url, d, length=56)


def test_tp_2_to_1():
    with deployment(QWEN.prefiller(*TP2), QWEN.decoder()) as deployed:
        QWEN.assert_hands_off(*deployed)


@pytest.mark.parametrize(
    ("folder", "on_p", "env"),
    [
        pytest.param(partial(qwen4, num_key_value_heads=1), TP2, {}, id="ranks-share-a-head"),
        pytest.param(qwen4_int8, (*PP2, "--prefix-match-unit", 128), {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}, id="int8-pp"),
    ],
)
def test_the_guides_deployments(folder, on_p, env):
    """Those for A2 and A3."""
    flags = *QWEN.flags, "--mamba-ssm-cache-dtype", "bfloat16", *drafts(3, enforce_eager=True)
    model = replace(QWEN, folder=folder, flags=flags, singly=(2, 4, 258), batch=(43, 531))
    p = documented(model, "producer", *on_p, env=env)
    d = documented(model, "consumer", "--no-enable-prefix-caching", additional=RECOMPUTE_SCHEDULER, env=env)
    with deployment(p, d) as deployed, model.alone(env=env) as lone:
        model.assert_hands_off(*deployed, reference=lone)


def test_a_conversation_moves_between_engines():
    QWEN.assert_converses(TP2, ())
