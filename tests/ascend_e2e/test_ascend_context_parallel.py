"""Context parallelism inside vllm-ascend: a prompt's blocks are dealt out to the ranks, on either side."""

import pytest

from harness.serving.engines import complete
from harness.serving.evidence import handoff_config, loaded_tokens
from tests.support.ascend import engines
from tests.support.ascend.engines import (
    BLOCK,
    IS_OLD,
    MTP,
    RECOMPUTE_SCHEDULER,
    TOLERANCES,
    assert_grows,
    assert_hands_off,
    assert_right,
    decoder,
    deployment,
    engine,
    fresh,
    not_on_old,
    prefiller,
)
from tests.support.models.for_context_parallelism import hybrid_with_one_kv_head, one_kv_head, shared_indexer
from tests.support.models.variants import VARIANTS

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]

GQA_HAS_DCP = pytest.mark.skipif(not IS_OLD, reason="vllm-ascend 0.35 has DCP only for MLA")
HAS_DSA_CP = pytest.mark.skipif(not IS_OLD, reason="vllm-ascend 0.35 has PCP in its place")
IN_FLOAT32 = not_on_old("in float16, rounding changes which tokens a later layer's indexer picks")
MLA_DRAFTS = not_on_old("with MLA and DCP, its second draft step crashes even a lone engine")
# Ranks that round to 16 bits could break a near tie differently. The log-probabilities are still the model's own.
FORCED = {"allowed_token_ids": [100]}


def ranks(tp=1, dcp=1, pcp=1):
    """Arguments of `engine`, with its flags under "flags"."""
    flags = ("--tensor-parallel-size", tp, "--decode-context-parallel-size", dcp)
    flags += ("--prefill-context-parallel-size", pcp)
    if IS_OLD and dcp * pcp > 1:  # 0.35 finds the interleave by itself, but only when it plans the cache.
        flags += ("--cp-kv-cache-interleave-size", BLOCK)
    return {"flags": flags}


PLAIN, DCP2, DCP4, PCP2 = ranks(), ranks(tp=2, dcp=2), ranks(tp=4, dcp=4), ranks(pcp=2)
# The TP ranks split a prefill's tokens, and gather their KV.
DSA_CP = {
    "flags": ("--tensor-parallel-size", 2, "--enable-expert-parallel"),
    "additional": {"enable_dsa_cp": True, "enable_flashcomm1": True},
}
DECODE_ONLY = {"additional": RECOMPUTE_SCHEDULER}
# With any other scheduler, 0.23 takes the prompt's last token for a prefill, and yet runs it in a decode's graph.
IN_GRAPHS = {"graphs": "FULL_DECODE_ONLY"} | (DECODE_ONLY if IS_OLD else {})
# With PCP, a D of 0.23 lays out a batch's slots for MLAPO even if its weights rule that out.
NO_MLAPO = {"enable_mlapo": False} if IS_OLD else {}


def drafting(settings):
    return settings | {"flags": (*settings["flags"], *MTP)}


def for_sparse(settings):
    """With PCP, 0.23's sparse attention miscounts the tokens that a prefill has behind it, so it gets none."""
    in_one_step = ("--max-num-batched-tokens", 1024, "--no-enable-prefix-caching", "--no-enable-chunked-prefill")
    flags = (*in_one_step, "--block-size", BLOCK) if IS_OLD else ()
    return settings | {"flags": (*settings["flags"], *flags)}


def start(side, model, flags, **settings):
    return side(model, *flags, **settings)


@pytest.fixture
def model(request, monkeypatch):
    if request.param == "gqa":
        return one_kv_head("gqa")
    if request.param != "shared-indexer":
        return request.param
    path = shared_indexer()
    if IS_OLD:
        monkeypatch.setattr(engines, "_FLOAT16", (path,))
        monkeypatch.setitem(TOLERANCES, path, 3e-2)
    return path


def case(model, name, on_p, on_d, marks=()):
    return pytest.param(model, on_p, on_d, id=f"{model}-{name}", marks=marks)


@pytest.mark.parametrize(
    ("model", "on_p", "on_d"),
    [
        case("shared-indexer", "dcp-2-to-2", drafting(DCP2), drafting(DCP2) | IN_GRAPHS | DECODE_ONLY),
        case("shared-indexer", "pcp-to-dcp", for_sparse(PCP2), DCP2),
        case("shared-indexer", "dcp-to-pcp", DCP2, for_sparse(PCP2) | {"additional": RECOMPUTE_SCHEDULER | NO_MLAPO}),
        case("shared-indexer", "pcp-with-dcp-to-1", for_sparse(ranks(tp=2, pcp=2, dcp=2 if IS_OLD else 4)), PLAIN),
        case("shared-indexer", "dsa-cp-to-1", DSA_CP, PLAIN, HAS_DSA_CP),
        case("sfa", "dcp-2-to-1", DCP2, PLAIN, IN_FLOAT32),
        case("sfa", "dcp-1-to-2", PLAIN, DCP2, IN_FLOAT32),
        case("gqa", "dcp-2-to-1", DCP2, PLAIN, GQA_HAS_DCP),
        case("gqa", "dcp-1-to-2", PLAIN, DCP2 | IN_GRAPHS, GQA_HAS_DCP),
        case("gqa", "pcp-2-to-1", PCP2, PLAIN),
        case("gqa", "pcp-1-to-2", PLAIN, PCP2),
        case("mla", "dcp-2-to-1", DCP2, PLAIN),
        case("mla", "dcp-1-to-2", PLAIN, DCP2 | IN_GRAPHS),
        case("mla", "dcp-4-to-2", DCP4, DCP2),
        case("mla", "dcp-2-of-tp-4-to-2", ranks(tp=4, dcp=2), DCP2),
        case("mla", "pcp-to-dcp", PCP2, DCP2),
        case("mla-mtp", "dcp-2-to-2", drafting(DCP2), drafting(DCP2) | DECODE_ONLY, MLA_DRAFTS),
    ],
    indirect=["model"],
)
def test_a_handoff(model, on_p, on_d):
    with deployment(start(prefiller, model, **on_p), start(decoder, model, **on_d)) as deployed:
        assert_hands_off(*deployed, max_tokens=4, **FORCED if model in TOLERANCES else {})


@pytest.mark.skipif(not IS_OLD, reason="vllm-ascend 0.35 refuses context parallelism for this model")
def test_a_hybrid_model(monkeypatch):
    name = "gdn-one-kv-head"
    monkeypatch.setitem(VARIANTS, f"{name}-as-released", ("gdn", hybrid_with_one_kv_head))
    with deployment(start(prefiller, name, **DCP2), start(decoder, name, **DCP2, **DECODE_ONLY)) as deployed:
        assert_hands_off(*deployed, max_tokens=4)


def test_the_pull_connector():
    sides = (("producer", DCP2), ("consumer", PCP2))
    p, d = (engine("mla", handoff_config(role, "AscendKVPullConnector"), *side["flags"]) for role, side in sides)
    with deployment(p, d) as deployed:
        assert_hands_off(*deployed, max_tokens=4, **FORCED)


@pytest.mark.parametrize("model", ["shared-indexer"], indirect=True)
def test_the_answer_is_wrong_if_ranks_load_each_others_tokens(model):
    swapped = ("--worker-extension-cls", "tests.support.ascend.swapped_shards.SwappedShards")
    with deployment(prefiller(model), decoder(model, *DCP2["flags"], *swapped)) as (url, _, d):
        prompt = fresh(200)
        answer = complete(url, prompt, **FORCED)
        assert_grows(lambda: loaded_tokens(d), 0, len(prompt) - 1)
        with pytest.raises(AssertionError, match="log-probabilities differ"):
            assert_right(d, [answer], [prompt], **FORCED)
