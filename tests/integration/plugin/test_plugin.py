import importlib.metadata
import subprocess
import sys

import pytest

from harness.rig.engine import KVConnectorFactory, KVTransferConfig
from harness.serving.evidence import handoff_config
from vllm_ascend_kv import register

pytestmark = pytest.mark.both_vllms
OLD_NAMES = {
    "MooncakeLayerwiseConnector": "AscendKVLayerwiseConnector",
    "MooncakeConnectorV1": "AscendKVPullConnector",
    "MooncakeConnectorStoreV1": "AscendKVStoreConnector",
    "AscendStoreConnector": "AscendKVStoreConnector",
    "MooncakePushConnector": "AscendKVLayerwiseConnector",
    "MooncakePullConnector": "AscendKVPullConnector",
    "MooncakeHybridConnector": "AscendKVPullConnector",
    "MooncakeConnectorV2": "AscendKVPullConnector",
    "MooncakeSFACompatibleConnector": "AscendKVPullConnector",
    "RecomputeCPUOffloadConnector": "AscendKVStoreConnector",
    "PreemptOffloadConnector": "AscendKVStoreConnector",
    "AscendOffloadingConnector": "AscendKVStoreConnector",
}


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(KVConnectorFactory, "_registry", {})
    return KVConnectorFactory._registry


def selected(name, **fields):
    return KVConnectorFactory.get_connector_class(KVTransferConfig(**handoff_config("both", name), **fields))


def test_the_entry_point_registers_twice_without_importing_a_connector(registry, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("vllm_ascend_kv.connectors")]:
        monkeypatch.delitem(sys.modules, name)
    entry_point = importlib.metadata.entry_points(group="vllm.general_plugins")["ascend_kv"].load()
    entry_point()
    entry_point()
    assert {*OLD_NAMES, *OLD_NAMES.values(), "LLMDataDistCMgrConnector"} == set(registry)
    assert not any(name.startswith("vllm_ascend_kv.connectors") for name in sys.modules)


@pytest.mark.parametrize("name", OLD_NAMES)
def test_old_names_select_our_connectors(name):
    assert selected(name) is selected(name, kv_connector_module_path="vllm_ascend_kv")
    assert issubclass(selected(name), selected(OLD_NAMES[name]))
    assert selected(name).requires_piecewise_for_cudagraph({}) is False


@pytest.mark.parametrize("name", ["MooncakeConnector", "OffloadingConnector", "SimpleCPUOffloadConnector"])
def test_vllms_own_names_need_the_module_path(name):
    assert selected(name, kv_connector_module_path="vllm_ascend_kv").__module__.startswith("vllm_ascend_kv.")
    assert selected(name).__module__.startswith("vllm.")


@pytest.mark.parametrize("name", ["MooncakeD2RHConnectorV1", "SfaRemoteD2HConnector", "LayerwisePoolConnector"])
def test_a_name_without_a_counterpart_says_what_to_do(name):
    with pytest.raises(ValueError, match=f'{name} .* Remove "kv_connector_module_path" .* or use AscendKV'):
        selected(name, kv_connector_module_path="vllm_ascend_kv")


def test_a_module_path_on_multi_connector_says_where_it_belongs():
    with pytest.raises(ValueError, match="into each of them"):
        selected("MultiConnector", kv_connector_module_path="vllm_ascend_kv")


@pytest.mark.parametrize("we_are_first", [True, False])
def test_vllm_ascend_keeps_its_names(registry, tmp_path, monkeypatch, we_are_first):
    (tmp_path / "vllm_ascend.py").write_text("class Theirs: pass")
    monkeypatch.syspath_prepend(tmp_path)

    def register_theirs():
        for name in OLD_NAMES:
            KVConnectorFactory.register_connector(name, "vllm_ascend", "Theirs")

    for plugin in (register, register_theirs)[:: 1 if we_are_first else -1]:
        plugin()
    try:
        assert {selected(name).__name__ for name in OLD_NAMES} == {"Theirs"}
        assert selected("MooncakeConnectorV1", kv_connector_module_path="vllm_ascend_kv") is selected(
            "AscendKVPullConnector"
        )
    finally:
        sys.modules.pop("vllm_ascend", None)


def test_installing_replaces_nothing_of_a_container_and_the_command_imports_no_engine():
    required = [line for line in importlib.metadata.requires("vllm-ascend-kv") if "extra ==" not in line]
    assert not [line for line in required if line.startswith(("vllm", "torch", "mooncake"))]
    code = (
        "import sys, vllm_ascend_kv.cli, vllm_ascend_kv.handoff.offers; assert not {'torch', 'vllm'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
