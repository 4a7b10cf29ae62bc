"""Kimi K3 and K3.1 inside vllm-ascend: KDA's state beside dense MLA, or beside sparse MLA and its indexer."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from harness.serving.engines import assert_same_answer, complete
from harness.serving.evidence import assert_drained, loaded_tokens
from tests.ascend_e2e.test_ascend_context_parallel import DCP2, PCP2, ranks
from tests.ascend_e2e.test_ascend_drafts import DRAFT_LAYERS
from tests.ascend_e2e.test_ascend_states import TP2, drafts
from tests.support.ascend import step_probe
from tests.support.ascend.as_documented import documented
from tests.support.ascend.engines import BLOCK, RECOMPUTE_SCHEDULER, assert_grows, deployment, fresh, not_on_old
from tests.support.ascend.exact import FORCED, PULL, ExactModel
from tests.support.models.drafts import dspark_flags, mla_dspark_flags
from tests.support.models.mixed_caches import kimi_k3, kimi_k31

pytestmark = [pytest.mark.full, not_on_old("it has no Kimi K3")]


def blocks_of(tokens):
    return "--block-size", tokens, "--cp-kv-cache-interleave-size", tokens


# vllm-ascend derives one parameter after loading, and vLLM misses it in an unquantised checkpoint.
FLAGS = ("--model-loader-extra-config", '{"enable_weights_track": false}')
FLAGS += ("--language-model-only", "--tokenizer-mode", "hf")
K31 = ExactModel(kimi_k31, FLAGS, singly=(2, 4, 129, 257, 258), batch=(43, 200, 531))
INT8 = replace(K31, flags=(*FLAGS, "--kv-cache-dtype", "int8", "--attention-config.indexer_kv_dtype", "int8"))
# Dense MLA and DCP round a prefill otherwise than a decode. In the last layer, that changes no cache.
K3 = replace(K31, folder=partial(kimi_k3, attention_layers=[4]), decodes_last=True)
FOR_DCP = ExactModel(
    partial(kimi_k31, attention_layers=[4]),
    (*INT8.flags, *blocks_of(BLOCK)),
    singly=(44, 301),
    batch=(),
    decodes_last=True,
)
A3_INDEXER = ("--worker-extension-cls", "tests.support.ascend.a3_indexer.A3Indexer")


@pytest.mark.parametrize("model", [K3, K31, INT8], ids=["k3", "k3.1", "k3.1-int8"])
def test_a_handoff_brings_every_tensor_that_the_answer_needs(model):
    with deployment(model.prefiller(), model.decoder()) as (url, p, d):
        model.assert_hands_off(url, p, d)
        model.assert_every_tensor_matters(url, d, length=100)


@pytest.mark.parametrize("model", [K3, K31], ids=["k3", "k3.1"])
def test_a_pull_after_steps_that_end_within_blocks(model):
    p = model.prefiller("--max-num-batched-tokens", 101, "--no-enable-prefix-caching", connector=PULL)
    with deployment(p, model.decoder(connector=PULL)) as deployed:
        model.assert_hands_off(*deployed)


@pytest.mark.parametrize(
    ("model", "on_p", "on_d"),
    [
        pytest.param(K3, TP2, (), id="k3-tp-2-to-1"),
        pytest.param(K3, drafts(1), drafts(3), id="k3-drafts-1-to-3"),
        pytest.param(K31, (), TP2, id="k3.1-tp-1-to-2"),
        pytest.param(INT8, PCP2["flags"], TP2, id="k3.1-int8-pcp-to-tp"),
    ],
)
def test_unlike_engines(model, on_p, on_d):
    with deployment(model.prefiller(*on_p), model.decoder(*on_d)) as deployed:
        model.assert_hands_off(*deployed)


def test_from_pcp_to_dcp_with_a_sharded_indexer():
    """As in vllm-ascend's guide. DCP rounds each rank's part of attention, so the lone engine has D's ranks."""
    on_p, on_d = ((*ranks["flags"], *A3_INDEXER) for ranks in (PCP2, DCP2))
    with deployment(FOR_DCP.prefiller(*on_p), FOR_DCP.decoder(*on_d)) as deployed, FOR_DCP.alone(*on_d) as lone:
        FOR_DCP.assert_hands_off(*deployed, reference=lone)


def assert_answers_and_drafts(url, p, d, lone, lengths):
    """No answer depends on a draft's cache, so only its own outputs show that the cache has arrived.

    The lone engine decodes the prompt's last token, as D does, and its draft before that does not count.
    """
    forced = {"allowed_token_ids": [FORCED]}
    for server in (lone, d):
        step_probe.ask(server, "note_draft_outputs")

    def first_draft(server):
        return torch.tensor(step_probe.ask(server, "take_draft_outputs")[server is lone])

    for length in lengths:
        before, prompt = loaded_tokens(d), fresh(length - 1)
        expected = complete(lone.url, prompt, max_tokens=3, **forced)
        for field in ("tokens", "token_logprobs"):
            del expected["choices"][0]["logprobs"][field][0]
        assert_same_answer(complete(url, [*prompt, FORCED], max_tokens=2, **forced), expected)
        assert_grows(partial(loaded_tokens, d), before, length - 1)
        draft = first_draft(lone)
        torch.testing.assert_close(first_draft(d), draft, rtol=0, atol=1e-3)

    tensor = next(each for each in step_probe.ask(d, "cache_tensors") if each[1].startswith(DRAFT_LAYERS[1]))
    step_probe.ask(d, "erase_for_next_request", *tensor)
    assert_same_answer(complete(url, [*prompt, FORCED], max_tokens=2, cache_salt="erased", **forced), expected)
    assert (first_draft(d) - draft).abs().max() > 1e-2
    assert_drained(p, d)


K31_INT8 = replace(FOR_DCP, flags=(*FOR_DCP.flags, "--use-replayssm"))
PCP_DCP, TP_DCP = ((*each["flags"], *A3_INDEXER) for each in (ranks(pcp=2, dcp=2), DCP2))
IN_BFLOAT16 = {"kv_cache_dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("model", "draft", "on_p", "on_d"),
    [
        pytest.param(K31_INT8, partial(dspark_flags, **IN_BFLOAT16), PCP_DCP, TP_DCP, id="k3.1-gqa-draft"),
        pytest.param(K31_INT8, partial(mla_dspark_flags, **IN_BFLOAT16), PCP_DCP, TP_DCP, id="k3.1-mla-draft"),
        pytest.param(K3, mla_dspark_flags, (), (*DCP2["flags"], *blocks_of(3 * BLOCK)), id="k3-to-dcp"),
    ],
)
def test_the_guides_deployments(model, draft, on_p, on_d):
    """A draft has its own engine's TP. DCP rounds each rank's part of attention, so the lone engine has D's ranks."""
    on_p, on_d = (*on_p, *draft(draft_tensor_parallel_size=1)), (*on_d, *draft(draft_tensor_parallel_size=2))
    p = documented(model, "producer", *on_p)
    d = documented(model, "consumer", *on_d, additional=RECOMPUTE_SCHEDULER)
    with model.alone(*on_d) as lone, deployment(p, d) as deployed:
        assert_answers_and_drafts(*deployed, lone, lengths=(44, 531))


def test_a_conversation_moves_between_engines():
    INT8.assert_converses(TP2, ())
