"""What "What stays stable" in docs/options.md promises, as the first release (commit 9117d80) had it.

The tables are literals, so that no change to the package can change them too. Add to them, and remove nothing.
tests/integration/connectors/store/test_stored_format.py does the same for the pool's keys and objects.
"""

import asyncio
import functools
import importlib
import pkgutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest
import typer
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

import vllm_ascend_kv
from harness.rig.engine import KVConnectorFactory, KVTransferConfig
from vllm_ascend_kv import cli, cpu_platform
from vllm_ascend_kv.connectors import stats
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.engine_info import EngineInfo
from vllm_ascend_kv.options.connectors import handoff_options, store_options
from vllm_ascend_kv.options.pausing import caps_from_environment
from vllm_ascend_kv.proxy.server import Proxy, ProxySettings
from vllm_ascend_kv.scheduling import metrics as pause_metrics

pytestmark = pytest.mark.both_vllms

HANDOFF, STORE = "vllm_ascend_kv.connectors.handoff", "vllm_ascend_kv.connectors.store"
CONNECTORS = {  # Each name's module, and the class that it behaves as.
    "AscendKVLayerwiseConnector": (HANDOFF, "AscendKVLayerwiseConnector"),
    "AscendKVPullConnector": (HANDOFF, "AscendKVPullConnector"),
    "AscendKVStoreConnector": (STORE, "AscendKVStoreConnector"),
    "LLMDataDistCMgrConnector": (HANDOFF, "AscendKVPullConnector"),
    "MooncakeLayerwiseConnector": (HANDOFF, "AscendKVLayerwiseConnector"),
    "MooncakeConnectorV1": (HANDOFF, "AscendKVPullConnector"),
    "MooncakeConnectorStoreV1": (STORE, "AscendKVStoreConnector"),
    "AscendStoreConnector": (STORE, "AscendKVStoreConnector"),
}
OPTIONS = {  # Each option's default under the role kv_both, and another value.
    "AscendKVLayerwiseConnector": {
        "host": (None, "127.0.0.1"),
        "weights_id": (None, "v2"),
        "transport": ("mooncake", "hccl"),
        "ports": (None, "28000-28099"),
        "staging_size": (134217728, 1048576),
        "verify": (False, True),
        "lease_seconds": (10, 2.5),
        "offer_seconds": (20, 2.5),
        "metaservers": (None, ("http://127.0.0.1:1",)),
        "trace_file": (None, "trace.jsonl"),
    },
    "AscendKVStoreConnector": {
        "host": (None, "127.0.0.1"),
        "weights_id": (None, "v2"),
        "host_size": (4294967296, 1048576),
        "master": (None, "127.0.0.1:50051"),
        "segment_size": (None, 1048576),
        "load": (True, False),
        "save": (True, False),
        "save_decode_cache": (False, True),
        "restore": (True, False),
        "load_async": (True, False),
        "use_layerwise": (False, True),
        "lookup_seconds": (0.5, 2.5),
        "fetch_seconds": (3, 2.5),
    },
}
_IGNORED_BY_BOTH = {"prefill": {"tp_size": 2}, "decode": {"tp_size": 1}, "use_ascend_direct": True, "qos_priority": 3}
IGNORED_OPTIONS = {
    "AscendKVLayerwiseConnector": {**_IGNORED_BY_BOTH, "use_layerwise": True, "tls_config": {"ssl_enable": False}},
    "AscendKVStoreConnector": {
        **_IGNORED_BY_BOTH,
        "backend": "mooncake",
        **dict.fromkeys(("lookup_rpc_port", "mooncake_rpc_port", "use_scheduler_lookup", "lookup_async"), 1),
        **dict.fromkeys(("prefill_pp_size", "prefill_pp_layer_partition", "store_tp_size"), 1),
        **dict.fromkeys(("layerwise_prefetch_layers", "layerwise_max_transfer_blocks"), 1),
        **dict.fromkeys(("layerwise_max_transfer_bytes", "discard_partial_chunks"), 1),
    },
}
COMMANDS = {  # Each flag or argument, with its default.
    "demo": {"--model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "up": {
        "model": None, "--prefill": 1, "--decode": 1, "--host": "127.0.0.1", "--port": 8000, "--pool": False,
        "--pool-size": "", "--store-options": "{}", "--prefill-flags": "", "--decode-flags": "", "--dry-run": False,
    },
    "proxy": {
        "--prefill": None, "--decode": None, "--host": "127.0.0.1", "--port": 8000, "--callback-host": None,
        "--callback-port": 0, "--max-body-mib": 64, "--drain-seconds": 30,
    },
    "status": {"addresses": None, "--json": False},
    "doctor": {
        "--kv-transfer-config": None, "--additional-config": None, "--listen": False, "--peer": None, "--host": None,
        "--port": 0, "--device": 0, "--timeout": 180, "--json": False,
    },
    "pool": {"--size": "1GiB", "--host": "127.0.0.1", "--port": 50051, "--metrics-port": None, "--join": None},
    "pool usage": {"--master": "127.0.0.1:50051", "--metrics-port": None},
    "pool clear": {"model": None, "--master": "127.0.0.1:50051"},
}  # fmt: skip
ROUTES = {
    ("POST", "/v1/completions"),
    ("POST", "/v1/chat/completions"),
    ("POST", "/v1/responses"),
    ("GET", "/v1/responses/{id}"),
    ("POST", "/v1/responses/{id}/cancel"),
    ("GET", "/v1/models"),
    ("GET", "/health"),
    ("GET", "/metrics"),
}
_PATHS, _TIERS = {"path": {"handoff", "host", "pool"}}, {"path": {"host", "pool"}}
ENGINE_METRICS = {  # The type, and the labels besides model_name and engine, with the values exported from the start.
    "ascend_kv_tokens_total": ("counter", _PATHS),
    "ascend_kv_bytes_total": ("counter", _PATHS),
    "ascend_kv_transfer_seconds": ("histogram", _PATHS),
    "ascend_kv_exposed_seconds": ("histogram", {}),
    "ascend_kv_failures_total": ("counter", {"cause": {"peer_silent"}}),
    "ascend_kv_misses_total": ("counter", {}),
    "ascend_kv_held_blocks": ("gauge", {}),
    "ascend_kv_expired_leases_total": ("counter", {}),
    "ascend_kv_live_peers": ("gauge", {"role": {"prefill", "decode"}}),
    "ascend_kv_saved_tokens_total": ("counter", _TIERS),
    "ascend_kv_dropped_tokens_total": ("counter", _TIERS),
    "ascend_kv_pool_written_bytes_total": ("counter", {}),
    "ascend_kv_restored_tokens_total": ("counter", {}),
    "ascend_kv_recomputed_tokens_total": ("counter", {}),
    "ascend_kv_host_blocks": ("gauge", {}),
    "ascend_kv_pauses_total": ("counter", {}),
    "ascend_kv_paused_seconds_total": ("counter", {}),
}
_ENGINES = {"role": {"prefill", "decode"}, "engine": set()}
PROXY_METRICS = {
    "ascend_kv_proxy_requests_total": ("counter", {"route": {"/v1/completions"}, "status": {"503"}}),
    "ascend_kv_proxy_first_byte_seconds": ("histogram", {}),
    "ascend_kv_proxy_engine_up": ("gauge", _ENGINES),
    "ascend_kv_proxy_engine_load": ("gauge", _ENGINES),
    "ascend_kv_proxy_engine_requests_total": ("counter", _ENGINES),
    "ascend_kv_proxy_open_transfers": ("gauge", {}),
}


def options_of(name, role="kv_both", **given):
    config = KVTransferConfig(kv_connector=name, kv_role=role, kv_connector_extra_config=given)
    return (store_options if CONNECTORS[name][0] == STORE else handoff_options)(config)


def selected(name, module=None):
    config = KVTransferConfig(kv_connector=name, kv_role="kv_both", kv_connector_module_path=module)
    return KVConnectorFactory.get_connector_class(config)


@pytest.mark.parametrize("name", CONNECTORS)
def test_a_name_selects_its_connector_alone_and_with_the_package_as_module_path(name, monkeypatch):
    monkeypatch.setattr(KVConnectorFactory, "_registry", {})
    module, class_name = CONNECTORS[name]
    expected = getattr(importlib.import_module(module), class_name)
    assert selected(name, "vllm_ascend_kv") is expected
    vllm_ascend_kv.register()
    assert selected(name) is expected


@pytest.mark.parametrize("name", CONNECTORS)
def test_a_name_selects_its_connector_with_its_own_module_as_module_path(name):
    module, class_name = CONNECTORS[name]
    assert selected(name, module) is getattr(vllm_ascend_kv, class_name)


def test_the_scheduler_has_both_paths():
    from vllm.v1.core.sched.scheduler import Scheduler

    scheduler = pkgutil.resolve_name("vllm_ascend_kv.scheduling.scheduler:PausingScheduler")
    assert scheduler is vllm_ascend_kv.PausingScheduler
    assert issubclass(scheduler, Scheduler)


@pytest.mark.parametrize(
    ("group", "name", "target"),
    [
        ("console_scripts", "ascend-kv", "vllm_ascend_kv.cli:main"),
        ("vllm.general_plugins", "ascend_kv", "vllm_ascend_kv:register"),
        ("vllm.platform_plugins", "ascend_kv_cpu", "vllm_ascend_kv.cpu_platform:register"),
    ],
)
def test_entry_points(group, name, target):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {"console_scripts": project["scripts"], **project["entry-points"]}[group][name] == target
    assert callable(pkgutil.resolve_name(target))


@pytest.mark.parametrize("name", OPTIONS)
def test_options_and_their_defaults(name):
    for option, (default, other) in OPTIONS[name].items():
        assert getattr(options_of(name), option) == default, option
        assert getattr(options_of(name, **{option: other}), option) == other, option
    assert options_of(name, **IGNORED_OPTIONS[name]) == options_of(name)


def test_defaults_that_follow_the_name_and_the_role():
    assert options_of("LLMDataDistCMgrConnector").transport == "datadist"
    assert options_of("AscendKVStoreConnector", "kv_producer").load is False
    assert options_of("AscendKVStoreConnector", "kv_consumer").save is False
    assert options_of("AscendStoreConnector", "kv_producer").load is True


@pytest.mark.parametrize(
    ("old", "new", "value"),
    [("enable_lookup", "load", False), ("consumer_is_to_load", "load", False), ("consumer_is_to_put", "save", True)],
)
def test_old_store_options(old, new, value):
    assert getattr(options_of("AscendStoreConnector", "kv_consumer", **{old: value}), new) is value


def test_variables(monkeypatch):
    monkeypatch.setenv("ASCEND_KV_SECRET", "secret")
    assert Trust.from_environment().sign("purpose", b"") == Trust("secret").sign("purpose", b"") != b""
    for layout in ("paged", "split", "fused"):
        monkeypatch.setenv("ASCEND_KV_CPU", layout)
        assert cpu_platform.chosen_layout() == layout
    monkeypatch.setenv("ASCEND_KV_MAX_STEP_REQUESTS", "4")
    monkeypatch.setenv("ASCEND_KV_MAX_STEP_CONTEXT", "200")
    assert vars(caps_from_environment()) == {"requests": 4, "context": 200, "turn_steps": 8}
    monkeypatch.setenv("ASCEND_KV_TURN_STEPS", "2")
    assert caps_from_environment().turn_steps == 2


@pytest.mark.parametrize("words", COMMANDS)
def test_commands_and_flags(words):
    command = typer.main.get_command(cli.app)
    for word in words.split():
        command = command.commands[word]
    defaults = {flag: parameter.default for parameter in command.params for flag in parameter.opts}
    assert {flag: defaults.get(flag, "missing") for flag in COMMANDS[words]} == COMMANDS[words]


def assert_exported(families, expected, **everywhere):
    by_name = {family.name: family for family in families}
    for name, (kind, own_labels) in expected.items():
        family, labels = by_name[name.removesuffix("_total")], {**own_labels, **everywhere}
        assert family.type == kind, name
        assert {label for sample in family.samples for label in sample.labels} - {"le"} == set(labels), name
        for label, values in labels.items():
            assert values <= {sample.labels[label] for sample in family.samples}, name


def test_engine_metrics(monkeypatch):
    registry = CollectorRegistry()
    monkeypatch.setattr(stats, "_families", {})
    monkeypatch.setattr(pause_metrics, "REGISTRY", registry)
    monkeypatch.setenv("_ASCEND_KV_PAUSE_METRICS", "")  # So that the variable is restored, or removed, afterwards.
    monkeypatch.delenv("_ASCEND_KV_PAUSE_METRICS")
    kinds = {kind: functools.partial(kind, registry=registry) for kind in (Counter, Gauge, Histogram)}
    config = SimpleNamespace(kv_transfer_config=None)
    stats.PromMetrics(config, kinds, ["model_name", "engine"], {0: ["m", "0"]}, EngineInfo("handoff", "kv_both"))
    pause_metrics.PauseCounters("m", 0)
    assert_exported(registry.collect(), ENGINE_METRICS, model_name={"m"}, engine={"0"})


def test_proxy_routes_and_metrics():
    async def routes_and_metrics():
        async with aiohttp.ClientSession() as session:
            proxy = Proxy(ProxySettings([URL("http://127.0.0.1:1")], [URL("http://127.0.0.1:2")]), Trust(None), session)
            proxy.draining = True  # It then counts a request and refuses it, with no engine asked.
            async with TestClient(TestServer(proxy.app)) as client:
                await client.post("/v1/completions", json={})
                exposition = await (await client.get("/metrics")).text()
            return {(route.method, route.resource.canonical) for route in proxy.app.router.routes()}, exposition

    routes, exposition = asyncio.run(routes_and_metrics())
    assert routes >= ROUTES
    assert_exported(text_string_to_metric_families(exposition), PROXY_METRICS)
