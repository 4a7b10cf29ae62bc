"""The hand-off inside vllm-ascend, for each kind of cache, parallelism and model runner."""

import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.serving.engines import complete
from harness.serving.evidence import assert_drained, handoff_config, loaded_tokens
from tests.support.ascend.engines import (
    CACHED_STATES,
    IS_OLD,
    MTP,
    RECOMPUTE_SCHEDULER,
    assert_hands_off,
    assert_right,
    decoder,
    deployment,
    engine,
    fresh,
    host_store,
    not_on_old,
    prefiller,
    serving,
    together,
)
from tests.support.connectors.multi import multi_config
from tests.support.routers.metaserver import Metaserver

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]

TP2, PP2 = ("--tensor-parallel-size", 2), ("--pipeline-parallel-size", 2)


def case(name, model="gqa", both=None, on_p=None, on_d=None, marks=()):
    """The dictionaries hold arguments of `engine`, with its flags under "flags"."""
    return pytest.param(model, (both or {}) | (on_p or {}), (both or {}) | (on_d or {}), id=name, marks=marks)


def start(side, model, flags=(), **settings):
    return side(model, *flags, **settings)


@pytest.mark.parametrize(
    ("model", "on_p", "on_d"),
    [
        case("layerwise"),
        case("full-graphs", both={"graphs": "FULL_DECODE_ONLY"}),
        case("piecewise-graphs", both={"graphs": "PIECEWISE"}),
        case("tp-2-to-1", on_p={"flags": TP2}),
        case("tp-1-to-2", on_d={"flags": TP2}),
        case("pp-2-to-1", on_p={"flags": PP2}),
        case("hnd", both={"env": {"VLLM_KV_CACHE_LAYOUT": "HND"}}, marks=not_on_old("it has no such layout")),
        case(
            "runner-v2",
            both={"env": {"VLLM_USE_V2_MODEL_RUNNER": "1"}},
            marks=pytest.mark.skipif(not IS_OLD, reason="every other test has this runner"),
        ),
        case("sliding", "sliding"),
        case("mla", "mla"),
        case("mla-nz", "mla", on_d={"additional": {"enable_kv_nz": True}}),
        case("mla-mtp", "mla-mtp", both={"flags": MTP}, on_d={"additional": RECOMPUTE_SCHEDULER}),
        case("mla-w8a8", "mla-w8a8", marks=not_on_old("its MLAPO is not emulated")),
        case("sfa", "sfa"),
        case("gdn", "gdn"),
        case("gdn-mtp", "gdn", both={"flags": MTP}),
        case("gdn-wide", "gdn-wide", both={"flags": CACHED_STATES}),
    ],
)
def test_a_handoff(model, on_p, on_d):
    with deployment(start(prefiller, model, **on_p), start(decoder, model, **on_d)) as deployed:
        assert_hands_off(*deployed)


def test_the_pull_connector():
    engines = (engine("gqa", handoff_config(role, "AscendKVPullConnector")) for role in ("producer", "consumer"))
    with deployment(*engines) as deployed:
        assert_hands_off(*deployed)


def test_beside_the_store_in_the_multi_connector():
    p = engine("gqa", multi_config(handoff_config("producer"), host_store()))
    d = engine("gqa", multi_config(handoff_config("consumer"), host_store("consumer")))
    with deployment(p, d) as deployed:
        assert_hands_off(*deployed)
        assert p.metric("ascend_kv_saved_tokens_total") > 0


def p_with_other_weights(model):
    return engine(model, handoff_config("producer", weights_id="other"))


@pytest.mark.parametrize(
    ("model", "additional"),
    [
        pytest.param("gqa", None, id="gqa"),
        pytest.param("gqa", RECOMPUTE_SCHEDULER, id="recompute-scheduler"),
        pytest.param("gdn", None, id="gdn"),
    ],
)
def test_a_failed_load_fails_only_its_request(model, additional):
    with serving(p_with_other_weights(model), decoder(model, additional=additional)) as (p, d):
        with Metaserver(p.url, d.url) as router, ThreadPoolExecutor() as threads:
            replies = [threads.submit(complete, router.url, fresh(length)) for length in (128, 129, 300)]
            errors = [reply.exception() for reply in replies]
        assert all(isinstance(error, urllib.error.HTTPError) and error.code == 500 for error in errors), errors
        assert_drained(d)
        prompt = fresh(300)
        assert_right(d, [complete(d.url, prompt)], [prompt])


def test_a_failed_load_is_recomputed_under_that_policy():
    with serving(p_with_other_weights("gqa"), engine("gqa", handoff_config("consumer", policy="recompute"))) as (p, d):
        prompts = [*map(fresh, (128, 129, 300))]
        with Metaserver(p.url, d.url) as router:
            assert_right(d, together(router.url, prompts), prompts)
        assert loaded_tokens(d) == 0 and d.metric("ascend_kv_failures_total") >= len(prompts)
        assert_drained(d)
