"""Conversations that move between engines through the pool, for the caches that are more than plain attention."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest

from harness.serving.engines import assert_same_answer, complete, post, token_ids
from harness.serving.evidence import eventually, handoff_config
from harness.serving.pool import PoolServers
from tests.ascend_e2e import test_ascend_compressed as compressed
from tests.ascend_e2e.test_ascend_context_parallel import DCP2
from tests.ascend_e2e.test_ascend_states import MAMBA2, TP2
from tests.ascend_e2e.test_ascend_states import drafts as mtp
from tests.support.ascend.conversations import ANSWER, converse, has_published, hit_step
from tests.support.ascend.engines import (
    BLOCK,
    CACHED_STATES,
    IS_OLD,
    TOLERANCES,
    assert_grows,
    deployment,
    engine,
    fresh,
    host_store,
    not_on_old,
    prompt_tokens,
    serving,
)
from tests.support.connectors.multi import multi_config

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]

LONG = ("--max-model-len", 2048)


@pytest.fixture(scope="module")
def pool():
    with PoolServers("1GB") as servers:
        yield servers


@cache
def reference(model):
    return engine(model, None, "--no-enable-prefix-caching", *LONG).wait()


def drafts(count, **settings):
    """With async scheduling, vLLM 0.23 frees a decoded boundary's state before the accepted tokens are known."""
    return *mtp(count, **settings), *["--no-async-scheduling"] * IS_OLD


@pytest.mark.parametrize(
    ("model", "first", "second"),
    [
        pytest.param("gdn-wide", (*CACHED_STATES, *TP2), CACHED_STATES, id="gdn-tp-2-and-1"),
        pytest.param("gdn-wide", (*CACHED_STATES, *drafts(1)), (*CACHED_STATES, *drafts(3)), id="gdn-drafts-1-and-3"),
        pytest.param("mamba2-one-group", (*CACHED_STATES, *TP2), CACHED_STATES, id="mamba2-tp-2-and-1", marks=MAMBA2),
        pytest.param("mla", DCP2["flags"], TP2, id="mla-dcp-and-a-shared-tier"),
    ],
)
def test_a_conversation_moves_between_engines(pool, model, first, second):
    config = pool.config(save_decode_cache=True)
    with serving(engine(model, config, *LONG, *first), engine(model, config, *LONG, *second)) as engines:
        converse(engines, reference(model))


@not_on_old("it cannot be made to accept drafts")
def test_a_snapshot_is_right_where_accepted_drafts_cross_a_boundary(pool):
    """The first engine accepts every draft, so its own tokens are not the model's. Its state must still be theirs."""
    config = pool.config(save_decode_cache=True)
    accepting = drafts(3, rejection_sample_method="synthetic", synthetic_acceptance_rates=[1, 1, 1])
    starting = (engine("gdn-wide", config, *LONG, *CACHED_STATES, *flags) for flags in (accepting, drafts(3)))
    with serving(*starting) as engines:
        converse(engines, reference("gdn-wide"), turns=2, unchecked=engines[0])
        assert engines[0].metric("vllm:spec_decode_num_accepted_tokens_total") >= 3


@pytest.mark.parametrize("model", compressed.BOTH)
def test_deepseek_v4_moves_between_engines(pool, model):
    config = pool.config(save_decode_cache=True, host_size="512MiB")
    flags = ["--no-enable-prefix-caching", *["--no-swa-bounded-replay"] * (model is compressed.V41)]
    with serving(model.engine(config, *flags), model.engine(config, *flags)) as (writer, reader):
        prompt = fresh((step := hit_step(writer)) - 3)
        prompt += token_ids(complete(writer.url, prompt, **ANSWER)) + fresh(30)
        eventually(partial(has_published, writer))
        # The second prompt ends with the boundary, so its hit ends within a compressed row.
        for turn in (prompt, prompt[:step])[: 2 if model is compressed.V4 else 1]:
            expected = complete(model.lone.url, turn, **ANSWER)
            assert_same_answer(complete(reader.url, turn, **ANSWER), expected)
        assert_grows(partial(reader.metric, "ascend_kv_tokens_total", path="pool"), 0, step)
        assert prompt_tokens(reader, "local_compute") <= len(prompt) - step + 1


@compressed.NO_V41
def test_under_bounded_replay_a_pool_hit_answers_as_a_lone_engines_own_hit(pool):
    config = pool.config(host_size="512MiB")
    with serving(*map(compressed.V41.engine, (config, config, None))) as (writer, reader, lone):
        prompt = fresh((hit := 3 * hit_step(writer)) + 30)
        for server in (writer, lone):
            complete(server.url, prompt, max_tokens=1)
        eventually(partial(has_published, writer))
        assert_same_answer(complete(reader.url, prompt, **ANSWER), complete(lone.url, prompt, **ANSWER))
        assert_grows(partial(reader.metric, "ascend_kv_tokens_total", path="pool"), 0, hit)
        assert_grows(partial(lone.metric, "vllm:prefix_cache_hits_total"), 0, hit)


def test_p_reuses_what_an_nz_decoder_has_decoded(pool):
    on_d = multi_config(handoff_config("consumer"), pool.config("consumer", save_decode_cache=True))
    p = engine("mla", multi_config(handoff_config("producer"), pool.config()))
    with deployment(p, engine("mla", on_d, additional={"enable_kv_nz": True})) as (url, p, d):
        prompt = fresh(2 * BLOCK - 3)
        prompt += token_ids(complete(url, prompt, **ANSWER)) + fresh(30)
        eventually(partial(has_published, d))
        expected = complete(reference("mla").url, prompt, **ANSWER)
        assert_same_answer(complete(url, prompt, **ANSWER), expected, TOLERANCES["mla"])
        assert_grows(partial(p.metric, "ascend_kv_tokens_total", path="pool"), 0, BLOCK)


def test_a_preempted_hybrid_request_resumes_from_a_snapshot():
    """A reset of vLLM's prefix cache preempts the request, and leaves it only the store."""
    flags = (*CACHED_STATES, "--no-async-scheduling")  # A step in flight would keep blocks from the reset.
    with engine("gdn-wide", host_store(), *flags, env={"VLLM_SERVER_DEV_MODE": 1}) as server:
        prompt, fields = fresh((step := hit_step(server)) + 5), {"max_tokens": 40}
        with ThreadPoolExecutor() as threads:
            answer = threads.submit(complete, server.url, prompt, **fields)
            eventually(
                lambda: server.metric("ascend_kv_saved_tokens_total") and server.metric("vllm:generation_tokens_total"),
                120,
            )
            post(f"{server.url}/reset_prefix_cache?reset_running_requests=true", {})
        assert_same_answer(answer.result(), complete(reference("gdn-wide").url, prompt, **fields))
        assert_grows(partial(server.metric, "ascend_kv_restored_tokens_total"), 0, step)
