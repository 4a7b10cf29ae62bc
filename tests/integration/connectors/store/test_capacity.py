"""Ranks that hold the same KV keep one copy of it, and a hit that outgrows the host tier is shortened."""

import os
import tempfile
import threading
from pathlib import Path

import pytest

from harness.rig.engine import expected_output, run
from harness.rig.fake_model import layers_of
from harness.rig.stores import serve, settle, store_engine, store_scheduler
from harness.serving.evidence import fresh_prompt
from harness.serving.pool import PoolServers, store_config
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.store.host import HostTier
from vllm_ascend_kv.store.shared_memory import SharedMemory

pytestmark = pytest.mark.both_vllms
B = 16
MLA = layers_of("mla", "mla")
BLOCK_BYTES = 2 * B * 80 * 2


@pytest.fixture(scope="module")
def pool():
    with PoolServers() as servers:
        yield servers


@pytest.fixture(autouse=True)
def own_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def capacity(engine):
    return store_scheduler(engine)._tier.index.capacity


@pytest.mark.parametrize(
    ("settings", "blocks"),
    [
        pytest.param({"tp": 4}, 16, id="TP 4"),
        pytest.param({"tp": 2, "partition": (1, 1)}, 16, id="TP 2 and PP 2"),
        pytest.param({"tp": 4, "layers": layers_of("full", "full", heads=2, head_size=40)}, 8, id="two heads at TP 4"),
        pytest.param({"tp": 4, "dcp": 2}, 8, id="DCP 2 of TP 4", marks=pytest.mark.full),
    ],
)
def test_the_workers_memories_add_up(settings, blocks, tmp_path):
    with store_engine(store_config(host_size=4 * BLOCK_BYTES), **{"layers": MLA, **settings}) as engine:
        tokens = blocks * B * settings.get("dcp", 1)
        serve(engine, prompt := fresh_prompt(tokens + 1))
        assert (capacity(engine), serve(engine, prompt)) == (blocks, (tokens, 0))
        assert not list(tmp_path.glob("ascend-kv-*"))


def test_each_object_is_written_and_read_once(pool):
    with (
        store_engine(pool.config(), layers=MLA, tp=4) as writer,
        store_engine(pool.config(), layers=MLA, tp=2) as reader,
    ):
        serve(writer, prompt := fresh_prompt(9 * B + 1))
        assert serve(reader, prompt) == (0, 9 * B)
        assert writer.metric("pool_written_bytes_total") == reader.metric("bytes_total", "pool") == 9 * BLOCK_BYTES


def test_no_rank_loads_a_slot_before_its_writer_has_filled_it(monkeypatch):
    save, gate = HostTier.save, threading.Event()
    monkeypatch.setattr(HostTier, "save", lambda tier, *rest: (tier.memory.rank and gate.wait(60), save(tier, *rest)))
    with store_engine(store_config(host_size="1MiB"), layers=MLA, tp=2) as engine:
        first = engine.submit(prompt := fresh_prompt(4 * B + 1))
        run(engine, until=first.is_finished)
        second = engine.submit(prompt)
        for _ in range(5):
            engine.step()
        assert not second.num_computed_tokens
        gate.set()
        settle(engine)
        assert (list(second.output_token_ids), engine.metric("tokens_total", "host")) == (
            expected_output(prompt),
            4 * B,
        )


def test_ranks_stay_apart_if_they_are_told_to_or_cannot_pin(monkeypatch, log):
    def blocks(**options):
        with store_engine(store_config(host_size=4 * BLOCK_BYTES, **options), layers=MLA, tp=2) as engine:
            serve(engine, prompt := fresh_prompt(3 * B + 1))
            assert serve(engine, prompt) == (3 * B, 0)
            return capacity(engine)

    assert blocks(share_host_tier=False) == 4
    monkeypatch.setattr(Device, "why_no_pinning", lambda _: "the driver refuses")
    assert (blocks(), blocks(share_host_tier=True)) == (4, 8)
    assert "own copy of the KV in the host tier: the driver refuses" in log.text


def test_a_link_to_another_file_is_not_followed(tmp_path):
    first = SharedMemory("name", 0, 4096)
    (link,) = Path(tmp_path).glob("ascend-kv-*")
    (other := tmp_path / "other").write_bytes(b"kept")
    link.unlink()
    link.symlink_to(other)
    files = os.listdir("/proc/self/fd")
    with pytest.raises(OSError, match="leads to another file"):
        SharedMemory("name", 1, 4096)
    assert (other.read_bytes(), first.ranks(), os.listdir("/proc/self/fd")) == (b"kept", [0], files)
    first.close()


def test_a_hit_larger_than_the_tier_is_shortened_counted_and_logged_once(pool, log):
    small = pool.config(host_size=6 * BLOCK_BYTES)
    with store_engine(pool.config(), layers=MLA) as writer, store_engine(small, layers=MLA) as reader:
        for count in (1, 2):
            serve(writer, prompt := fresh_prompt(20 * B + 1))
            assert (serve(reader, prompt), reader.metric("shortened_hits_total")) == ((0, 6 * B), count)
        (warning,) = {record for record in log.records if "'host_size'" in record.getMessage()}
        assert f"{20 * B} tokens in the KV pool was cut to {6 * B}" in warning.getMessage()
