"""ASCEND_KV_TAKE_OVER on vLLM's real factory, beside a small package that registers names as vllm-ascend does."""

import importlib
import logging
import os
import sys

import pytest

from harness.rig.engine import KVConnectorFactory, KVTransferConfig, RigEngine
from harness.serving.evidence import handoff_config
from vllm_ascend_kv import register
from vllm_ascend_kv.options.parsing import OptionError

pytestmark = pytest.mark.both_vllms
LAYERWISE, PULL, STORE = "AscendKVLayerwiseConnector", "AscendKVPullConnector", "AscendKVStoreConnector"
THEIR_MODULE = "vllm_ascend.distributed.their_connector"
THEIR_NAMES = ("MooncakeConnectorV1", "MooncakeLayerwiseConnector", "AscendStoreConnector", "SfaRemoteD2HConnector")
THEIR_SOURCE = """
from tests.support.connectors.multi import Bystander

class Theirs(Bystander): pass
class MooncakeConnector(Bystander): pass
class AscendStoreConnector(Bystander): pass
"""


def register_theirs():
    for name in THEIR_NAMES:
        KVConnectorFactory.register_connector(name, THEIR_MODULE, "Theirs")
    del KVConnectorFactory._registry["OffloadingConnector"]
    KVConnectorFactory.register_connector("OffloadingConnector", THEIR_MODULE, "Theirs")


@pytest.fixture
def load_plugins(tmp_path, monkeypatch):
    """A fresh process's state, and a function that loads both plugins into it."""
    folder = tmp_path / "vllm_ascend" / "distributed"
    folder.mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").touch()
    (folder / "their_connector.py").write_text(THEIR_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    vllms = {name: KVConnectorFactory._registry[name] for name in ("MultiConnector", "OffloadingConnector")}
    monkeypatch.setattr(KVConnectorFactory, "_registry", vllms)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VARS_TO_COPY", "OTHER")

    def load(switch="1", plugins=(register, register_theirs, register)):
        monkeypatch.setenv("ASCEND_KV_TAKE_OVER", switch)
        for plugin in plugins:
            plugin()

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm_ascend"]:
        del sys.modules[name]


def selected(name, module=None, **options):
    config = KVTransferConfig(**handoff_config("both", name), kv_connector_module_path=module)
    config.kv_connector_extra_config = options
    return KVConnectorFactory.get_connector_class(config).__name__


@pytest.mark.parametrize("plugins", [(register, register_theirs), (register_theirs, register)], ids=["first", "last"])
def test_the_old_names_are_taken_over_in_either_plugin_order(load_plugins, plugins):
    load_plugins(plugins=plugins)
    assert [selected(name) for name in THEIR_NAMES] == [PULL, LAYERWISE, STORE, "Theirs"]
    assert selected("OffloadingConnector") == STORE
    assert selected("MooncakeConnectorV2") == PULL, "a name that this release of vllm-ascend lacks"
    # MultiConnector asks so for the class of a running child, which under such a name is never ours.
    assert KVConnectorFactory.get_connector_class_by_name("AscendStoreConnector").__name__ == "Theirs"
    assert os.environ["VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"] == "OTHER,ASCEND_KV_TAKE_OVER"


@pytest.mark.parametrize("switch", ["", "0", "false", "OFF"])
def test_nothing_changes_while_it_is_off(load_plugins, switch):
    registry, finders = KVConnectorFactory._registry, list(sys.meta_path)
    load_plugins(switch)
    assert {selected(name) for name in (*THEIR_NAMES, "OffloadingConnector")} == {"Theirs"}
    assert selected("MooncakeConnector", THEIR_MODULE) == "MooncakeConnector"
    assert KVConnectorFactory._registry is registry and sys.meta_path == finders


def test_a_value_that_is_neither_on_nor_off_is_an_error(load_plugins):
    with pytest.raises(OptionError, match=r"ASCEND_KV_TAKE_OVER must be 1 \(on\) or 0 \(off\), not 'maybe'"):
        load_plugins("maybe")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AscendStoreConnector", {"backend": "memcache"}),
        ("AscendStoreConnector", {"backend": "Yuanrong"}),
        ("AscendStoreConnector", {"backend": "mooncake_memfabric"}),
        ("MooncakeConnectorV1", {"transfer_backend": "memfabric"}),
        ("OffloadingConnector", {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [{"type": "fs"}]}),
    ],
)
def test_another_back_end_stays_with_its_owner(load_plugins, name, options):
    load_plugins()
    assert selected(name, **options) == "Theirs"
    assert selected(name, backend="Mooncake").startswith("AscendKV")


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_a_module_path_into_vllm_ascend_is_taken_over_for_the_factory_only(load_plugins, is_imported_first):
    if is_imported_first:
        importlib.import_module(THEIR_MODULE)
    load_plugins()
    assert selected("MooncakeConnector", THEIR_MODULE) == selected("MooncakeConnectorV1", THEIR_MODULE) == PULL
    assert selected("AscendStoreConnector", THEIR_MODULE) == STORE
    assert selected("AscendStoreConnector", THEIR_MODULE, backend="memcache") == "AscendStoreConnector"
    assert importlib.import_module(THEIR_MODULE).MooncakeConnector.__module__ == THEIR_MODULE


def test_a_module_path_that_vllm_ascend_has_dropped_is_taken_over(load_plugins):
    load_plugins()
    assert selected("MooncakeConnectorV1", "vllm_ascend.distributed.mooncake_connector") == PULL
    assert selected("MooncakeConnectorStoreV1", "vllm_ascend.distributed.gone.mooncake_store_connector_v1") == STORE
    for name, module in [("MooncakeConnectorV1", "elsewhere.a_connector"), ("Other", "vllm_ascend.other_connector")]:
        with pytest.raises(ModuleNotFoundError):
            selected(name, module)


@pytest.mark.parametrize(
    ("switch", "pull_is"),
    [
        ("1", f"vllm-ascend-kv's {PULL}."),
        (
            "0",
            f'vllm-ascend\'s Theirs. To run {PULL} instead, set "kv_connector_module_path": "vllm_ascend_kv", '
            "or ASCEND_KV_TAKE_OVER=1 for every connector.",
        ),
    ],
)
def test_an_engine_logs_one_line_with_the_owner_of_each_child(load_plugins, log, switch, pull_is):
    load_plugins(switch)
    log.set_level(logging.INFO, "vllm")
    memcache = handoff_config("producer", "AscendStoreConnector", backend="memcache")
    children = [handoff_config("producer", "MooncakeConnectorV1"), memcache]
    with RigEngine(handoff_config("producer", "MultiConnector", connectors=children), tp=2):
        lines = {id(record): record.getMessage() for record in log.records if "KV connector:" in record.msg}
    assert list(lines.values()) == [
        f"KV connector: MooncakeConnectorV1 is {pull_is} AscendStoreConnector is vllm-ascend's Theirs. "
        "vllm_ascend_kv does not replace it with this 'backend'."
    ]
