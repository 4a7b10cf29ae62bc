"""SSD offload on the real Mooncake. The rig's model checks every value of KV that it reads."""

import json
import signal
import sys
from contextlib import contextmanager

import pytest

from harness.rig.fake_model import layers_of
from harness.rig.stores import serve, store_engine, store_scheduler
from harness.serving.evidence import fresh_prompt
from harness.serving.pool import PoolCommand, PoolServers, patient_config
from harness.serving.processes import Command, wait_until
from tests.support.store.pool_command import flags_for, invoke, usage_of
from vllm_ascend_kv.store.pool.inventory import read_keys

pytestmark = pytest.mark.full

B = 16
LAYERS = layers_of("full", "full", heads=8, head_size=1024)  # 1 MiB a block.
PROMPT_BLOCKS = 4
HIT = (0, PROMPT_BLOCKS * B)
OFFLOADING_MASTER = ["--enable_offload=true", "--default_kv_lease_ttl=500"]
# It has its own process: a client that has offloaded leaves memory registered with the process's transfer engine.
LENDING_ENGINE = """
import signal, sys
from harness.rig.stores import store_engine
from harness.serving.pool import patient_config
engine = store_engine(patient_config(sys.argv[1]))
print("The engine lends", flush=True)
signal.pause()
"""


def engine(master, role, **options):
    return store_engine(patient_config(master, role, **options), layers=LAYERS, num_blocks=32)


def save(writer, pool, prompt=None):
    """Save a prompt, again if the pool is full, and return it with the keys that are new."""
    prompt, before = prompt or fresh_prompt(PROMPT_BLOCKS * B + 1), keys_of(pool)

    def is_saved():
        dropped = writer.metric("dropped_tokens_total", "pool")
        serve(writer, prompt, max_tokens=1)
        return writer.metric("dropped_tokens_total", "pool") == dropped

    wait_until(is_saved)
    return prompt, sorted(keys_of(pool) - before)


def keys_of(pool):
    return {key for key in read_keys(f"http://127.0.0.1:{pool.metrics_port}") if "/1/" in key}


def push_to_disk(writer, pool, reader, keys):
    """Write other prompts until memory has none of these objects. Asking where they are renews their lease."""
    client = store_scheduler(reader)._fetcher.finder.pool.client
    for _ in range(5):
        for _ in range(6):
            save(writer, pool)
        replicas = client.batch_get_replica_desc(keys)
        assert len(keys) == len(replicas) == 8 * PROMPT_BLOCKS
        if not any(replica.is_memory_replica() for each in replicas.values() for replica in each):
            return
    pytest.fail("the objects stayed in memory")


def files_in(folder):
    return [path for path in folder.rglob("*") if path.suffix in (".bucket", ".meta")]


def test_evicted_blocks_come_back_from_the_commands_disk(tmp_path):
    stale = tmp_path / "ascend-kv/rank_0/1.bucket"
    stale.parent.mkdir(parents=True)
    stale.touch()
    (theirs := tmp_path / "1.bucket").touch()
    with (
        PoolCommand("--size", "16MiB", "--ssd", tmp_path, "--ssd-size", "256MiB") as pool,
        engine(pool.address, "producer") as writer,
        engine(pool.address, "consumer") as reader,
    ):
        assert not stale.exists()
        prompt, keys = save(writer, pool)
        push_to_disk(writer, pool, reader, keys)
        assert serve(reader, prompt) == HIT
        disk = usage_of(pool)["disk"]
        assert PROMPT_BLOCKS << 20 < disk["used_bytes"] < disk["capacity_bytes"] == 256 << 20
        assert " of 256.0 MiB used" in invoke("usage", *flags_for(pool))
        pool.process.send_signal(signal.SIGTERM)
        assert pool.process.wait(60) == 0
    assert files_in(tmp_path) == [theirs]


def test_a_lone_prompt_reaches_the_disk_without_pressure(tmp_path):
    with (
        PoolCommand("--size", "256MiB", "--ssd", tmp_path, "--ssd-size", "1GiB") as pool,
        engine(pool.address, "producer") as writer,
    ):
        save(writer, pool)
        wait_until(lambda: usage_of(pool)["disk"]["used_bytes"] > PROMPT_BLOCKS << 20)


@contextmanager
def lending_a_disk(folder, size):
    """A master of the operator's own, a lender that joins it with a disk, and two engines."""
    with PoolServers(master_flags=OFFLOADING_MASTER, started=False) as pool:
        pool.start_master()
        with (
            PoolCommand("--join", pool.address, "--size", "16MiB", "--ssd", folder, "--ssd-size", size),
            engine(pool.address, "producer") as writer,
            engine(pool.address, "consumer") as reader,
        ):
            yield pool, writer, reader


def test_a_full_disk_evicts_and_stays_within_its_size(tmp_path):
    with lending_a_disk(tmp_path, "96MiB") as (pool, writer, reader):
        oldest, _ = save(writer, pool)
        for _ in range(32):
            save(writer, pool)
            assert sum(size_of(path) for path in files_in(tmp_path)) <= 96 << 20
        prompt, keys = save(writer, pool)
        push_to_disk(writer, pool, reader, keys)
        assert [serve(reader, each) for each in (prompt, oldest)] == [HIT, (0, 0)]


def size_of(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:  # It has just been evicted.
        return 0


@pytest.mark.parametrize("fault", ["damaged", "deleted", "cleared"])
def test_a_fault_of_the_disk_is_a_miss_and_the_prompt_is_stored_again(tmp_path, fault):
    with lending_a_disk(tmp_path, "256MiB") as (pool, writer, reader):
        prompt, keys = save(writer, pool)
        push_to_disk(writer, pool, reader, keys)
        for path in tmp_path.rglob("*.bucket"):
            if fault == "damaged":
                with path.open("r+b") as file:
                    file.write(bytes(path.stat().st_size))
            elif fault == "deleted":
                path.unlink()
        if fault == "cleared":
            assert "keeps the copies on disk" in invoke("clear", "--all", *flags_for(pool))
        assert serve(reader, prompt) == (0, 0)

        def hits():
            save(writer, pool, prompt)
            reader.scheduler.connector.reset_cache()
            return serve(reader, prompt) == HIT

        wait_until(hits, 30)
        prompt, keys = save(writer, pool)  # The disk is still of use.
        push_to_disk(writer, pool, reader, keys)
        assert serve(reader, prompt) == HIT


def test_a_worker_offloads_as_mooncake_json_says(tmp_path):
    offload = {"enable_ssd_offload": True, "ssd_offload_path": str(tmp_path), "ssd_offload_size": "256MiB"}
    (settings := tmp_path / "mooncake.json").write_text(json.dumps({"global_segment_size": "16MiB", **offload}))
    with PoolServers(master_flags=OFFLOADING_MASTER, started=False) as pool:
        pool.start_master()
        with (
            Command(
                sys.executable, "-c", LENDING_ENGINE, pool.address, env={"MOONCAKE_CONFIG_PATH": str(settings)}
            ) as lender,
            engine(pool.address, "producer") as writer,
            engine(pool.address, "consumer") as reader,
        ):
            lender.wait_for_output("The engine lends")
            prompt, keys = save(writer, pool)
            push_to_disk(writer, pool, reader, keys)
            assert serve(reader, prompt) == HIT
            assert files_in(tmp_path / "rank_0")


def test_a_master_without_offload_is_named(tmp_path):
    with PoolServers("16MB") as pool:
        flags = "--join", pool.address, "--size", "16MiB", "--ssd", str(tmp_path), "--ssd-size", "1GiB"
        with Command(sys.executable, "-m", "vllm_ascend_kv.cli", "pool", *flags) as lender:
            lender.wait_for_output("needs --enable_offload=true")
