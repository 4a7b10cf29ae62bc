"""A prefill engine with a bfloat16 cache feeds a decode engine with an int8 one, which cannot prefill."""

import urllib.error
from collections import Counter
from functools import partial

import pytest

from harness.serving.engines import assert_same_answer, complete, post
from harness.serving.evidence import assert_drained, loaded_tokens
from tests.support.ascend.engines import (
    BLOCK,
    IS_OLD,
    assert_grows,
    decoder,
    deployment,
    engine,
    fresh,
    prefiller,
    prompt_tokens,
    serving,
    together,
)

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]

FLAGS = (
    *("--dtype", "bfloat16", "--kv-cache-memory-bytes", 8 << 20, "--max-logprobs", 512),
    *("--worker-extension-cls", "tests.support.ascend.quantisation_probe.QuantisationProbe"),
)
PROBED = {"VLLM_SERVER_DEV_MODE": "1"}
INT8 = () if IS_OLD else ("--kv-cache-dtype", "int8")
PLAIN_LAYER = () if IS_OLD else ("--kv-cache-dtype-skip-layers", 2)
ONLY_ON_OLD = pytest.mark.skipif(not IS_OLD, reason="vllm-ascend 0.35 warms up with a prefill, which this D dies of")
TP2 = ("--tensor-parallel-size", 2)
INTERLEAVE = ("--cp-kv-cache-interleave-size", BLOCK) if IS_OLD else ()
DCP2, PCP2 = (
    (*TP2, "--decode-context-parallel-size", 2, *INTERLEAVE),
    ("--prefill-context-parallel-size", 2, *INTERLEAVE),
)
TOLERANCE = 0.08


def digests(server, kind):
    results = post(f"{server.url}/collective_rpc", {"method": f"{kind}_digests"})["results"]
    return {digest for rank in results for digest in rank}


def assert_bytes_arrive(url, p, d):
    """In each tensor and head, D has two full blocks as vllm-ascend's own functions make them from P's."""
    known = digests(p, "converted")
    complete(url, fresh(2 * BLOCK + 40))
    expected, stored = digests(p, "converted") - known, digests(d, "stored")
    arrived = Counter(digest.split()[0] for digest in expected & stored)
    assert {digest.split()[0] for digest in stored} == {place for place, blocks in arrived.items() if blocks >= 2}


def assert_refuses_to_prefill(d, *lengths):
    for length in lengths:
        computed = prompt_tokens(d, "local_compute")
        with pytest.raises(urllib.error.HTTPError) as refusal:
            complete(d.url, fresh(length))
        assert refusal.value.code == 500 and prompt_tokens(d, "local_compute") == computed
    assert_grows(partial(d.metric, "ascend_kv_failures_total", cause="cannot_prefill"), 0, len(lengths))


def distributions(url, prompts):
    """Of each prompt's next token. Rounding can swap two likely tokens, so the tokens themselves say little."""
    answers = together(url, prompts, max_tokens=2, logprobs=512)
    return [answer["choices"][0]["logprobs"]["top_logprobs"][0] for answer in answers]


def distance(ours, theirs):
    return sum(abs(ours[token] - theirs[token]) for token in theirs) / len(theirs)


def assert_close_to(reference, url, d):
    """The answers are those of `reference` but for rounding, and much closer to them than if one block were wrong."""
    prompts, before = [*map(fresh, (5, BLOCK, BLOCK + 1, 257, 300, 200))], loaded_tokens(d)
    answers = distributions(url, prompts)
    assert_grows(partial(loaded_tokens, d), before, sum(len(prompt) - 1 for prompt in prompts))
    right = [*map(distance, answers, distributions(reference.url, prompts))]
    wrong = distance(answers[-1], *distributions(reference.url, [fresh(BLOCK) + prompts[-1][BLOCK:]]))
    assert max(right) < TOLERANCE < wrong


@pytest.mark.parametrize(
    ("model", "on_p", "on_d", "graphs"),
    [
        pytest.param("gqa-c8", (), INT8, None, id="eager"),
        pytest.param("gqa-c8", (), INT8, "FULL_DECODE_ONLY", id="full-graphs"),
        pytest.param("gqa-c8", TP2, INT8, None, id="tp-2-to-1"),
        pytest.param("gqa-c8", (), (*INT8, *TP2), None, id="tp-1-to-2"),
        pytest.param("gqa-partly-c8", (), (), None, id="one-plain-layer"),
    ],
)
def test_c8(model, on_p, on_d, graphs):
    p, d = prefiller(model, *FLAGS, *on_p, env=PROBED), decoder(model, *FLAGS, *on_d, env=PROBED, graphs=graphs)
    with serving(engine(model, None, *FLAGS)) as (lone,), deployment(p, d) as (url, _, _):
        assert_bytes_arrive(url, p, d)
        assert_refuses_to_prefill(d, 1, 140)
        assert_close_to(lone, url, d)
        if TP2[0] not in on_p + on_d:  # Its sums round differently.
            # A lone engine can prefill. After a hit on all but the last token, it is in D's position exactly.
            for length in (BLOCK + 1, 2 * BLOCK + 1):
                complete(lone.url, (prompt := fresh(length))[:-1], max_tokens=1)
                assert_same_answer(complete(url, prompt), complete(lone.url, prompt))
        assert_drained(p, d)


@pytest.mark.parametrize(
    ("model", "on_p", "on_d", "graphs"),
    [
        pytest.param("mla-fa-quant", (), (), None, id="eager"),
        pytest.param("mla-fa-quant", (), TP2, None, id="tp-1-to-2"),
        pytest.param("mla-fa-quant", DCP2, (), None, id="dcp-2-to-1"),
        pytest.param("mla-fa-quant", PCP2, (), None, id="pcp-2-to-1"),
        pytest.param("mla-fa-quant", (), (), "FULL_DECODE_ONLY", id="full-graphs", marks=ONLY_ON_OLD),
        pytest.param("mla-partly-fa-quant", (), PLAIN_LAYER, None, id="one-plain-layer"),
    ],
)
def test_fa_quant(model, on_p, on_d, graphs):
    """Only a decode engine has the int8 cache, so the reference is a lone engine with a bfloat16 one."""
    p = prefiller(model, *FLAGS, *on_p, env=PROBED)
    d = decoder(model, *FLAGS, *INT8, *on_d, env=PROBED, graphs=graphs)
    with deployment(p, d) as (url, _, _):
        assert_bytes_arrive(url, p, d)
        assert_refuses_to_prefill(d, 140)
        with serving(engine(model, None, *FLAGS)) as (lone,):
            assert_close_to(lone, url, d)
        assert_drained(p, d)


@pytest.mark.parametrize(
    ("side", "model", "flags", "name"),
    [
        pytest.param(prefiller, "gqa-c8", PCP2, "a C8 cache", id="c8-pcp-on-p"),
        pytest.param(decoder, "gqa-c8", (*INT8, *PCP2), "a C8 cache", id="c8-pcp-on-d"),
        pytest.param(decoder, "mla-fa-quant", (*INT8, *DCP2), "an int8 FA-quant cache", id="fa-quant-dcp-on-d"),
    ],
)
def test_context_parallelism_that_vllm_ascend_admits_and_mishandles_is_refused(side, model, flags, name):
    with pytest.raises(RuntimeError, match=f"context parallelism with {name}"):
        side(model, *FLAGS, *flags).wait()
