"""With C8 and FA-quant models, a decode engine cannot prefill. With C8, a prefill engine cannot decode."""

from types import SimpleNamespace

import pytest

from harness.rig.engine import IS_OLD_VLLM, RequestStatus, RigEngine, run
from harness.rig.fake_model import layers_of
from harness.rig.handoffs import PREFILL, assert_hands_off, both_at_once, fresh, pair
from harness.serving.evidence import handoff_config
from harness.serving.pool import store_config
from tests.support.connectors.multi import BYSTANDER
from vllm_ascend_kv.memory.layout import Unsupported

pytestmark = pytest.mark.both_vllms
B = 16
GQA, MLA = layers_of("full", "full"), layers_of("mla")
BY_FLAG = pytest.mark.skipif(IS_OLD_VLLM, reason="vllm-ascend 0.23 goes by the chip")


def c8(vllm_config):
    vllm_config.quant_config = SimpleNamespace(enable_c8_quant=True)
    if vllm_config.kv_transfer_config.kv_role == "kv_consumer":
        vllm_config.cache_config.cache_dtype = "int8"


def fa_quant(vllm_config):
    vllm_config.quant_config = SimpleNamespace(enable_fa_quant=True)
    vllm_config.cache_config.cache_dtype = "int8"
    vllm_config.model_config.__class__ = type("MLA", (type(vllm_config.model_config),), {"use_mla": True})


def nz(vllm_config):
    vllm_config.additional_config = {"enable_kv_nz": True}


def assert_refused(engine, request, log, reason):
    run(engine)
    assert (request.status, engine.computed_tokens[request.request_id]) == (RequestStatus.FINISHED_ERROR, 0)
    assert reason in log.text


def test_c8_engines_serve_only_hand_offs(log):
    with pair(GQA, configure=c8) as (p, d):
        assert_refused(d, d.submit(fresh(20)), log, "with a C8 cache")
        assert_refused(d, d.submit(fresh(1)), log, "its prompt has only one token")
        assert_refused(p, p.submit(fresh(20)), log, "this engine cannot decode")
        for params in ({"do_remote_decode": "yes"}, {"do_remote_decode": True, "do_remote_prefill": True}):
            assert_refused(p, p.submit(fresh(20), params), log, "this engine cannot decode")
        for length in (2, 64, 65):
            assert_hands_off(p, d, fresh(length))


@pytest.mark.parametrize("layers", [GQA, layers_of("state", "full")], ids=["fills a block", "is handed off"])
def test_a_token_that_a_c8_prefill_engine_computes_alone_is_never_used(layers):
    is_plain = layers is GQA
    with pair(layers, configure=c8, max_batched_tokens=31, prefix_caching=is_plain) as (p, d):
        _, request = both_at_once(p, d, prompt := fresh(32 if is_plain else 33))
        run(p, d)
        assert (request.status, p.used_blocks, d.used_blocks) == (RequestStatus.FINISHED_ERROR, 0, 0)
        before = sum(p.computed_tokens.values())
        assert_hands_off(p, d, prompt + fresh(10))
        assert sum(p.computed_tokens.values()) - before >= len(prompt) + 9


def test_a_store_beside_another_packages_connector_does_not_save_such_a_token():
    children = [store_config("producer", host_size="8MiB"), BYSTANDER]
    config = {"kv_connector": "MultiConnector", "kv_role": "kv_producer"}
    config["kv_connector_extra_config"] = {"connectors": children}
    with RigEngine(config, layers=GQA, configure=c8, max_batched_tokens=31, prefix_caching=False) as p:
        p.submit(fresh(2 * B), PREFILL)
        run(p)
        assert p.metric("saved_tokens_total", "host") == B


@BY_FLAG
def test_an_int8_fa_quant_decoder_does_not_prefill(log):
    with RigEngine(handoff_config("consumer"), layers=MLA, configure=fa_quant) as d:
        assert_refused(d, d.submit(fresh(20)), log, "with FA-quant")


@pytest.mark.parametrize("ranks", [{"pcp": 2}, {"tp": 2, "dcp": 2}], ids=["pcp", "dcp"])
@pytest.mark.parametrize(
    ("role", "configure", "name"),
    [
        ("producer", c8, "a C8 cache"),
        ("consumer", c8, "a C8 cache"),
        pytest.param("consumer", fa_quant, "an int8 FA-quant cache", marks=BY_FLAG),
        ("consumer", nz, "enable_kv_nz"),
    ],
)
def test_context_parallelism_is_refused_where_vllm_ascend_mishandles_the_cache(role, configure, name, ranks):
    with pytest.raises(Unsupported, match=f"context parallelism with {name}"):
        RigEngine(handoff_config(role), layers=MLA, configure=configure, **ranks)


def test_an_fa_quant_prefill_engine_may_have_context_parallelism():
    with RigEngine(handoff_config("producer"), layers=MLA, configure=fa_quant, tp=2, dcp=2) as p:
        request = p.submit(fresh(20), max_tokens=1)
        run(p)
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
