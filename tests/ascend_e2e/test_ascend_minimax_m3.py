"""MiniMax M3 inside vllm-ascend: GQA over the blocks that an indexer picks, whose keys may be split by TP rank."""

from dataclasses import replace
from functools import partial
from statistics import median

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.ascend_e2e.test_ascend_states import TP2
from tests.support.ascend.engines import BLOCK, deployment, not_on_old
from tests.support.ascend.exact import PULL, ExactModel, errors_against
from tests.support.models.mixed_caches import minimax_m3

pytestmark = [pytest.mark.full, not_on_old("it has no MiniMax M3")]

# The indexer picks 8 blocks, so it matters from token 1025 on. Split by rank, it has blocks of 256.
M3 = ExactModel(minimax_m3, ("--max-model-len", 2048), singly=(2, 129, 257, 1281, 1410), batch=(43, 1153, 1700))
ALL_SPARSE = replace(M3, folder=partial(minimax_m3, layer_types=["minimax_m3_sparse"] * 3))
# As in vllm-ascend's guide. A split indexer then shares its blocks of 256 with K and V, which are not split.
ONE_GROUP = replace(ALL_SPARSE, flags=(*M3.flags, "--disable-hybrid-kv-cache-manager"))
INT8 = replace(ONE_GROUP, flags=(*ONE_GROUP.flags, "--kv-cache-dtype", "int8"))
SPLIT_INDEXER = (*TP2, "--attention-config.indexer_decode_cp", "true", "--cp-kv-cache-interleave-size", BLOCK)
SPLIT_INDEXER += ("--block-size", BLOCK)


def test_the_emulated_model_answers_as_transformers_does():
    """In float32 the indexer sometimes picks another block, so only most tokens agree."""
    stored = load_file(f"{M3.folder()}/model.safetensors")
    weights = {name.replace("index_", "indexer."): weight for name, weight in stored.items()}
    for name in [name for name in weights if "gate_proj" in name]:
        weights[name.replace("gate", "gate_up")] = torch.cat((weights[name], weights[name.replace("gate", "up")]))
    reference = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(M3.folder()), dtype=torch.float32)
    assert not reference.load_state_dict(weights, strict=False).missing_keys
    errors = errors_against(M3.lone, lambda tokens: reference(tokens).logits, (130, 1500, 1900))
    assert median(errors) < 0.03


@pytest.mark.parametrize("model", [M3, INT8], ids=["bfloat16", "int8"])
def test_a_handoff_brings_every_tensor_that_the_answer_needs(model):
    with deployment(model.prefiller(), model.decoder()) as (url, p, d):
        model.assert_hands_off(url, p, d)
        model.assert_every_tensor_matters(url, d, length=1500)


def test_a_pull_after_steps_that_end_within_blocks():
    p = M3.prefiller("--max-num-batched-tokens", 101, connector=PULL)
    with deployment(p, M3.decoder(connector=PULL)) as deployed:
        M3.assert_hands_off(*deployed)


@pytest.mark.parametrize(
    ("model", "on_p", "on_d"),
    [
        pytest.param(M3, TP2, (), id="tp-2-to-1"),
        pytest.param(M3, (), TP2, id="tp-1-to-2"),
        pytest.param(ALL_SPARSE, (), SPLIT_INDEXER, id="tp-1-to-a-split-indexer"),
        pytest.param(INT8, TP2, SPLIT_INDEXER, id="int8-tp-2-to-a-split-indexer"),
        pytest.param(INT8, ("--pipeline-parallel-size", 2), (), id="int8-pp-2-to-1"),
    ],
)
def test_unlike_engines(model, on_p, on_d):
    with deployment(model.prefiller(*on_p), model.decoder(*on_d)) as deployed:
        model.assert_hands_off(*deployed)


def test_into_full_graphs():
    with deployment(M3.prefiller(), M3.decoder(graphs="FULL_DECODE_ONLY")) as deployed:
        M3.assert_hands_off(*deployed)


@pytest.mark.parametrize(("model", "on_other"), [(ONE_GROUP, ()), (INT8, TP2)], ids=["bfloat16", "int8"])
def test_a_conversation_moves_between_a_split_indexer_and_a_whole_one(model, on_other):
    model.assert_converses(SPLIT_INDEXER, on_other, turns=6)
