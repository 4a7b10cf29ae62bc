import itertools
import json
import shlex

import pytest
from typer.testing import CliRunner

from vllm_ascend_kv.cli import app
from vllm_ascend_kv.launch import deployment
from vllm_ascend_kv.launch.deployment import Deployment

DEVICES = "ASCEND_RT_VISIBLE_DEVICES"


@pytest.fixture
def up(monkeypatch):
    monkeypatch.setattr(deployment, "available_npus", lambda: [str(index) for index in range(8, 16)])
    return lambda arguments: CliRunner().invoke(app, ["up", "--dry-run", *shlex.split(arguments)])


def kv_config(command):
    return json.loads(command[command.index("--kv-transfer-config") + 1])


def test_each_engine_gets_its_own_devices_role_and_flags(up):
    given = json.dumps({"kv_connector": "AscendKVPullConnector", "kv_load_failure_policy": "recompute"})
    result = up(
        f"org/model --prefill 2 -tp 2 --seed=1 --served-model-name a_b --kv_transfer_config '{given}' --port 81 "
        """--decode-flags '--tensor_parallel_size=1 -dp 3 --hf-overrides.rope_theta 5 -O3'"""
    )
    assert result.exit_code == 0, result.output
    *engines, proxy = map(shlex.split, result.stdout.splitlines())
    assert [engine[0] for engine in engines] == [f"{DEVICES}={ids}" for ids in ("8,9", "10,11", "12,13,14")]
    roles = ["kv_producer", "kv_producer", "kv_consumer"]
    assert [kv_config(engine) for engine in engines] == [{**json.loads(given), "kv_role": role} for role in roles]
    assert all("-tp 2 --seed=1 --served-model-name a_b" in shlex.join(engine) for engine in engines)
    assert "--hf-overrides.rope_theta 5 -O3" in shlex.join(engines[2]) and "-O3" not in engines[0]
    urls = [f"http://127.0.0.1:{engine[engine.index('--port') + 1]}" for engine in engines]
    assert len(set(urls)) == 3
    assert proxy[-8:] == ["--port", "81", "--prefill", urls[0], "--prefill", urls[1], "--decode", urls[2]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m -tp 4 --decode 2", "need 12 NPUs, but there are 8"),
        ("m -tp two", "-tp"),
        ("m -tp 0", "at least 1"),
        ("m --kv-transfer-config {", "--kv-transfer-config"),
        ("m --kv-transfer-config []", "JSON object"),
        ("m --kv-transfer-config.kv_role x", "one JSON object"),
        ("m --pool --store-options []", "JSON object"),
        ("m --pool-size 1GiB", "need --pool"),
        ("m --drain-seconds inf", "finite"),
        ("--seed 1 m", "must come before"),
        ("""m --decode-flags '"'""", "quotation"),
    ],
)
def test_a_bad_deployment_is_refused_with_the_cause(up, arguments, message):
    result = up(arguments)
    assert result.exit_code != 0 and message in result.output


def test_the_proxy_and_the_engines_get_the_time_to_drain(up):
    *engines, proxy = up("m --drain-seconds 120.5").stdout.splitlines()
    assert "--drain-seconds 120.5" in proxy
    assert [("--shutdown-timeout 121" in engine, "--drain-seconds" in engine) for engine in engines] == [
        (True, False)
    ] * 2
    services = Deployment("m", [[]], [[]], 80, drain_seconds=120.5).services(itertools.count(1).__next__)
    assert all(service.stop_seconds > 121 for service in services)


def test_on_ascend_the_pool_lends_through_an_npu():
    pool, *_ = Deployment("m", [[]], [[]], 80, pool_size="1GiB", npus=["4", "5"]).services(itertools.count(1).__next__)
    assert pool.command[-2:] == ["--device", "0"]


def test_with_a_pool_the_handoff_comes_first_and_the_store_knows_the_master():
    pool, prefill, decode, _ = Deployment("m", [[]], [[]], 80, pool_size="1GiB").services(itertools.count(1).__next__)
    assert pool.command[-5:] == ["pool", "--port", "1", "--size", "1GiB"]
    for engine in (prefill, decode):
        handoff, store = kv_config(engine.command)["kv_connector_extra_config"]["connectors"]
        assert handoff["kv_connector"] == "AscendKVLayerwiseConnector"
        assert store["kv_connector_extra_config"] == {"master": "127.0.0.1:1"}
        assert engine.env["ASCEND_KV_CPU"]
