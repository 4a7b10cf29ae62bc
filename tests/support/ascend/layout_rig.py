"""Hands off between `RigEngine`s whose caches are those of `layouts.py`, and compares the bytes rank by rank."""

import contextlib
import random
from dataclasses import replace
from functools import partial

import torch

from harness.rig.engine import IS_OLD_VLLM, RequestStatus, RigEngine, drafting, run
from harness.rig.handoffs import PREFILL, both_at_once
from harness.serving.engines import random_prompt
from harness.serving.evidence import handoff_config
from tests.support.ascend.layouts import N, Rank
from vllm_ascend_kv.memory.layout import NULL_BLOCK

TOKENS = 5 * N  # That D loads.


def side(build, tp=1, additional_config=None, dcp=1, pcp=1, interleave=N, options=None, cache_config=None, **arguments):
    """One engine's settings. `arguments` go to `build`, and `options` to the connector."""
    settings = {"tp": tp, "dcp": dcp, "pcp": pcp, "interleave": interleave, "options": options or {}}
    settings |= {"additional_config": additional_config or {}, "cache_config": cache_config or {}}
    return {"build": partial(build, **arguments), **settings}


def resharded(build, **arguments):
    return side(build, 2, **arguments), side(build, 1, **arguments)


def alike(build, tp=1, **arguments):
    return side(build, tp, **arguments), side(build, tp, **arguments)


def for_this_vllm(cases):
    """A case's name begins with the releases that have it."""
    return [name for name in cases if name.startswith("23") or not IS_OLD_VLLM]


@contextlib.contextmanager
def engine(
    role, build, tp, dcp, pcp, interleave, options, additional_config, cache_config, config=handoff_config, snapshots=0
):
    """With `snapshots`, a recurrent state is kept every so many tokens."""
    ranks = [
        Rank(tp, index, seed=role == "producer", dcp=dcp, pcp=pcp, pcp_index=pcp_index, interleave=interleave)
        for pcp_index in range(pcp)
        for index in range(tp)
    ]
    entries = [{entry.layer.name: entry for entry in build(rank)} for rank in ranks]
    for entry in entries[0].values() if snapshots else ():
        if entry.layer.kind == "state":
            entry.spec = replace(
                entry.spec, block_size=snapshots, **({"mamba_cache_mode": "align"} if IS_OLD_VLLM else {})
            )
    caches = ({name: (e.cache, []) for e in each.values() for name in (e.layer.name, *e.aliases)} for each in entries)

    def configure(vllm_config):
        vllm_config.additional_config = additional_config
        vars(vllm_config.cache_config).update(cache_config)
        vllm_config.compilation_config.static_forward_context = {name: e.module for name, e in entries[0].items()}
        if any(getattr(entry.module, "is_draft_layer", False) for entry in entries[0].values()):
            drafting(vllm_config)

    with RigEngine(
        config(role, **options),
        layers=tuple(entry.layer for entry in entries[0].values()),
        tp=tp,
        dcp=dcp,
        pcp=pcp,
        interleave=interleave,
        block_size=N,
        num_blocks=ranks[0].blocks,
        prefix_caching=bool(snapshots),
        max_batched_tokens=snapshots or 96,
        allocate=lambda *_: next(caches),
        spec_of=lambda layer, *_: entries[0][layer.name].spec,
        configure=configure,
    ) as rig:
        pool = rig.scheduler.kv_cache_manager.block_pool
        blocks = pool.get_new_blocks(pool.get_num_free_blocks())
        pool.free_blocks(random.Random(role).sample(blocks, len(blocks)))
        rig.entries, rig.memory = entries, [allocation for rank in ranks for allocation in rank.allocations]
        yield rig


@contextlib.contextmanager
def pair(on_p, on_d):
    with engine("producer", **on_p) as p, engine("consumer", **on_d) as d:
        yield p, d


def prefill(p):
    """Returns the arguments of D's request, and P's block tables."""
    request = p.submit(prompt := random_prompt(TOKENS + 1, random.getrandbits(32)), PREFILL, max_tokens=1)
    run(p, until=request.is_finished)
    return (prompt, p.returned_params[request.request_id]), p.block_tables(request)


def _held(entry, index, table, block_size, tokens):
    """What one rank holds of one tensor and the next token depends on: {head: (rows, [rows, bytes])}."""
    view, share = entry.logical_views[index].view(torch.uint8), entry.share(index)
    if entry.layer.kind in ("state", "ring"):
        rows, slots = (
            torch.tensor([0]),
            torch.tensor([table[(tokens - 1) // block_size if entry.layer.kind == "state" else 0]]),
        )
    else:
        first = tokens - entry.layer.window + 1 if entry.layer.kind == "window" else 0
        rows, per_block = torch.arange(first, tokens // entry.tokens_per_row), block_size // entry.tokens_per_row
        rows = rows[rows // share.interleave % share.shards == share.shard]
        within = rows % per_block
        within = within // (share.interleave * share.shards) * share.interleave + within % share.interleave
        slots = torch.tensor(table)[rows // per_block] * (per_block // share.shards) + within
    values = view[slots // view.shape[1], slots % view.shape[1]].flatten(2)
    return {share.first_head + head: (rows, values[:, head]) for head in range(values.shape[1])}


def assert_same_kv(p, p_tables, d, d_tables, tokens=TOKENS):
    for name in d_tables:
        for index in range(len(d.entries[0][name].logical_views)):
            sent = {}
            for entries in p.entries:
                for head, (rows, values) in _held(entries[name], index, *p_tables[name], tokens).items():
                    sent.setdefault(head, values.new_zeros(TOKENS, values.shape[1]))[rows] = values
            for entries in d.entries:
                for head, (rows, values) in _held(entries[name], index, *d_tables[name], tokens).items():
                    expected = entries[name].converted(index, head, sent[head][rows])
                    assert torch.equal(values, expected), f"tensor {index} of {name}, head {head}"


def _erase_blocks(rig, tables):
    for entries in rig.entries:
        for name, (table, _) in tables.items():
            for tensor in entries[name].tensors:
                split = len(tensor) // rig.config.cache_config.num_gpu_blocks
                for block in set(table) - {NULL_BLOCK}:
                    tensor.view(torch.uint8)[block * split : (block + 1) * split] = 0


@contextlib.contextmanager
def writing_only_to(p, d, d_tables):
    """No byte changes on P, nor on D outside the tables that the caller has put in `d_tables` by the end."""
    p_before, d_before = ([allocation.clone() for allocation in each.memory] for each in (p, d))
    yield
    assert all(map(torch.equal, p.memory, p_before))
    _erase_blocks(d, d_tables)
    d_after = [allocation.clone() for allocation in d.memory]
    for allocation, before in zip(d.memory, d_before, strict=True):
        allocation.copy_(before)
    _erase_blocks(d, d_tables)
    assert all(map(torch.equal, d.memory, d_after)), "bytes outside the request's blocks changed"


def assert_moves(p, d):
    d_tables, before = {}, d.metric("tokens_total", "handoff")
    with writing_only_to(p, d, d_tables):
        arguments, p_tables = prefill(p)
        request = d.submit(*arguments)
        run(d, until=lambda: request.is_finished() or request.request_id in d.scheduler.finished_recving_kv_req_ids)
        assert d.metric("tokens_total", "handoff") - before == TOKENS
        d_tables |= d.block_tables(request)
        assert_same_kv(p, p_tables, d, d_tables)


def assert_survives_a_fault_in_mid_transfer(p, d):
    """P gives the request up when D has read part of it. D's request fails without a token, and nothing leaks."""
    d_tables, before = {}, [allocation.clone() for allocation in d.memory]
    with writing_only_to(p, d, d_tables):
        on_p, on_d = both_at_once(p, d, random_prompt(TOKENS + 1))
        for _ in range(6):
            p.step()
        run(d, until=lambda: not all(map(torch.equal, d.memory, before)))
        d_tables |= d.block_tables(on_d)
        p.abort(on_p)
        run(p, d)
    assert (on_d.status, list(on_d.output_token_ids)) == (RequestStatus.FINISHED_ERROR, [])
    assert (p.used_blocks, d.used_blocks) == (0, 0)


def assert_refused(p, d, message, log):
    before = [allocation.clone() for allocation in d.memory]
    request = d.submit(*prefill(p)[0])
    run(p, d)
    assert request.status == RequestStatus.FINISHED_ERROR and message in log.text
    assert all(map(torch.equal, d.memory, before))
    assert (p.used_blocks, d.used_blocks) == (0, 0)
