"""vllm-ascend's own configurations and source, held against the tables of old names and options."""

import ast
import json
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.emulator.environment import FOLDERS, RELEASE
from tests.support.ascend import guides
from tests.support.ascend.engines import not_on_old
from tests.support.ascend.guides import GUIDES, MOONCAKE_JSON
from tests.support.models.mixed_caches import minimax_m3
from vllm_ascend_kv import register
from vllm_ascend_kv.doctor.configuration import DROPPED_KEYS, Configuration
from vllm_ascend_kv.options import names, old_options
from vllm_ascend_kv.options.connectors import (
    HandoffOptions,
    OffloadOptions,
    StoreOptions,
    handoff_options,
    store_options,
)
from vllm_ascend_kv.options.mooncake_json import pool_settings
from vllm_ascend_kv.options.parsing import OptionError

pytestmark = pytest.mark.both_vllms
ASCEND, VLLM = Path(FOLDERS[1], "vllm_ascend"), Path(find_spec("vllm").origin).parent
TRANSFER, VLLM_CONNECTORS = ASCEND / "distributed/kv_transfer", VLLM / "distributed/kv_transfer/kv_connector/v1"
# The source of the connectors that each kind of options stands in for. A release has only some of these.
SOURCES = {
    HandoffOptions: [
        *(TRANSFER / "kv_p2p" / each for each in ("mooncake", "mooncake_sfa", "mooncake_connector.py")),
        *(TRANSFER / "kv_p2p" / f"mooncake_{each}_connector.py" for each in ("hybrid", "layerwise")),
        ASCEND / "utils.py",
        ASCEND / "worker/dspark_utils.py",
        VLLM_CONNECTORS / "mooncake/mooncake_connector.py",
    ],
    StoreOptions: [TRANSFER / "kv_pool/ascend_store"],
    OffloadOptions: [
        *(TRANSFER / "kv_pool" / each for each in ("kv_offload", "recompute_cpu_offload", "simple_cpu_offload")),
        ASCEND / "kv_offload",
        *(VLLM_CONNECTORS / each for each in ("offloading", "simple_cpu_offload_connector.py")),
        *(VLLM / "v1/kv_offload" / each for each in ("base.py", "factory.py", "cpu", "tiering/spec.py")),
    ],
}
# MultiConnector's children, a store's back end that a shared helper looks for, and a key of the model loader's.
NOT_OPTIONS = {HandoffOptions: {"connectors", "backend"}, StoreOptions: {"connectors", "pattern"}, OffloadOptions: ()}
OTHER_CACHES = {"UCMConnector", "LMCacheAscendConnector", "HiSparseConnector"}


def keys_read(path):
    """The strings that this source looks up in anything called an extra config."""
    for file in [path] if path.is_file() else path.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case (
                    ast.Call(func=ast.Attribute(value=holder, attr="get"), args=[ast.Constant(str(key)), *_])
                    | ast.Call(
                        func=ast.Attribute(attr="get_from_extra_config") as holder, args=[ast.Constant(str(key)), *_]
                    )
                    | ast.Subscript(value=holder, slice=ast.Constant(str(key)))
                    | ast.Compare(left=ast.Constant(str(key)), comparators=[holder])
                ) if re.search(r"extra(_config)?( or \{\})?$", ast.unparse(holder)):
                    yield key


@pytest.mark.parametrize("kind", SOURCES, ids=lambda kind: kind.__name__)
def test_every_option_that_the_old_connectors_read_is_classed(kind):
    read = {key for path in SOURCES[kind] for key in keys_read(path)}
    tables = kind.__struct_fields__, kind.OLD.renamed, kind.OLD.unneeded, kind.OLD.refused
    assert len(read) > 5, "the source has moved"
    assert read.difference(*tables, old_options.READ_BY_THE_ENGINE, NOT_OPTIONS[kind]) == set()


def test_every_name_that_vllm_ascend_registers_is_classed():
    calls = r'(?:register_connector|_register_with_class_name_alias)\(\s*"(\w+)"'
    registered = set(re.findall(calls, (TRANSFER / "__init__.py").read_text()))
    assert registered - {*names.NAMES, *names.REFUSED} <= OTHER_CACHES and "MooncakeConnectorV1" in registered


@pytest.fixture
def taking_over(tmp_path, monkeypatch):
    (tmp_path / "mooncake.json").write_text(json.dumps(MOONCAKE_JSON))
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "mooncake.json"))
    monkeypatch.setenv("ASCEND_KV_TAKE_OVER", "1")


@pytest.mark.parametrize("guide", GUIDES)
def test_the_doctor_accepts_the_guide(taking_over, monkeypatch, guide):
    monkeypatch.setattr(Configuration, "_check_master", lambda *_: None)  # Nothing of ours listens there.
    config, expected = GUIDES[guide]
    findings = Configuration(json.dumps(config), has_vllm_ascend=True).findings
    assert [finding.summary for finding in findings if finding.status == "problem"] == []
    valid = [finding.summary for finding in findings if finding.status == "ok"]
    assert all(ours in summary for ours, summary in zip(filter(None, expected), valid, strict=True))


@pytest.fixture
def plugins(taking_over, monkeypatch):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.plugins import load_general_plugins

    with monkeypatch.context() as without:  # Plugins load once, and take-over must end with this test.
        without.delenv("ASCEND_KV_TAKE_OVER")
        load_general_plugins()
    monkeypatch.setattr(KVConnectorFactory, "_registry", KVConnectorFactory._registry)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    register()


@pytest.mark.emulated
@pytest.mark.parametrize("guide", GUIDES)
def test_the_guide_selects_our_connectors_inside_vllm_ascend(plugins, guide):
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    config, expected = GUIDES[guide]
    if RELEASE != "0.23" and config.keys() & DROPPED_KEYS:
        with pytest.raises(ValueError, match="kv_parallel_size"):  # As the doctor says.
            KVTransferConfig(**config)
        return
    children = config["kv_connector_extra_config"]["connectors"] if len(expected) > 1 else [config]
    for child, ours in zip((KVTransferConfig(**each) for each in children), expected, strict=True):
        selected = KVConnectorFactory.get_connector_class(child)
        assert selected.__module__.partition(".")[0] == ("vllm_ascend_kv" if ours else "vllm_ascend")
        if ours == names.STORE:
            pooled = pool_settings(store_options(child)) is not None
            assert (selected.__name__, pooled) == (ours, "Store" in child.kv_connector)
        elif ours:
            assert (selected.LAYERWISE or handoff_options(child).use_layerwise) == (ours == names.LAYERWISE)


@pytest.mark.emulated
@not_on_old("it has no MiniMax M3")
@pytest.mark.parametrize("pool", [None, "mooncake", "memcache"])
def test_wire_pages_are_switched_off_unless_a_pool_that_stays_would_hold_them(plugins, monkeypatch, pool):
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.engine.arg_utils import EngineArgs
    from vllm_ascend.models.minimax_m3 import fp8_wire_cache

    monkeypatch.setattr(fp8_wire_cache, "_eligible", lambda _: True)  # It asks for an A5 and all 60 layers.
    given = guides.config("MooncakeConnectorV2", "producer")
    if pool:
        given = guides.multi("producer", given, guides.pool("producer", backend=pool, use_layerwise=1, enable_lookup=1))
    arguments = EngineArgs(minimax_m3(), enforce_eager=True, kv_transfer_config=KVTransferConfig(**given))
    config = arguments.create_engine_config().kv_transfer_config
    pull = KVTransferConfig(**config.kv_connector_extra_config["connectors"][0]) if pool else config
    assert pull.kv_connector_module_path == fp8_wire_cache.WIRE_MODULE
    assert KVConnectorFactory.get_connector_class(pull).__name__ == names.PULL
    if pool == "memcache":
        with pytest.raises(OptionError, match="empty any pool of another back end"):
            handoff_options(pull)
    else:
        assert fp8_wire_cache.wire_capacity(config) == 0 and not handoff_options(pull).use_layerwise
