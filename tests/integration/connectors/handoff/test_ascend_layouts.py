"""Every cache layout of vllm-ascend moves byte for byte and touches nothing else, or is refused by name."""

from functools import partial

import pytest
from torch import float8_e4m3fn, float16, float32, int8

from tests.support.ascend import layouts as ascend
from tests.support.ascend.layout_rig import (
    alike,
    assert_moves,
    assert_refused,
    assert_survives_a_fault_in_mid_transfer,
    engine,
    for_this_vllm,
    pair,
    resharded,
    side,
)
from vllm_ascend_kv.memory.layout import Unsupported

pytestmark = pytest.mark.both_vllms
A3_SCALES, A5_SCALES = (int8, float16), (float8_e4m3fn, float32)
NZ = {"enable_kv_nz": True}


MOVED = {
    "23 GQA": resharded(ascend.gqa_23),
    "23 GQA, narrower values and spare blocks": resharded(ascend.gqa_23, value_size=64, spare=5)[::-1],
    "35 GQA": resharded(ascend.gqa_35)[::-1],
    "35 GQA from 23, narrower values": (side(ascend.gqa_23, value_size=64), side(ascend.gqa_35, value_size=64)),
    "35 HND": resharded(ascend.hnd_35),
    "35 HND from NHD": (side(ascend.gqa_35), side(ascend.hnd_35, 2)),
    "23 and 35 MLA": resharded(ascend.mla),
    "23 and 35 enable_kv_nz": (side(ascend.mla), side(ascend.mla, 2, NZ, nz=True)),
    "35 MLA page": resharded(ascend.mla_page_35),
    "35 MLA page, padded and of two kernel blocks": resharded(ascend.mla_page_35, kernel_blocks=2, padding=4096),
    "35 MLA page from the pair": (side(ascend.mla), side(ascend.mla_page_35, padding=4096)),
    "35 MLA page to the pair": (side(ascend.mla_page_35, padding=4096), side(ascend.mla, 2)),
    "35 MLA page to enable_kv_nz": (side(ascend.mla_page_35), side(ascend.mla, 1, NZ, nz=True)),
    "35 fused MLA": resharded(ascend.mla_page_35, fused=True, padding=4096),
    "35 fused MLA from the pair": (side(ascend.mla), side(ascend.mla_page_35, fused=True)),
    "35 fused MLA to the page": (side(ascend.mla_page_35, fused=True), side(ascend.mla_page_35, 2, padding=4096)),
    "35 fused MLA to enable_kv_nz": (side(ascend.mla_page_35, fused=True), side(ascend.mla, 1, NZ, nz=True)),
    "23 and 35 FA-quant on A5": resharded(ascend.mla, nope=float8_e4m3fn),
    "23 SFA": resharded(ascend.sfa_23),
    "23 SFA, C8 indexer": resharded(ascend.sfa_23, indexer=A3_SCALES),
    "23 SFA, C8 cache and indexer on A5": alike(ascend.sfa_23, indexer=A5_SCALES, packed=True),
    "35 SFA": resharded(ascend.sfa_35),
    "35 SFA, C8 indexer": alike(ascend.sfa_35, indexer=A3_SCALES),
    "35 SFA, C8 cache and strided indexer": resharded(ascend.sfa_35, indexer=A5_SCALES, packed="c8", strided=True),
    "23 compressed": alike(ascend.compressed),
    "23 compressed, overlapping on A5": alike(ascend.compressed, a5=True),
    "35 compressed": resharded(ascend.compressed, unified=True),
    "23 sliding window": resharded(ascend.sliding, shared=True),
    "35 sliding window": resharded(ascend.sliding, shared=False)[::-1],
    "23 GDN beside attention": alike(ascend.gdn, 2, paged=False),
    "35 GDN beside attention": alike(ascend.gdn, paged=True),
    "35 QFA int8": alike(ascend.qfa_35, 2),
    "35 C8 MXFP": alike(ascend.mxfp_35),
    "23 draft": resharded(partial(ascend.with_draft, build=ascend.gqa_23)),
    "35 draft": alike(partial(ascend.with_draft, build=ascend.gqa_35)),
    "23 KV sharing": alike(partial(ascend.with_sharing, build=ascend.gqa_23)),
    "35 KV sharing": alike(partial(ascend.with_sharing, build=ascend.gqa_35)),
}
UNSPLITTABLE = "format, block size or TP size of the unsplittable cache"
REFUSED = {
    "23 C8 GQA without scales": (side(ascend.gqa_23), side(ascend.gqa_23, dtype=int8), "bfloat16 at the source, int8"),
    "35 C8 GQA without scales": (side(ascend.gqa_35), side(ascend.gqa_35, dtype=int8), "bfloat16 at the source, int8"),
    "23 and 35 FA-quant without scales": (
        side(ascend.mla),
        side(ascend.mla, nope=int8),
        "bfloat16 at the source, int8",
    ),
    "23 and 35 FA-quant on A5 to NZ": (
        side(ascend.mla, nope=float8_e4m3fn),
        side(ascend.mla, 1, NZ, nope=float8_e4m3fn),
        "float8_e4m3fn NZ",
    ),
    "35 QFA int8, unequal TP": (*resharded(ascend.qfa_35), UNSPLITTABLE),
    "35 SFA, C8 to HiF8": (side(ascend.sfa_35, packed="c8"), side(ascend.sfa_35, packed="hif8"), "sfa_hif8"),
    "35 SFA from 23": (side(ascend.sfa_23), side(ascend.sfa_35), "number of cache tensors"),
}


@pytest.mark.parametrize("name", for_this_vllm(MOVED))
def test_the_layout_moves_byte_for_byte(name):
    with pair(*MOVED[name]) as (p, d):
        assert_moves(p, d)


@pytest.mark.parametrize("name", for_this_vllm(["23 compressed", "35 compressed"]))
def test_a_compressed_cache_survives_a_fault_in_mid_transfer(name):
    with pair(*MOVED[name]) as (p, d):
        assert_survives_a_fault_in_mid_transfer(p, d)
        assert_moves(p, d)


@pytest.mark.parametrize("name", for_this_vllm(REFUSED))
def test_other_bytes_behind_the_same_shape_are_refused_at_the_handshake(name, log):
    *sides, message = REFUSED[name]
    with pair(*sides) as (p, d):
        assert_refused(p, d, message, log)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (side(ascend.fractal_310p), r"shape \(12, 32, 128, 16\) has no axis for 4 heads"),
        (side(ascend.sfa_23, 1, NZ), "enable_kv_nz is supported for plain MLA caches only"),
    ],
    ids=["310P", "SFA with enable_kv_nz"],
)
def test_the_layout_is_refused_at_start_up(arguments, message):
    with pytest.raises(Unsupported, match=message), engine("consumer", **arguments):
        pass
