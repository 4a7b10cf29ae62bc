"""DeepSeek V4's compressed caches and V4.1's rings inside vllm-ascend."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.serving.engines import assert_same_answer, complete
from harness.serving.evidence import assert_drained, loaded_tokens
from tests.ascend_e2e.test_ascend_context_parallel import DSA_CP, HAS_DSA_CP, PCP2
from tests.ascend_e2e.test_ascend_drafts import PP2
from tests.ascend_e2e.test_ascend_states import TP2, drafts
from tests.support.ascend.engines import (
    RECOMPUTE_SCHEDULER,
    assert_grows,
    deployment,
    fresh,
    not_on_old,
)
from tests.support.ascend.exact import SHORT, ExactModel, errors_against
from tests.support.models.compressed import DSPARK, deepseek_v4, deepseek_v41

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]

NO_V41 = not_on_old("it has no DeepSeek V4.1")
# The last token opens, continues or completes a group of 2, 4 or 128. At 160 it is the last to read a window's block.
LENGTHS = {"singly": (2, 4, 127, 128, 129, 160, 256, 514), "batch": (43, 200, 384)}
V4 = ExactModel(deepseek_v4, ("--block-size", 32, "--max-model-len", 4352), **LENGTHS)
V41 = ExactModel(deepseek_v41, ("--tokenizer-mode", "hf", "--language-model-only"), **LENGTHS)
BOTH = [pytest.param(V4, id="v4"), pytest.param(V41, id="v4.1", marks=NO_V41)]


@not_on_old("its Transformers has no DeepSeek V4")
def test_the_emulated_v4_answers_as_transformers_does():
    """The indexer picks every row here, since Transformers does not quantise it and would pick others."""
    folder = deepseek_v4(index_topk=128)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with ExactModel(lambda: folder, (), **LENGTHS).alone() as server:
        assert max(errors_against(server, lambda tokens: reference(tokens).logits, (5, 126, 300))) < 0.1


@pytest.mark.parametrize("model", BOTH)
def test_a_handoff_brings_every_tensor_that_the_answer_needs(model):
    with deployment(model.prefiller(), model.decoder()) as (url, p, d):
        model.assert_hands_off(url, p, d)
        model.assert_every_tensor_matters(url, d, length=256)


@pytest.mark.parametrize(
    ("model", "on_p", "on_d"),
    [
        pytest.param(V4, PP2, (), id="v4-pp-2-to-1", marks=not_on_old("each stage needs a layer of every cache group")),
        pytest.param(V4, (), TP2, id="v4-tp-1-to-2"),
        pytest.param(V4, PCP2["flags"], (), id="v4-pcp-2-to-1", marks=not_on_old("it has no PCP for DeepSeek V4")),
        pytest.param(V41, PCP2["flags"], (), id="v4.1-pcp-2-to-1", marks=NO_V41),
    ],
)
def test_unlike_engines(model, on_p, on_d):
    with deployment(model.prefiller(*on_p), model.decoder(*on_d)) as deployed:
        model.assert_hands_off(*deployed)


def test_v4_with_more_drafts_on_d_under_the_recompute_scheduler():
    d = V4.decoder(*drafts(3), "--no-enable-prefix-caching", additional=RECOMPUTE_SCHEDULER)
    with deployment(V4.prefiller(*drafts(1)), d) as deployed:
        V4.assert_hands_off(*deployed)


@HAS_DSA_CP
def test_v4_from_tp_ranks_that_split_the_tokens():
    with deployment(V4.prefiller(*DSA_CP["flags"], additional=DSA_CP["additional"]), V4.decoder()) as deployed:
        V4.assert_hands_off(*deployed)


def test_v4_into_full_graphs():
    with deployment(V4.prefiller(), V4.decoder(graphs="FULL_DECODE_ONLY")) as deployed:
        V4.assert_hands_off(*deployed)


@pytest.mark.parametrize("model", BOTH)
def test_d_loads_what_its_prefix_cache_lacks(model):
    """V4.1 never caches its windows. After a hit, its P would rebuild them only roughly."""
    hit, on_p = (4096, []) if model is V4 else (256, ["--no-enable-prefix-caching"])
    with deployment(model.prefiller(*on_p), model.decoder()) as (url, p, d):
        prompt = fresh(hit + 40)
        complete(url, prompt[: hit + 1], **SHORT)
        assert_grows(partial(loaded_tokens, d), 0, hit)
        assert_same_answer(complete(url, prompt, **SHORT), complete(model.lone.url, prompt, **SHORT))
        assert_grows(partial(loaded_tokens, d), hit, 39)
        assert_drained(p, d)


@not_on_old("it has no DSpark")
@pytest.mark.parametrize("model", BOTH)
def test_as_the_guides_deploy_them(model):
    """P has PCP, both have the model's own DSpark draft, and D neither keeps prefixes nor replays windows."""
    model = replace(model, folder=partial(model.folder, **DSPARK), singly=(2, 129, 160, 514), batch=(43, 200))
    draft = drafts(3, method="dspark", enforce_eager=True)
    on_d = *draft, "--no-enable-prefix-caching", "--no-swa-bounded-replay"
    engines = model.prefiller(*draft, *PCP2["flags"]), model.decoder(*on_d, additional=RECOMPUTE_SCHEDULER)
    with deployment(*engines) as (url, p, d), model.alone() as lone:
        model.assert_hands_off(url, p, d, reference=lone)
        assert d.metric("vllm:spec_decode_num_draft_tokens_total") > 0
