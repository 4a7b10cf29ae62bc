"""Real engines that reuse KV from host memory and from the pool of `ascend-kv pool`."""

import json
import subprocess
import sys

import pytest

from harness.serving.engines import Engine, assert_same_answer, complete, free_port, random_prompt, start_all
from harness.serving.evidence import assert_drained, eventually, fresh_prompt, handoff_config
from harness.serving.pool import store_config
from harness.serving.processes import Command
from harness.serving.proxy import Proxy
from tests.support.marks import FULL_ON_OLD_VLLM

pytestmark = FULL_ON_OLD_VLLM
B = 16
COMMAND = (sys.executable, "-m", "vllm_ascend_kv.cli", "pool")
PATIENT = {"lookup_seconds": 20, "fetch_seconds": 20}
NO_LOCAL_HITS = ("--no-enable-prefix-caching", "--max-num-batched-tokens", 64)
TINY_CACHE = ("--num-gpu-blocks-override", 17, "--max-model-len", 256, *NO_LOCAL_HITS)
CROWD = [random_prompt(length, seed=length) for length in (33, 40, 47, 48, 64)]


@pytest.fixture(scope="module")
def master():
    port = free_port()
    with Command(*COMMAND, "--port", str(port), "--size", "256 MiB") as command:
        command.wait_for_output("The pool is ready")
        yield f"127.0.0.1:{port}"


@pytest.fixture(scope="module")
def engines(master, tmp_path_factory):
    """The second is set up as for vllm-ascend, in another layout. Neither has PYTHONHASHSEED (S7)."""
    settings = tmp_path_factory.mktemp("store") / "mooncake.json"
    settings.write_text(
        json.dumps({"master_server_address": master, "protocol": "ascend", "global_segment_size": "32MB"})
    )
    old = store_config(connector="AscendStoreConnector", use_layerwise=True, lookup_rpc_port="0", **PATIENT)
    reference, first, second = start_all(
        Engine("gqa"),
        Engine("gqa", store_config(master=master, **PATIENT), *TINY_CACHE),
        Engine(
            "gqa",
            old | {"kv_connector_module_path": "vllm_ascend_kv"},
            *TINY_CACHE,
            layout="split",
            env={"MOONCAKE_CONFIG_PATH": settings},
        ),
    )
    with reference, first, second:
        yield reference, first, second


def assert_loads(engine, reference, prompt, host=0, pool=0):
    def loaded():
        return [engine.metric("ascend_kv_tokens_total", path=path) for path in ("host", "pool")]

    before = loaded()
    assert_same_answer(complete(engine.url, prompt), complete(reference.url, prompt))
    assert [now - earlier for now, earlier in zip(loaded(), before, strict=True)] == [host, pool]
    assert_drained(engine)


def share(engine, reference, prompt):
    """Compute the prompt, and wait until the pool has it. An idle vLLM 0.23 updates no metric."""
    wanted = engine.metric("ascend_kv_saved_tokens_total", path="pool") + len(prompt) // B * B
    assert_loads(engine, reference, prompt)
    eventually(
        lambda: complete(engine.url, [5]) and engine.metric("ascend_kv_saved_tokens_total", path="pool") >= wanted
    )


def assert_restores(url, engine, reference):
    for sampling in ({"max_tokens": 60}, {"max_tokens": 60, "temperature": 1, "seed": 3}):
        assert_same_answer(complete(url, CROWD, **sampling), complete(reference.url, CROWD, **sampling))
    preemptions = engine.metric("vllm:num_preemptions_total")
    assert engine.metric("ascend_kv_restored_tokens_total") > 0
    assert engine.metric("ascend_kv_recomputed_tokens_total") <= preemptions * B
    assert_drained(engine)


@pytest.mark.both_vllms
def test_hits_and_restores(engines):
    reference, first, second = engines
    for writer, reader in ((first, second), (second, first)):
        prompt = fresh_prompt(9 * B)
        share(writer, reference, prompt[: 6 * B + 3])
        assert_loads(reader, reference, prompt, pool=6 * B)
        assert_loads(reader, reference, prompt, host=9 * B - 1)
    assert_restores(first.url, first, reference)


@pytest.mark.full
def test_restores_layer_by_layer(engines):
    reference, _, layerwise = engines
    assert_restores(layerwise.url, layerwise, reference)


def test_usage_shows_a_models_entries_and_clear_removes_them(engines, master):
    def run(*arguments):
        return subprocess.run([*COMMAND, *arguments, "--master", master], capture_output=True, text=True, check=True)

    reference, first, second = engines
    share(first, reference, prompt := fresh_prompt(3 * B + 1))
    usage = run("usage").stdout
    assert "of 256.0 MiB used" in usage and "of 32.0 MiB used" in usage
    line, _, names = usage.splitlines()[-1].partition(", served as ")
    assert names == first.model
    _, model, objects, _ = line.split()
    assert run("clear", first.model).stdout == f"Removed {objects} objects of model {model.rstrip(':')}.\n"
    assert_loads(second, reference, prompt)


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("gqa", ("--tensor-parallel-size", 2)),
        ("gqa", ("--pipeline-parallel-size", 2)),
        ("mla", ("--tensor-parallel-size", 2)),
        ("sliding", ()),
    ],
    ids=str,
)
def test_other_parallelism_and_models(master, model, flags):
    config = store_config(master=master, **PATIENT)
    reference, first, second = start_all(
        Engine(model),
        Engine(model, config, *NO_LOCAL_HITS, *flags, env={"PYTHONHASHSEED": 1}),
        Engine(model, config, *NO_LOCAL_HITS),
    )
    with reference, first, second:
        for writer, reader in ((first, second), (second, first)):
            share(writer, reference, prompt := fresh_prompt(6 * B))
            assert_loads(reader, reference, prompt, pool=6 * B - 1)
            assert_loads(writer, reference, prompt, host=6 * B - 1)


@pytest.mark.full
def test_a_decode_engine_restores_beside_its_handoff(engines):
    children = {"connectors": [store_config("consumer"), handoff_config("consumer")]}
    both = {"kv_connector": "MultiConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": children}
    p, d = start_all(Engine("gqa", handoff_config("producer")), Engine("gqa", both, *TINY_CACHE))
    with p, d, Proxy([p.url], [d.url]) as proxy:
        assert_restores(proxy.url, d, engines[0])
        assert d.metric("ascend_kv_tokens_total", path="handoff") > 0
        assert_drained(p)
