"""Engines under the old names, where a name means more than an alias. The fake model checks every value."""

from types import SimpleNamespace

import pytest

from harness.rig.engine import RigEngine, expected_output, run
from harness.rig.handoffs import assert_hands_off
from harness.rig.stores import serve, settle, store_engine
from harness.serving.evidence import fresh_prompt, handoff_config
from harness.serving.pool import PoolServers
from vllm_ascend_kv.connectors.handoff import AscendKVPullConnector
from vllm_ascend_kv.connectors.handoff.worker import HandoffWorker
from vllm_ascend_kv.memory.layout import Unsupported

pytestmark = pytest.mark.both_vllms
B = 16
BLOCK_BYTES = 4 * B * 4 * 32 * 2 * 2


def old(name, role="both", **options):
    return {**handoff_config(role, name, **options), "kv_connector_module_path": "vllm_ascend_kv"}


@pytest.mark.parametrize("use_layerwise", [False, True])
def test_v2_watches_layers_only_with_use_layerwise(use_layerwise, monkeypatch):
    modes, construct = [], HandoffWorker.__init__
    monkeypatch.setattr(HandoffWorker, "__init__", lambda *given: modes.append(given[5]) or construct(*given))
    configs = (old("MooncakeConnectorV2", role, use_layerwise=use_layerwise) for role in ("producer", "consumer"))
    with RigEngine(next(configs)) as p, RigEngine(next(configs)) as d:
        assert_hands_off(p, d, fresh_prompt(5 * B))
    assert modes == [use_layerwise] * 2


@pytest.mark.emulated
@pytest.mark.parametrize(("name", "layout"), [("MooncakeConnectorV2", "HND"), ("MooncakeConnectorV1", None)])
def test_a_name_asks_for_the_layout_that_vllm_ascends_connector_does(name, layout):
    def required(use_mla):
        config = SimpleNamespace(kv_transfer_config=SimpleNamespace(kv_connector=name))
        config.model_config = SimpleNamespace(use_mla=use_mla)
        return AscendKVPullConnector.get_required_kvcache_layout(config)

    assert (required(use_mla=False), required(use_mla=True)) == (layout, None)


@pytest.mark.parametrize(
    ("config", "blocks"),
    [
        (old("SimpleCPUOffloadConnector", cpu_bytes_to_use=10 * BLOCK_BYTES), 10),
        (old("OffloadingConnector", num_cpu_blocks=9), 9),
        (old("PreemptOffloadConnector", offload_host_memory_ratio=0.5, enable_offload_prefix_caching=True), 12),
    ],
    ids=["bytes in all", "blocks", "ratio"],
)
def test_a_host_offload_name_is_a_host_tier_of_the_size_it_asks_for(config, blocks, monkeypatch):
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", "/no/such/mooncake.json")
    with store_engine(config, tp=2, num_blocks=24) as engine:
        prompt = fresh_prompt(14 * B + 1)
        assert [serve(engine, prompt), serve(engine, prompt)] == [(0, 0), (blocks * B, 0)]


def test_preempt_offload_restores_but_reuses_no_prefix():
    with store_engine(old("PreemptOffloadConnector", "consumer"), num_blocks=12) as engine:
        prompts = [fresh_prompt(3 * B), fresh_prompt(3 * B)]
        requests = [engine.submit(prompt, max_tokens=4 * B) for prompt in prompts]
        settle(engine)
        assert [list(each.output_token_ids) for each in requests] == [expected_output(each, 4 * B) for each in prompts]
        assert engine.metric("restored_tokens_total") > 0
        assert serve(engine, prompts[1]) == (0, 0)


def test_a_store_and_a_host_offload_connector_of_another_size_run_side_by_side():
    children = old("AscendStoreConnector", host_size=2 * BLOCK_BYTES), old("OffloadingConnector", num_cpu_blocks=9)
    with store_engine(handoff_config("both", "MultiConnector", connectors=list(children))) as engine:
        prompt = fresh_prompt(5 * B + 1)
        for _ in range(2):
            request = engine.submit(prompt, max_tokens=3)
            run(engine)
            assert list(request.output_token_ids) == expected_output(prompt)
        assert engine.metric("tokens_total", "host") == 2 * B


def test_engines_share_the_pool_only_under_one_cache_prefix():
    with PoolServers() as pool:
        prompt, hits = fresh_prompt(3 * B + 1), []
        for prefix in ("monday", "tuesday", "monday"):
            with store_engine(pool.config(cache_prefix=prefix)) as engine:
                hits.append(serve(engine, prompt))
        assert hits == [(0, 0), (0, 0), (0, 3 * B)]


def test_sparse_offload_which_the_name_v2_admits_is_refused():
    def configure(vllm_config):
        vllm_config.additional_config = {"sparse_kv_offload_config": {"enabled": True}}

    with pytest.raises(Unsupported, match="sparse_kv_offload_config is not supported"):
        RigEngine(old("MooncakeConnectorV2", "consumer"), configure=configure)
