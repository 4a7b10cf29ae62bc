"""Every cache layout of vllm-ascend moves byte for byte and touches nothing else, or is refused by name."""

import contextlib
import random
from functools import partial

import pytest
import torch
from torch import float8_e4m3fn, float16, float32, int8

from harness.rig.engine import IS_OLD_VLLM, RequestStatus, RigEngine, run
from harness.rig.handoffs import PREFILL
from harness.serving.engines import random_prompt
from harness.serving.evidence import handoff_config
from tests.support.ascend import layouts as ascend
from vllm_ascend_kv.memory.layout import NULL_BLOCK, Unsupported

pytestmark = pytest.mark.both_vllms
TOKENS = 5 * ascend.N  # That D loads.
A3_SCALES, A5_SCALES = (int8, float16), (float8_e4m3fn, float32)
NZ = {"enable_kv_nz": True}


def side(build, tp=1, additional_config=None, **arguments):
    return partial(build, **arguments), tp, additional_config or {}


def resharded(build, **arguments):
    return side(build, 2, **arguments), side(build, 1, **arguments)


def alike(build, tp=1, **arguments):
    return side(build, tp, **arguments), side(build, tp, **arguments)


MOVED = {
    "23 GQA": resharded(ascend.gqa_23),
    "23 GQA, narrower values and spare blocks": resharded(ascend.gqa_23, value_size=64, spare=13)[::-1],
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
# vLLM 0.23 refuses these at start-up. Their bytes are still checked, under vLLM 0.35.
REFUSED_BY_OLD_VLLM = {
    "23 compressed": "DeepSeek V4",
    "23 compressed, overlapping on A5": "DeepSeek V4",
    "23 sliding window": "pass --disable-hybrid-kv-cache-manager",
    "23 GDN beside attention": "several cache groups; use vLLM 0.35",
}
UNSPLITTABLE = "format, block size or TP size of the unsplittable cache"
REFUSED = {
    "23 C8 GQA": (side(ascend.gqa_23), side(ascend.gqa_23, dtype=int8), "bfloat16 at the source, int8"),
    "35 C8 GQA": (side(ascend.gqa_35), side(ascend.gqa_35, dtype=int8), "bfloat16 at the source, int8"),
    "23 and 35 FA-quant": (side(ascend.mla), side(ascend.mla, nope=int8), "bfloat16 at the source, int8"),
    "23 and 35 FA-quant on A5 to NZ": (
        side(ascend.mla, nope=float8_e4m3fn),
        side(ascend.mla, 1, NZ, nope=float8_e4m3fn),
        "float8_e4m3fn NZ",
    ),
    "35 QFA int8, unequal TP": (*resharded(ascend.qfa_35), UNSPLITTABLE),
    "35 SFA, C8 to HiF8": (side(ascend.sfa_35, packed="c8"), side(ascend.sfa_35, packed="hif8"), "sfa_hif8"),
    "35 SFA from 23": (side(ascend.sfa_23), side(ascend.sfa_35), "number of cache tensors"),
    "35 GDN, unequal TP": (*resharded(ascend.gdn, paged=True), "tensor-parallel size for the recurrent state"),
}


def for_this_vllm(cases):
    return [name for name in cases if name.startswith("23") or not IS_OLD_VLLM]


@contextlib.contextmanager
def engine(role, build, tp=1, additional_config=None):
    ranks = [ascend.Rank(tp, index, seed=role == "producer") for index in range(tp)]
    entries = [{entry.layer.name: entry for entry in build(rank)} for rank in ranks]
    caches = ({name: (e.cache, []) for e in each.values() for name in (e.layer.name, *e.aliases)} for each in entries)
    with RigEngine(
        handoff_config(role),
        layers=tuple(entry.layer for entry in entries[0].values()),
        tp=tp,
        block_size=ascend.N,
        num_blocks=ranks[0].blocks,
        prefix_caching=False,
        max_batched_tokens=96,
        allocate=lambda *_: next(caches),
        spec_of=lambda layer, *_: entries[0][layer.name].spec,
        configure=lambda vllm_config: setattr(vllm_config, "additional_config", additional_config or {}),
    ) as rig:
        pool = rig.scheduler.kv_cache_manager.block_pool
        blocks = pool.get_new_blocks(pool.get_num_free_blocks())
        pool.free_blocks(random.Random(role).sample(blocks, len(blocks)))
        rig.entries, rig.memory = entries, [allocation for rank in ranks for allocation in rank.allocations]
        yield rig


def prefill(p):
    """Returns D's request and P's block tables."""
    request = p.submit(prompt := random_prompt(TOKENS + 1), PREFILL, max_tokens=1)
    run(p, until=request.is_finished)
    return (prompt, p.returned_params[request.request_id]), p.block_tables(request)


def needed_bytes(entry, table, block_size):
    """For each tensor, [rows, heads, bytes] of all that the next token depends on."""
    if entry.layer.kind == "state":
        slots = torch.tensor(table[:1])
    else:
        first = TOKENS - entry.layer.window + 1 if entry.layer.kind == "window" else 0
        rows, per_block = torch.arange(first, TOKENS // entry.tokens_per_row), block_size // entry.tokens_per_row
        slots = torch.tensor(table)[rows // per_block] * per_block + rows % per_block
    views = (view.view(torch.uint8) for view in entry.views or entry.cache)
    return [view[slots // view.shape[1], slots % view.shape[1]].flatten(2) for view in views]


def over_all_ranks(rig, name, tables):
    """One result for each rank that holds all the heads, or else one for all ranks together."""
    ranks = [needed_bytes(entries[name], *tables[name]) for entries in rig.entries]
    if rig.entries[0][name].layer.heads == 1:
        return ranks
    return [[torch.cat(parts, 1) for parts in zip(*ranks, strict=True)]]


def erase_blocks(rig, tables):
    for entries in rig.entries:
        for name, (table, block_size) in tables.items():
            entry = entries[name]
            for view in entry.views or entry.cache:
                split = 1 if entry.layer.kind == "state" else block_size // entry.tokens_per_row // view.shape[1]
                for block in set(table) - {NULL_BLOCK}:
                    view.view(torch.uint8)[block * split : (block + 1) * split] = 0


@pytest.mark.parametrize("name", for_this_vllm(MOVED))
def test_the_layout_moves_byte_for_byte(name):
    if IS_OLD_VLLM and name in REFUSED_BY_OLD_VLLM:
        with pytest.raises(Unsupported, match=REFUSED_BY_OLD_VLLM[name]), engine("consumer", *MOVED[name][1]):
            pass
        return
    with engine("producer", *MOVED[name][0]) as p, engine("consumer", *MOVED[name][1]) as d:
        p_before, d_before = ([allocation.clone() for allocation in each.memory] for each in (p, d))
        arguments, p_tables = prefill(p)
        request = d.submit(*arguments)
        run(d, until=lambda: request.is_finished() or request.request_id in d.scheduler.finished_recving_kv_req_ids)
        assert d.metric("tokens_total", "handoff") == TOKENS
        d_tables = d.block_tables(request)
        for layer in d.layers:
            for received in over_all_ranks(d, layer.name, d_tables):
                assert all(map(torch.equal, received, over_all_ranks(p, layer.name, p_tables)[0])), layer.name

        assert all(map(torch.equal, p.memory, p_before))
        erase_blocks(d, d_tables)
        d_after = [allocation.clone() for allocation in d.memory]
        for allocation, before in zip(d.memory, d_before, strict=True):
            allocation.copy_(before)
        erase_blocks(d, d_tables)
        assert all(map(torch.equal, d.memory, d_after)), "bytes outside the request's blocks changed"


@pytest.mark.parametrize("name", for_this_vllm(REFUSED))
def test_other_bytes_behind_the_same_shape_are_refused_at_the_handshake(name, log):
    *sides, message = REFUSED[name]
    with engine("producer", *sides[0]) as p, engine("consumer", *sides[1]) as d:
        before = [allocation.clone() for allocation in d.memory]
        request = d.submit(*prefill(p)[0])
        run(p, d)
        assert request.status == RequestStatus.FINISHED_ERROR and message in log.text
        assert all(map(torch.equal, d.memory, before))
        assert (p.used_blocks, d.used_blocks) == (0, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (side(ascend.fractal_310p), r"shape \(12, 32, 128, 16\) has no axis for 4 heads"),
        (side(ascend.sfa_23, 1, NZ), "enable_kv_nz is supported for plain MLA caches only"),
        (side(lambda rank: ascend.sfa_35(rank, indexer_cp_size=2)[1:]), "context parallelism .* indexer_cp_size is 2"),
    ],
    ids=["310P", "SFA with enable_kv_nz", "an indexer split by tokens"],
)
def test_the_layout_is_refused_at_start_up(arguments, message):
    with pytest.raises(Unsupported, match=message), engine("consumer", *arguments):
        pass
