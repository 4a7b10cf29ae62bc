"""vllm-ascend's cache layouts go through the host tier and the pool byte for byte, also between unequal parallelism."""

from functools import partial

import pytest

from harness.rig.engine import run
from harness.rig.stores import settle, store_scheduler
from harness.serving.evidence import fresh_prompt
from harness.serving.pool import PoolServers, store_config
from tests.integration.connectors.handoff import test_ascend_layouts, test_converted_layouts
from tests.support.ascend import converted_layouts as converted
from tests.support.ascend import layouts as ascend
from tests.support.ascend.layout_rig import TOKENS, alike, assert_same_kv, engine, for_this_vllm, resharded
from tests.support.ascend.layouts import N
from tests.support.npu.rig import rig_on
from tests.support.store.mooncake_ascend_store import ascend_host
from vllm_ascend_kv.store import loading

pytestmark = pytest.mark.both_vllms

# The pool's keys tell these writers from their readers.
NOT_SHARED = (
    *("fused MLA from", "fused MLA to", "interleaves of", "C8 GQA", "23 FA-quant", "35 FA-quant,"),
    "an indexer split by TP rank, from",  # Its tokens are in another cache group.
    "KDA, TP 2 with PCP to TP 2 with drafts",  # A snapshot has the drafts' rows.
)
HANDED_OFF = test_ascend_layouts.MOVED | test_converted_layouts.MOVED
STORED = {name: sides for name, sides in HANDED_OFF.items() if not any(word in name for word in NOT_SHARED)} | {
    "23 MLA, DCP token by token": alike(converted.sharded_mla, 2, dcp=2, interleave=1),
    "23 GQA, DCP token by token": alike(converted.sharded_gqa, 4, dcp=2, interleave=1),
    "23 SFA, DCP token by token": alike(converted.sharded_sfa, 2, dcp=2, interleave=1),
    "35 an indexer split by TP rank": alike(converted.indexer_split_by_tp, 2),
    "35 KDA, TP 2 to 1": resharded(test_converted_layouts.kda, drafts=3),
    "23 compressed": alike(partial(ascend.compressed, ratios=(2, 4))),
    "23 compressed, overlapping on A5": alike(partial(ascend.compressed, ratios=(2, 4)), a5=True),
    "35 compressed": resharded(partial(ascend.compressed, ratios=(2, 4)), unified=True),
}
SNAPSHOTS = {"GDN beside": 4 * N, "Qwen4": 2 * N, "GDN": N, "KDA": N, "Mamba2": N}  # By a word of the name.
QUICK = (
    *("35 HND from NHD", "23 SFA, C8 indexer", "23 Mamba2 with one group, TP 1 to 2", "23 SFA, DCP 2 to 4"),
    "23 MLA, DCP token by token",
)


@pytest.fixture(scope="module")
def pool():
    with PoolServers("1GB") as servers:
        yield servers


def alignment(rig):
    return store_scheduler(rig)._policies[0].alignment


EACH_LAYOUT = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in for_this_vllm(STORED)]
)


@EACH_LAYOUT
def test_the_layout_is_stored_byte_for_byte(pool, name):
    assert_stored(name, partial(pool.config, host_size="256MiB"))


@pytest.mark.emulated
@EACH_LAYOUT
def test_on_an_npu_it_is_loaded_through_the_buffers_byte_for_byte(monkeypatch, name):
    monkeypatch.setattr(loading, "TASKS_PER_GATHER", -1000)
    monkeypatch.setattr(loading, "MAX_PIECE_BLOCKS", 3)
    with ascend_host("A2", {"HCCL_INTRA_ROCE_ENABLE": "1"}) as (host, device), rig_on(device) as copy_back:
        options = {"host_size": "256MiB", "segment_size": "1GiB", "lookup_seconds": 20, "fetch_seconds": 20}
        assert_stored(name, partial(store_config, master=host.master, **options), copy_back)


def assert_stored(name, config, copy_back=lambda: None):
    snapshots = next((tokens for word, tokens in SNAPSHOTS.items() if word in name), 0)
    settings = {"config": config, "snapshots": snapshots}
    writing, reading = STORED[name]
    with engine("producer", **writing, **settings) as writer, engine("consumer", **reading, **settings) as reader:
        request = writer.submit(prompt := fresh_prompt(TOKENS + 1), max_tokens=1)
        run(writer, until=request.is_finished)
        written = writer.block_tables(request)
        settle(writer)
        hit = TOKENS - TOKENS % alignment(writer)
        hit -= hit % alignment(reader)
        request = reader.submit(prompt[: hit + 1])  # An engine with an NZ cache can compute no more than that.
        run(reader, until=lambda: request.num_computed_tokens > hit)
        assert reader.metric("tokens_total", "pool") == hit > 0
        read = {name: table for name, table in reader.block_tables(request).items() if "ring" not in name}
        copy_back()
        assert_same_kv(writer, written, reader, read, hit)
