"""Kimi K3 and K3.1 inside vllm-ascend: KDA's state beside dense MLA, or beside sparse MLA and its indexer."""

from dataclasses import replace
from functools import partial

import pytest

from tests.ascend_e2e.test_ascend_context_parallel import DCP2, PCP2
from tests.ascend_e2e.test_ascend_states import TP2, drafts
from tests.support.ascend.engines import BLOCK, deployment, not_on_old
from tests.support.ascend.exact import PULL, ExactModel
from tests.support.models.mixed_caches import kimi_k3, kimi_k31

pytestmark = [pytest.mark.full, not_on_old("it has no Kimi K3")]

# vllm-ascend derives one parameter after loading, and vLLM misses it in an unquantised checkpoint.
FLAGS = ("--model-loader-extra-config", '{"enable_weights_track": false}')
FLAGS += ("--language-model-only", "--tokenizer-mode", "hf")
K31 = ExactModel(kimi_k31, FLAGS, singly=(2, 4, 129, 257, 258), batch=(43, 200, 531))
INT8 = replace(K31, flags=(*FLAGS, "--kv-cache-dtype", "int8", "--attention-config.indexer_kv_dtype", "int8"))
# Dense MLA and DCP round a prefill otherwise than a decode. In the last layer, that changes no cache.
K3 = replace(K31, folder=partial(kimi_k3, attention_layers=[4]), decodes_last=True)
FOR_DCP = ExactModel(
    partial(kimi_k31, attention_layers=[4]),
    (*INT8.flags, "--block-size", BLOCK, "--cp-kv-cache-interleave-size", BLOCK),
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


def test_a_conversation_moves_between_engines():
    INT8.assert_converses(TP2, ())
