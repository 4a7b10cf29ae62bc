"""vllm-ascend's cache layouts go through the host tier and the pool byte for byte, also between unequal TP."""

import pytest
import torch

from harness.rig.engine import IS_OLD_VLLM, run
from harness.rig.stores import settle
from harness.serving.evidence import fresh_prompt
from harness.serving.pool import PoolServers, store_config
from tests.integration.connectors.handoff import test_ascend_layouts as layouts
from vllm_ascend_kv.memory.layout import Unsupported

# Refused, or not shared: the pool's keys tell a fused MLA tensor from a pair.
REFUSED = ("GDN", "enable_kv_nz", "compressed", "fused MLA from", "fused MLA to")
QUICK = ("35 HND from NHD", "23 SFA, C8 indexer")


@pytest.fixture(scope="module")
def pool():
    with PoolServers("1GB") as servers:
        yield servers


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.full)
        for name in layouts.for_this_vllm(layouts.MOVED)
        if not any(word in name for word in REFUSED) and not (IS_OLD_VLLM and name in layouts.REFUSED_BY_OLD_VLLM)
    ],
)
def test_the_layout_is_stored_byte_for_byte(pool, name, monkeypatch):
    monkeypatch.setattr(layouts, "handoff_config", lambda role: pool.config(role, host_size="512MiB"))
    writing, reading = layouts.MOVED[name]
    with layouts.engine("producer", *writing) as writer, layouts.engine("consumer", *reading) as reader:
        request = writer.submit(prompt := fresh_prompt(layouts.TOKENS + 1), max_tokens=1)
        run(writer, until=request.is_finished)
        written = writer.block_tables(request)
        settle(writer)
        request = reader.submit(prompt)
        run(reader, until=lambda: request.num_computed_tokens > layouts.TOKENS)
        assert reader.metric("tokens_total", "pool") == layouts.TOKENS
        for layer in reader.layers:
            expected = layouts.over_all_ranks(writer, layer.name, written)[0]
            for loaded in layouts.over_all_ranks(reader, layer.name, reader.block_tables(request)):
                assert all(map(torch.equal, loaded, expected)), layer.name


def test_compressed_caches_are_refused_by_name(monkeypatch):
    monkeypatch.setattr(layouts, "handoff_config", store_config)
    with pytest.raises(Unsupported, match="DeepSeek V4"), layouts.engine("both", *layouts.MOVED["23 compressed"][0]):
        pass
