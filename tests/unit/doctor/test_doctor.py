import json
import socket
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from harness.serving.pool import PoolServers
from vllm_ascend_kv.cli import app
from vllm_ascend_kv.doctor import installation, report
from vllm_ascend_kv.doctor.configuration import Configuration
from vllm_ascend_kv.doctor.ports import check_ports
from vllm_ascend_kv.doctor.scheduler import check_scheduler
from vllm_ascend_kv.options.connectors import HandoffOptions

CONTAINER = {
    "vllm": "0.35.0+empty",
    "vllm-ascend": "0.35.0rc1",
    "torch": "2.13.0+cpu",
    "torch-npu": "2.13.0.post1",
    "CANN": "9.2.1",
    "mooncake-transfer-engine-npu": "0.3.13.post1",
}
LAYERWISE, STORE = "AscendKVLayerwiseConnector", "AscendKVStoreConnector"


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("VLLM_PLUGINS", "VLLM_HOST_IP", "MOONCAKE_CONFIG_PATH", "MOONCAKE_MASTER"):
        monkeypatch.delenv(name, raising=False)


def complaints(findings):
    """One line for each warning and problem, all of which must have a remedy."""
    found = [finding for finding in findings if finding.status in ("warning", "problem")]
    assert all(finding.remedy for finding in found)
    return [f"{finding.status}: {finding.summary} {finding.remedy}" for finding in found]


def assert_one(findings, status, text):
    (line,) = complaints(findings)
    assert line.startswith(status)
    assert text in line


def connector(name=LAYERWISE, **options):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": options}


def examine(config, has_vllm_ascend=False):
    return Configuration(config if isinstance(config, str) else json.dumps(config), has_vllm_ascend)


def test_a_sound_container_draws_no_complaint():
    assert complaints(installation.check_versions(CONTAINER, has_npus=True)) == []
    as_shipped = {**CONTAINER, "mooncake-transfer-engine-npu": "0.3.11.post1"}
    assert complaints(installation.check_versions(as_shipped, has_npus=True)) == []


def test_the_ascend_extra_leaves_vllm_ascend_to_its_own_guide():
    """PyPI lacks what the supported releases pin, so pip would fall back to an older one."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["ascend"] == ["mooncake-transfer-engine-npu>=0.3.11.post1"]
    assert "[ascend]" not in str(complaints(installation.check_versions({}, has_npus=True)))


@pytest.mark.parametrize(
    ("changes", "status", "text"),
    [
        ({"vllm-ascend": None}, "problem", "vllm-ascend is not installed"),
        ({"vllm-ascend": "0.23.0"}, "problem", "0.23.0 is not made for vllm 0.35.0"),
        ({"vllm": "0.30.1", "vllm-ascend": "0.30.0"}, "warning", "Use vLLM 0.23 or 0.35"),
        ({"torch": "2.10.0"}, "problem", "not made for torch 2.10.0"),
        ({"CANN": None}, "warning", "set_env.sh"),
        ({"mooncake-transfer-engine-npu": None}, "warning", "pip install mooncake-transfer-engine-npu"),
        ({"mooncake-transfer-engine-npu": "0.3.9"}, "warning", "0.3.9 is untested"),
        ({"mooncake-transfer-engine": "0.3.13"}, "problem", "overwrite each other"),
        ({"mooncake-transfer-engine-npu": None, "mooncake-transfer-engine": "0.3.13"}, "problem", "reach NPU memory"),
    ],
)
def test_a_wrong_version_is_named(changes, status, text):
    versions = {name: version for name, version in {**CONTAINER, **changes}.items() if version}
    assert_one(installation.check_versions(versions, has_npus=True), status, text)


def test_a_filtered_plugin_is_noticed(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "ascend,ascend_kv_connector")
    assert_one(installation.check_versions(CONTAINER, has_npus=True), "problem", "Add ascend_kv to VLLM_PLUGINS")


def test_cann_the_driver_and_the_npus_are_found(tmp_path, monkeypatch):
    (tmp_path / "aarch64-linux").mkdir()
    (tmp_path / "aarch64-linux" / "ascend_toolkit_install.info").write_text("package_name=toolkit\nversion=9.2.1\n")
    (tmp_path / "version.info").write_text("Version=25.5.0\n")
    for name in ("davinci10", "davinci2", "davinci_manager"):
        (tmp_path / name).touch()
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setattr(installation, "DRIVER_INFO", tmp_path / "version.info")
    monkeypatch.setattr(installation, "DEVICES", tmp_path)
    assert installation.installed_versions().items() >= {"CANN": "9.2.1", "driver": "25.5.0"}.items()
    assert installation.npu_nodes() == [2, 10]


def test_hccn_conf_must_name_every_npu(tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "HCCN_CONF", path := tmp_path / "hccn.conf")
    assert complaints(installation.check_hccn([])) == []
    assert_one(installation.check_hccn([0]), "problem", "Mount")
    path.write_text("address_0=192.0.2.1\r\nnetmask_0=255.255.255.0\n\naddress_1=\n")
    assert complaints(installation.check_hccn([0])) == []
    assert_one(installation.check_hccn([0, 1]), "warning", "hccn_tool -i 1")


def test_ports_and_the_address_are_checked(monkeypatch):
    assert complaints(check_ports(HandoffOptions(), workers=8)) == []
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        first, *_ = complaints(check_ports(HandoffOptions(ports=f"{port}-{port}"), workers=1))
    assert first.startswith("problem: 0 of the ports")
    monkeypatch.setattr("vllm_ascend_kv.doctor.ports._is_free", lambda host, port: True)
    assert_one(check_ports(HandoffOptions(ports="16990-17100"), workers=1), "warning", "overlap Mooncake's")
    assert_one(check_ports(HandoffOptions(ports="28000-28009"), workers=8), "warning", "up to 25")
    monkeypatch.setenv("VLLM_HOST_IP", "0.0.0.0")
    assert_one(check_ports(HandoffOptions(), workers=1), "problem", "peers cannot reach 0.0.0.0")


@pytest.mark.parametrize(
    ("config", "status", "text"),
    [
        ("{'kv_connector': 1}", "problem", "line 1 column 2"),
        ("[]", "problem", "Expected `object`"),
        ({"kv_connector": LAYERWISE}, "problem", "'kv_role' must be one of"),
        ({**connector(), "kv_conector_extra_config": {}}, "problem", "did you mean 'kv_connector_extra_config'"),
        ({**connector(), "transport": "hccl"}, "problem", "belongs in 'kv_connector_extra_config'"),
        (connector("AscendKVLayerWiseConnector"), "problem", f"nearest one is {LAYERWISE}"),
        (connector("NixlConnector"), "warning", "not a connector of this package"),
        (connector(transport="hcl"), "problem", "nearest valid one is 'hccl'"),
        (connector(STORE, master="nowhere"), "problem", "HOST:PORT"),
        (connector("MultiConnector"), "problem", "Expected `array`"),
        (connector("MultiConnector", connectors=[connector(STORE), connector(verfy=1)]), "problem", "'verify'"),
        (connector("MooncakeConnectorV1"), "warning", "kv_connector_module_path"),
        ({**connector("SfaRemoteD2HConnector"), "kv_connector_module_path": "vllm_ascend_kv"}, "problem", "Remove"),
        (connector(prefill={"tp_size": 2}), "warning", "Remove both keys"),
    ],
)
def test_a_wrong_configuration_is_explained(config, status, text):
    assert_one(examine(config, has_vllm_ascend=True).findings, status, text)


def test_a_sound_configuration_sets_the_transport_to_try():
    old_name = {**connector("MooncakeConnectorV1", transport="hccl"), "kv_connector_module_path": "vllm_ascend_kv"}
    for config, transport in [(old_name, "hccl"), (connector("LLMDataDistCMgrConnector"), "datadist")]:
        result = examine(config, has_vllm_ascend=True)
        assert (complaints(result.findings), result.handoff.transport) == ([], transport)


def test_the_doctor_follows_take_over(monkeypatch):
    pull, memcache = connector("MooncakeConnectorV1", transport="hccl"), connector("AscendStoreConnector", backend="x")
    by_path = {**pull, "kv_connector_module_path": "vllm_ascend.distributed.mooncake_connector"}
    for config in (pull, by_path):
        monkeypatch.setenv("ASCEND_KV_TAKE_OVER", "0")
        assert_one(examine(config, has_vllm_ascend=True).findings, "warning", "ASCEND_KV_TAKE_OVER=1")
        monkeypatch.setenv("ASCEND_KV_TAKE_OVER", "1")
        result = examine(connector("MultiConnector", connectors=[config, memcache]), has_vllm_ascend=True)
        assert (complaints(result.findings), result.handoff.transport) == ([], "hccl")
        assert any("AscendStoreConnector of vllm-ascend" in finding.summary for finding in result.findings)
    monkeypatch.setenv("ASCEND_KV_TAKE_OVER", "2")
    assert_one(Configuration(None, True).findings, "problem", "ASCEND_KV_TAKE_OVER must be")


def test_keys_that_vllm_has_dropped_are_named():
    config = json.dumps({**connector(), "kv_rank": 0, "kv_parallel_size": "1", "kv_buffer_device": "npu"})
    assert complaints(Configuration(config, False, (0, 23)).findings) == []
    assert_one(Configuration(config, False, (0, 35)).findings, "problem", "no longer has 'kv_parallel_size', 'kv_rank'")


def test_a_tenant_needs_a_mooncake_that_has_tenants(tmp_path, monkeypatch):
    (path := tmp_path / "mooncake.json").write_text('{"master_server_address": "127.0.0.1:1", "tenant_id": "one"}')
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(path))
    result = Configuration(json.dumps(connector(STORE)), False, mooncake=(0, 3, 11))
    assert_one(result.findings, "problem", "needs Mooncake 0.3.12")
    assert result.pool.tenant_id == "one"


def test_the_pools_master_is_tried():
    with socket.socket() as master:
        master.bind(("127.0.0.1", 0))
        config = connector(STORE, master=f"127.0.0.1:{master.getsockname()[1]}")
        assert_one(examine(config).findings, "warning", "does not answer")
        master.listen()  # As the kernel does for a frozen master.
        assert_one(examine(config).findings, "warning", "does not answer")
    with PoolServers(started=False) as pool:
        pool.start_master()
        assert complaints(examine(connector(STORE, master=pool.address)).findings) == []


@pytest.mark.parametrize(
    ("additional", "culprit"),
    [
        ({"recompute_scheduler_enable": True}, "recompute_scheduler_enable"),
        ({"scheduler_config": {"batch_job_sched_config": {"enabled": True}}}, "batch_job_sched_config"),
        ({"SLO_limits_for_dynamic_batch": 18}, "SLO_limits_for_dynamic_batch"),
        ({"SLO_limits_for_dynamic_batch": -1, "profiling_chunk_config": {"enabled": False}}, None),
        ({"recompute_scheduler_enable": True, "scheduler_config": {"recompute_scheduler_enable": False}}, None),
    ],
)
def test_settings_that_replace_the_pausing_scheduler_are_named(additional, culprit):
    lines = complaints(check_scheduler(json.dumps(additional), has_vllm_ascend=True))
    assert [f"remove {culprit}" in line for line in lines] == ([True] if culprit else [])


def test_the_report_hides_secrets(monkeypatch):
    for name in ("ASCEND_KV_SECRET", "VLLM_API_KEY", "UNRELATED"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("MC_METADATA_SERVER", "redis://user:hunter2@host")
    monkeypatch.setenv("HCCL_IF_IP", "127.0.0.1")
    environment = report.environment()
    assert (environment["ASCEND_KV_SECRET"], environment["HCCL_IF_IP"]) == ("(hidden)", "127.0.0.1")
    assert "hunter2" not in str(environment)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--listen", "--peer", "127.0.0.1:1"], "on one host"),
        (["--peer", "127.0.0.1"], "is not IP:PORT"),
        (["--listen", "--host", "0.0.0.0"], "--host"),
    ],
)
def test_bad_flags_are_refused(arguments, text):
    result = CliRunner().invoke(app, ["doctor", *arguments])
    assert result.exit_code == 2
    assert text in result.output
