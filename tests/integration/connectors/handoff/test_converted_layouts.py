"""Caches that P and D cut or encode differently arrive byte for byte, also after a fault in mid-transfer."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from harness.rig.engine import IS_OLD_VLLM, run
from tests.support.ascend import a5_layouts as a5
from tests.support.ascend import converted_layouts as converted
from tests.support.ascend import layouts as ascend
from tests.support.ascend.layout_rig import (
    alike,
    assert_moves,
    assert_refused,
    assert_survives_a_fault_in_mid_transfer,
    engine,
    for_this_vllm,
    pair,
    prefill,
    resharded,
    side,
)
from vllm_ascend_kv.memory.layout import Unsupported

pytestmark = pytest.mark.both_vllms
state, mla, gqa, sfa = converted.recurrent, converted.sharded_mla, converted.sharded_gqa, converted.sharded_sfa
c8_sfa, fp4_sfa = (partial(sfa, parts=parts) for parts in (converted.C8_INDEXER, converted.MXFP4_INDEXER))
kda = partial(state, module=converted.KimiDeltaAttention)
PCP_AND_DCP = {"tp": 2, "pcp": 2, "dcp": 2 if IS_OLD_VLLM else 4}  # Four shards in either release.
RECOVERSSM = {"use_replayssm": True, "use_kda_recoverssm": True}
VERIFY = {"options": {"verify": True}}


def plain(build, tp=1, settings=None, **arguments):
    return side(partial(converted.with_values, build=partial(build, **arguments)), tp, **settings or {})


MOVED = {
    "23 GDN, TP 4 to 1": (side(state, 4), side(state)),
    "23 GDN, TP 2 to 4, more drafts on D": (side(state, 2, drafts=1), side(state, 4, drafts=3)),
    "23 GDN, drafts on P only": (side(state, 2, drafts=2), side(state, 2)),
    "23 Mamba2, TP 2 to 1": resharded(state, groups=4),
    "23 Mamba2, TP 1 to 4, drafts on D only": (side(state, groups=4), side(state, 4, groups=4, drafts=2)),
    "23 Mamba2 with one group, TP 4 to 2": (side(state, 4, groups=1), side(state, 2, groups=1)),
    "23 Mamba2 with one group, TP 1 to 2": resharded(state, groups=1)[::-1],
    "35 GDN, a copy on each PCP rank": (side(state, 2, pcp=2), side(state)),
    "35 GDN, heads split over PCP too": (side(state, 2, pcp=2, over_pcp=True), side(state, 2)),
    "35 GDN with RecoverSSM, TP 2 to 1, more drafts on D": (
        side(state, 2, cache_config=RECOVERSSM, drafts=1, records=True),
        side(state, cache_config=RECOVERSSM, drafts=3, records=True),
    ),
    "35 GDN, RecoverSSM on D only": (side(state), side(state, cache_config=RECOVERSSM, drafts=3, records=True)),
    "35 KDA, TP 2 with PCP to TP 2 with drafts": (side(kda, 2, pcp=2, over_pcp=True), side(kda, 2, drafts=3)),
    "35 ring": resharded(converted.ring),
    "35 Qwen4 in MXFP8": alike(a5.qwen4_mx, 2),
    "35 Qwen4 in MXFP8, HND": alike(a5.qwen4_mx, 2, hnd=True),
    "35 Qwen4 in MXFP4, one head on each rank": alike(a5.qwen4_mx, 4, fp4=True),
    "35 DeepSeek V4.1 on A5, PCP with DCP to none": (side(a5.deepseek_v41, pcp=2, dcp=2), side(a5.deepseek_v41)),
    "35 Step-5": alike(a5.step5, 4),
    "35 HY4 Flash": resharded(a5.hy4_flash),
    "23 MLA, DCP 2 to 2": alike(mla, 2, dcp=2),
    "23 MLA, DCP 4 to none": (side(mla, 4, dcp=4), side(mla, 2)),
    "23 MLA, none to DCP 2 of TP 4": (side(mla), side(mla, 4, dcp=2)),
    "23 MLA, DCP 2 to none, in NZ": (side(mla, 2, dcp=2), side(mla, 1, {"enable_kv_nz": True}, nz=True)),
    "23 MLA, DCP 2 to 3": (side(mla, 2, dcp=2), side(mla, 3, dcp=3)),
    "23 MLA, interleaves of 32 and 1": (side(mla, 2, dcp=2, interleave=32), side(mla, 4, dcp=4, interleave=1)),
    "23 MLA, PCP to DCP": (side(mla, pcp=2), side(mla, 2, dcp=2)),
    "23 MLA, PCP with DCP to none": (side(mla, **PCP_AND_DCP), side(mla)),
    "23 MLA, none to PCP with DCP": (side(mla), side(mla, **PCP_AND_DCP)),
    "23 GQA, DCP 2 to none": (side(gqa, 4, dcp=2), side(gqa)),
    "23 GQA, PCP to DCP": (side(gqa, 2, pcp=2), side(gqa, 4, dcp=2)),
    "23 SFA, DCP 2 to 4": (side(sfa, 2, dcp=2), side(sfa, 4, dcp=4)),
    "23 SFA, PCP with DCP to DCP": (side(sfa, **PCP_AND_DCP), side(sfa, 2, dcp=2)),
    "23 SFA with a C8 indexer, DCP 2 to none": (side(c8_sfa, 2, dcp=2), side(c8_sfa)),
    "35 SFA with an MXFP4 indexer, DCP 2 to 2": alike(fp4_sfa, 2, dcp=2),
    "35 SFA with an MXFP4 indexer, none to DCP 2": (side(fp4_sfa), side(fp4_sfa, 2, dcp=2)),
    "35 an indexer split by TP rank, from a whole one": resharded(converted.indexer_split_by_tp)[::-1],
    "23 C8 GQA": (plain(ascend.gqa_23), side(converted.c8_gqa)),
    "23 C8 GQA, TP 4 to 2, verified": (plain(ascend.gqa_23, 4, VERIFY), side(converted.c8_gqa, 2, **VERIFY)),
    "35 C8 GQA, from HND at TP 1 to 2": (plain(ascend.hnd_35), side(converted.c8_gqa, 2, paged=True)),
    "23 C8 GQA, slots smaller than a block": (
        plain(ascend.gqa_23),
        side(converted.c8_gqa, options={"staging_size": "1MiB"}),
    ),
    "23 FA-quant": (plain(ascend.mla, 2), side(converted.fa_quant)),
    "23 FA-quant, to DCP": (plain(ascend.mla), side(converted.fa_quant, 2, dcp=2)),
    "35 FA-quant, from fused MLA": (plain(ascend.mla_page_35, fused=True), side(converted.fa_quant)),
}
REFUSED = {
    "23 a state of an unknown kind, unequal TP": (
        *resharded(state, module=SimpleNamespace),
        "tensor-parallel size for the recurrent state",
    ),
    "35 rings of different sizes": (side(converted.ring), side(converted.ring, capacity=16), "num_speculative_tokens"),
    "23 an interleave that cuts whole blocks": (
        side(converted.fa_quant, 2, dcp=2, interleave=32),
        side(converted.fa_quant),
        "--cp-kv-cache-interleave-size cuts through",
    ),
    "23 int8 to the model's dtype": (side(converted.c8_gqa), side(ascend.gqa_23), "the cache dtype or encoding"),
}


@pytest.mark.parametrize("name", for_this_vllm(MOVED))
def test_the_cache_arrives_byte_for_byte_after_a_failed_transfer(name):
    with pair(*MOVED[name]) as (p, d):
        assert_survives_a_fault_in_mid_transfer(p, d)
        assert_moves(p, d)


@pytest.mark.skipif(IS_OLD_VLLM, reason="vllm-ascend 0.23 has no MXFP cache")
def test_a_draft_that_only_d_has_keeps_its_static_scales():
    def with_draft(rank):
        (draft,) = ascend.mxfp_35(rank)
        draft.layer = replace(draft.layer, name="model.layers.61.self_attn.attn")
        draft.module = SimpleNamespace(is_draft_layer=True, static_kv_cache_components=(3,))
        return [*ascend.mxfp_35(rank), draft]

    with engine("producer", **side(ascend.mxfp_35)) as p, engine("consumer", **side(with_draft)) as d:
        name, draft = list(d.entries[0].items())[-1]
        scales = draft.cache[3].clone()
        request = d.submit(*prefill(p)[0])
        run(d, until=lambda: request.request_id in d.scheduler.finished_recving_kv_req_ids)
        assert not draft.cache[2][d.block_tables(request)[name][0]].any()
        assert torch.equal(draft.cache[3], scales)


def test_context_parallelism_that_cuts_a_compressed_page_is_refused_at_start_up():
    build = ascend.compressed if IS_OLD_VLLM else a5.deepseek_v41
    message = "not supported for the compressed cache" if IS_OLD_VLLM else "must be a multiple of 128"
    with pytest.raises(Unsupported, match=message), engine("producer", **side(build, 2, dcp=2, interleave=32)):
        pass


@pytest.mark.parametrize("on_p", [False, True], ids=["on D only", "on both"])
def test_a_convolution_state_with_its_channels_first(monkeypatch, on_p):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS" if on_p else "SD")
    with engine("producer", **side(state, 2, channels_first=on_p)) as p:
        monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
        with engine("consumer", **side(state, channels_first=True, drafts=2)) as d:
            assert_moves(p, d)


@pytest.mark.parametrize("name", for_this_vllm(REFUSED))
def test_what_cannot_be_converted_is_refused_at_the_handshake(name, log):
    *sides, message = REFUSED[name]
    with pair(*sides) as (p, d):
        assert_refused(p, d, message, log)
