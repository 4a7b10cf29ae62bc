"""What is not supported stops an engine at start-up, with a message that names it."""

import dataclasses

import pytest
from vllm.config import PoolerConfig

from harness.rig.engine import IS_OLD_VLLM, RigEngine
from harness.rig.fake_model import layers_of
from harness.serving.evidence import handoff_config as config
from vllm_ascend_kv.memory.layout import Unsupported

pytestmark = pytest.mark.both_vllms


def setting(part, **fields):
    return {"configure": lambda vllm_config: vars(getattr(vllm_config, part) if part else vllm_config).update(fields)}


def spec_named(name, **attributes):
    def spec_of(layer, tp, block_size):
        plain = RigEngine._default_spec(None, layer, tp, block_size)
        fields = {field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}
        return type(name, (type(plain),), attributes)(**fields)

    return {"spec_of": spec_of}


def nz(value=True):
    return {"layers": layers_of("mla"), **setting("", additional_config={"enable_kv_nz": value})}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (setting("parallel_config", decode_context_parallel_size=2), "decode_context_parallel_size is 2"),
        (setting("parallel_config", prefill_context_parallel_size=2), "prefill_context_parallel_size is 2"),
        (setting("model_config", enable_sleep_mode=True), "--enable-sleep-mode"),
        (setting("cache_config", calculate_kv_scales=True), "--calculate-kv-scales"),
        (setting("cache_config", kv_sharing_fast_prefill=True), "--kv-sharing-fast-prefill"),
        (setting("cache_config", use_replayssm=True), "--use-replayssm"),
        ({"layers": layers_of("state"), **setting("cache_config", mamba_cache_mode="all")}, "--mamba-cache-mode all"),
        (setting("", additional_config={"enable_kvpp": True}), "enable_kvpp"),
        (setting("", additional_config={"hamming_sparse": {"enabled": True}}), "hamming_sparse"),
        (setting("model_config", pooler_config=PoolerConfig(seq_pooling_type="MEAN")), "this model's pooling"),
        (nz("false"), "enable_kv_nz must be true or false"),
        (spec_named("AscendCircularBufferSpec"), "kind AscendCircularBufferSpec"),
        (spec_named("OffloadedSpec", store_on_host=True), "store_on_host"),
        (spec_named("ReplayedSpec", prefix_replay_tokens=128), "prefix_replay_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_is_refused(settings, message):
    with pytest.raises(Unsupported, match=message):
        RigEngine(config("consumer"), **settings)


def test_an_nz_engine_may_not_be_asked_to_prefill():
    with pytest.raises(Unsupported, match="enable_kv_nz cannot prefill"):
        RigEngine(config("both"), **nz())


@pytest.mark.skipif(not IS_OLD_VLLM, reason="later releases can fail such a load")
@pytest.mark.parametrize(
    ("kind", "advice"), [("window", "groups; pass --disable-hybrid-kv-cache-manager"), ("state", "groups; use vLLM")]
)
@pytest.mark.parametrize("role", ["consumer", "both"])
def test_vllm_023_does_not_load_into_several_groups(role, kind, advice):
    with pytest.raises(Unsupported, match=advice):
        RigEngine(config(role), layers=layers_of(kind, "full"))


def test_sleep_is_declared_unsupported():
    with RigEngine(config("consumer")) as d:
        assert not d.scheduler.connector.supports_sleep_mode(d.config.kv_transfer_config)
