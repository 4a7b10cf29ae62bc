"""Engines inside vllm-ascend that are configured as its guides do, with our module path or with take-over."""

import json
import os
import re
from pathlib import Path

import pytest

from harness.serving.evidence import eventually
from harness.serving.pool import PoolServers
from tests.emulator import environment
from tests.support.ascend import guides
from tests.support.ascend.engines import IS_OLD, assert_hands_off, assert_reuses, deployment, engine, not_on_old

pytestmark = pytest.mark.both_vllms
ROLES = ("producer", "consumer")
V1, LAYERWISE = "MooncakeConnectorV1", "MooncakeLayerwiseConnector"
NO_PREFIX_CACHE = "--no-enable-prefix-caching"
PREEMPT_OFFLOAD = "RecomputeCPUOffloadConnector" if IS_OLD else "PreemptOffloadConnector"
SMALL_HOST_TIER = {"host_size": "32MiB"}  # Only so that the tests need less memory.


def with_our_path(config):
    return config | {"kv_connector_module_path": "vllm_ascend_kv"}


def announcement(server):
    (line,) = re.findall(r"KV connector: (.*)", server.log())
    return line


def pair(configure, model="gqa", *flags, **settings):
    return deployment(*(engine(model, configure(role), *flags, **settings) for role in ROLES))


@pytest.fixture
def mooncake_json(tmp_path):
    with PoolServers() as pool:
        settings = guides.MOONCAKE_JSON | {"master_server_address": pool.address, "global_segment_size": "64MB"}
        (tmp_path / "mooncake.json").write_text(json.dumps(settings))
        yield {"MOONCAKE_CONFIG_PATH": tmp_path / "mooncake.json"}


def test_take_over_of_a_handoff_beside_host_offload():
    offload = guides.config(PREEMPT_OFFLOAD, "consumer", {"cpu_bytes_to_use_per_rank": 32 << 20})
    p = engine(
        "gqa", guides.handoff(V1, "producer", "vllm_ascend.distributed.mooncake_connector"), env=guides.TAKE_OVER
    )
    d = engine("gqa", guides.multi("consumer", guides.handoff(V1, "consumer"), offload), env=guides.TAKE_OVER)
    with deployment(p, d) as deployed:
        assert_hands_off(*deployed)
        assert announcement(p) == f"{V1} is vllm-ascend-kv's {guides.PULL}."
        assert announcement(d) == f"{announcement(p)} {PREEMPT_OFFLOAD} is vllm-ascend-kv's {guides.STORE}."


@pytest.mark.full
@pytest.mark.parametrize("name", [LAYERWISE, V1, "MooncakeHybridConnector"])
def test_an_old_handoff_name_with_our_module_path(name):
    with pair(lambda role: with_our_path(guides.handoff(name, role, use_ascend_direct=True))) as deployed:
        assert_hands_off(*deployed)


@pytest.mark.full
def test_old_names_with_our_module_path_in_a_multi_connector():
    def configure(role):
        children = guides.handoff(LAYERWISE, role), guides.pool(role, **SMALL_HOST_TIER)
        return guides.multi(role, *map(with_our_path, children))

    with pair(configure) as deployed:
        assert_hands_off(*deployed)


@pytest.mark.full
@pytest.mark.parametrize("guide", ["pool, older name", "pool, layerwise"])
def test_an_old_store_name_with_our_module_path(guide):
    config = with_our_path(guides.GUIDES[guide][0])
    config["kv_connector_extra_config"] = config["kv_connector_extra_config"] | SMALL_HOST_TIER
    with engine("gqa", config, NO_PREFIX_CACHE) as server:
        assert_reuses(server)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "module", "options"),
    [
        (LAYERWISE, "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_layerwise_connector", {}),
        pytest.param("MooncakeConnectorV2", None, {"use_layerwise": True}, marks=not_on_old("it has no V2")),
    ],
    ids=["by its module path", "V2"],
)
def test_take_over_of_a_layerwise_handoff(name, module, options):
    with pair(lambda role: guides.handoff(name, role, module, **options), env=guides.TAKE_OVER) as deployed:
        assert_hands_off(*deployed)
        assert announcement(deployed[1]) == f"{name} is vllm-ascend-kv's {guides.LAYERWISE}."


@pytest.mark.full
def test_take_over_reaches_workers_that_are_spawned():
    config, env = guides.config("SimpleCPUOffloadConnector", "both", {"cpu_bytes_to_use": 32 << 20}), guides.TAKE_OVER
    flags = NO_PREFIX_CACHE, "--distributed-executor-backend", "mp"
    with engine("gqa", config, *flags, env=env | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}) as server:
        assert_reuses(server)
        assert "SimpleCPUOffloadConnector is vllm-ascend-kv's" in announcement(server)


@pytest.mark.full
def test_take_over_of_a_handoff_beside_a_pool(mooncake_json):
    def configure(role):
        return guides.multi(role, guides.handoff(V1, role), guides.pool(role, **SMALL_HOST_TIER))

    with pair(configure, env=guides.TAKE_OVER | mooncake_json) as (url, p, d):
        assert_hands_off(url, p, d)
        assert eventually(lambda: p.metric("ascend_kv_saved_tokens_total", path="pool"))


@pytest.mark.full
def test_take_over_of_vllms_offloading_flag_joins_no_pool(mooncake_json):
    flags = NO_PREFIX_CACHE, "--kv-offloading-size", "0.03125"
    with engine("gqa", None, *flags, env=guides.TAKE_OVER | mooncake_json) as server:
        assert_reuses(server)
        assert server.metric("ascend_kv_tokens_total", path="host") > 0
        assert server.metric("ascend_kv_saved_tokens_total", path="pool") == 0


@pytest.mark.full
def test_without_the_variable_the_same_configuration_runs_vllm_ascends_connector():
    with engine("gqa", guides.handoff(V1, "producer")) as p:
        assert re.match(f"{V1} is vllm-ascend's MooncakeConnector. To run .* ASCEND_KV_TAKE_OVER=1", announcement(p))


@pytest.mark.full
@pytest.mark.parametrize("order", [1, -1], ids=["hand-off first", "store first"])
def test_a_memcache_store_stays_vllm_ascends_beside_our_handoff(tmp_path, order):
    """On 0.23 MultiConnector passes on only one child's handshake, and this store has none."""
    (tmp_path / "local.conf").write_text("ock.mmc.local_service.protocol = host_tcp")
    folders = environment.variables()["PYTHONPATH"], str(Path(guides.__file__).with_name("empty_memcache"))
    env = guides.TAKE_OVER | {"PYTHONPATH": os.pathsep.join(folders), "MMC_LOCAL_CONFIG_PATH": tmp_path / "local.conf"}
    env |= {"VLLM_RPC_BASE_PATH": tmp_path}

    def configure(role):
        store = guides.pool(role, backend="memcache", lookup_rpc_port=str(ROLES.index(role)))
        return guides.multi(role, *(guides.handoff(V1, role), store)[::order])

    with pair(configure, env=env) as (url, p, d):
        assert_hands_off(url, p, d)
        assert "AscendStoreConnector is vllm-ascend's" in announcement(p)
