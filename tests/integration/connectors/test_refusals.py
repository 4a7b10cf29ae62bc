"""What is not supported stops an engine at start-up, with a message that names it."""

import dataclasses
from types import SimpleNamespace

import pytest
from vllm.config import PoolerConfig

from harness.rig.engine import IS_OLD_VLLM, RigEngine
from harness.rig.fake_model import layers_of
from harness.serving.evidence import handoff_config as config
from vllm_ascend_kv.connectors import compat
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
        ({"tp": 2, "dcp": 2, "interleave": 5}, "--cp-kv-cache-interleave-size 5 does not divide"),
        (setting("cache_config", calculate_kv_scales=True), "--calculate-kv-scales"),
        (setting("cache_config", kv_sharing_fast_prefill=True), "--kv-sharing-fast-prefill"),
        (setting("cache_config", use_replayssm=True), "--use-replayssm"),
        ({"layers": layers_of("state"), **setting("cache_config", mamba_cache_mode="all")}, "--mamba-cache-mode all"),
        (setting("", additional_config={"enable_kvpp": True}), "enable_kvpp"),
        (setting("", additional_config={"hamming_sparse": {"enabled": True}}), "hamming_sparse"),
        (setting("model_config", pooler_config=PoolerConfig(seq_pooling_type="MEAN")), "this model's pooling"),
        (nz("false"), "enable_kv_nz must be true or false"),
        (spec_named("AscendSinkSpec"), "kind AscendSinkSpec"),
        (spec_named("OffloadedSpec", store_on_host=True), "store_on_host"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_is_refused(settings, message):
    with pytest.raises(Unsupported, match=message):
        RigEngine(config("consumer"), **settings)


def test_an_nz_engine_may_not_be_asked_to_prefill():
    with pytest.raises(Unsupported, match="enable_kv_nz cannot prefill"):
        RigEngine(config("both"), **nz())


@pytest.mark.skipif(not IS_OLD_VLLM, reason="later releases tell a connector of sleep")
def test_vllm_023_may_not_sleep():
    with pytest.raises(Unsupported, match=r"--enable-sleep-mode needs vLLM 0\.35"):
        RigEngine(config("consumer"), **setting("model_config", enable_sleep_mode=True))


def test_sparse_attention_with_pcp_is_refused_where_vllm_ascend_023_gives_wrong_tokens(monkeypatch):
    def sparse(vllm_config):
        vllm_config.model_config.hf_text_config = SimpleNamespace(index_topk=2048)

    monkeypatch.setattr(compat, "has_faulty_sparse_pcp", lambda: True)
    with pytest.raises(Unsupported, match=r"needs --no-enable-prefix-caching and --no-enable-chunked-prefill$"):
        RigEngine(config("producer"), layers=layers_of("mla"), pcp=2, configure=sparse)
