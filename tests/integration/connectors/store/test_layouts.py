"""vllm-ascend's cache layouts go through the host tier and the pool byte for byte, also between unequal TP."""

from functools import partial

import pytest

from harness.rig.engine import run
from harness.rig.stores import settle
from harness.serving.evidence import fresh_prompt
from harness.serving.pool import PoolServers, store_config
from tests.integration.connectors.handoff.test_ascend_layouts import MOVED
from tests.support.ascend.layout_rig import TOKENS, assert_same_kv, engine, for_this_vllm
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
        for name in for_this_vllm(MOVED)
        if not any(word in name for word in REFUSED)
    ],
)
def test_the_layout_is_stored_byte_for_byte(pool, name):
    writing, reading = ({**side, "config": partial(pool.config, host_size="512MiB")} for side in MOVED[name])
    with engine("producer", **writing) as writer, engine("consumer", **reading) as reader:
        request = writer.submit(prompt := fresh_prompt(TOKENS + 1), max_tokens=1)
        run(writer, until=request.is_finished)
        written = writer.block_tables(request)
        settle(writer)
        request = reader.submit(prompt)
        run(reader, until=lambda: request.num_computed_tokens > TOKENS)
        assert reader.metric("tokens_total", "pool") == TOKENS
        assert_same_kv(writer, written, reader, reader.block_tables(request))


def test_compressed_caches_are_refused_by_name():
    with (
        pytest.raises(Unsupported, match="DeepSeek V4"),
        engine("both", **MOVED["23 compressed"][0], config=store_config),
    ):
        pass
