"""What the options of the replaced connectors mean under each of their names."""

from types import SimpleNamespace

import pytest

from vllm_ascend_kv.options.connectors import handoff_options, store_options
from vllm_ascend_kv.options.mooncake_json import pool_settings
from vllm_ascend_kv.options.parsing import OptionError, log_once

GIB = 1 << 30


def config(name, role="kv_both", **options):
    return SimpleNamespace(kv_connector=name, kv_role=role, kv_connector_extra_config=options)


@pytest.mark.parametrize(
    ("name", "obeys"),
    [("MooncakeConnectorV2", True), ("MooncakeSFACompatibleConnector", True), ("MooncakePullConnector", False)],
)
def test_only_v2_chooses_its_mode_by_an_option(name, obeys):
    assert handoff_options(config(name, use_layerwise=True)).use_layerwise is obeys
    assert not handoff_options(config(name, use_layerwise="false")).use_layerwise


def test_the_lease_of_v2_is_how_long_an_offer_is_kept(monkeypatch):
    monkeypatch.setenv("VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", "480")
    assert handoff_options(config("MooncakeConnectorV2", kv_lease_duration=120)).offer_seconds == 120


def test_a_stray_key_is_ignored_under_an_old_name_unless_it_is_a_near_miss(log):
    log_once.cache_clear()
    assert handoff_options(config("MooncakeConnectorV1", lookup_rpc_port="0")) == handoff_options(config("other"))
    assert "'lookup_rpc_port' is ignored" in log.text
    for name, options in [("MooncakeConnectorV1", {"verfy": 1}), ("AscendKVPullConnector", {"lookup_rpc_port": 0})]:
        with pytest.raises(OptionError, match="unknown option"):
            handoff_options(config(name, **options))


def test_a_variable_without_effect_is_logged(log, monkeypatch):
    log_once.cache_clear()
    monkeypatch.setenv("VLLM_MOONCAKE_BOOTSTRAP_PORT", "1")
    handoff_options(config("other"))
    assert "VLLM_MOONCAKE_BOOTSTRAP_PORT" in log.text


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("RecomputeCPUOffloadConnector", {}, 2 * GIB),
        ("RecomputeCPUOffloadConnector", {"cpu_bytes_to_use": 4 * GIB}, GIB),
        ("RecomputeCPUOffloadConnector", {"cpu_bytes_to_use": GIB, "cpu_bytes_to_use_per_rank": 3 * GIB}, 3 * GIB),
        ("PreemptOffloadConnector", {}, 100 * 1000),
        ("PreemptOffloadConnector", {"offload_host_memory_ratio": 2.5}, 250 * 1000),
        ("PreemptOffloadConnector", {"offload_host_memory_ratio": 2.5, "cpu_bytes_to_use": 4 * GIB}, GIB),
        ("SimpleCPUOffloadConnector", {"lazy_offload": True}, 2 * GIB),
        ("SimpleCPUOffloadConnector", {"num_cpu_blocks": 7, "cpu_bytes_to_use_per_rank": GIB}, 7 * 1000),
        ("OffloadingConnector", {"cpu_bytes_to_use": 8.0 * GIB}, 2 * GIB),  # As --kv-offloading-size writes it.
        ("OffloadingConnector", {"num_cpu_blocks": 7, "block_size": 256}, 14 * 1000),
    ],
)
def test_a_host_offload_name_keeps_its_way_to_size_host_memory(name, options, size):
    parsed = store_options(config(name, **options))
    assert parsed.host_bytes(workers=4, device_blocks=100, block_size=128, block_bytes=1000) == size


@pytest.mark.parametrize(
    ("name", "role", "options", "load_and_save"),
    [
        ("PreemptOffloadConnector", "kv_consumer", {}, (False, False)),
        ("RecomputeCPUOffloadConnector", "kv_consumer", {"enable_offload_prefix_caching": True}, (True, True)),
        ("SimpleCPUOffloadConnector", "kv_producer", {}, (True, True)),
        ("OffloadingConnector", "kv_both", {"access_mode": "write"}, (False, True)),
        ("AscendStoreConnector", "kv_producer", {}, (True, True)),
        ("AscendKVStoreConnector", "kv_producer", {}, (False, True)),
    ],
)
def test_the_name_decides_what_is_loaded_and_saved(name, role, options, load_and_save):
    parsed = store_options(config(name, role, **options))
    assert (parsed.load, parsed.save, parsed.restore) == (*load_and_save, True)


def test_a_host_offload_name_joins_a_pool_only_if_told_to(tmp_path, monkeypatch):
    (tmp_path / "mooncake.json").write_text('{"master_server_address": "127.0.0.1:1"}')
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "mooncake.json"))
    monkeypatch.setenv("MOONCAKE_MASTER", "127.0.0.1:2")
    assert pool_settings(store_options(config("AscendStoreConnector")))
    assert pool_settings(store_options(config("OffloadingConnector"))) is None
    told = store_options(config("OffloadingConnector", master="127.0.0.1:3"))
    assert pool_settings(told).master_server_address == "127.0.0.1:3"


@pytest.mark.parametrize(
    "options", [{"kv_offload_backend": "disk"}, {"secondary_tiers": [{"type": "fs"}]}, {"spec_name": "FsSpec"}]
)
def test_offloading_to_a_disk_is_refused_with_a_remedy(options):
    with pytest.raises(OptionError, match=r"host memory only\. Remove it, or select the original"):
        store_options(config("OffloadingConnector", **options))
