"""Recurrent state, sparse windows, rings and drafts' windows. The fake model checks all that it reads."""

import random
from dataclasses import replace

import pytest
import torch

from harness.rig.engine import IS_OLD_VLLM, RigEngine, drafting, expected_output, managers, run, specs
from harness.rig.fake_model import FakeLayer, WrongKV, allocator, layers_of
from harness.rig.handoffs import prefill_first
from harness.rig.stores import serve, settle, store_engine, store_scheduler
from harness.serving.evidence import fresh_prompt, handoff_config
from harness.serving.pool import PoolServers, store_config
from tests.integration.connectors.handoff.test_drafts_and_windows import DRAFT, TARGET, with_draft
from tests.support.connectors.multi import multi_config
from vllm_ascend_kv.memory.layout import CacheGroup, Unsupported
from vllm_ascend_kv.store.policies import HitPolicy, Progress, Snapshot

pytestmark = pytest.mark.both_vllms
only_on_035 = pytest.mark.skipif(IS_OLD_VLLM, reason="vLLM 0.23 has no such cache")
B = 16
HYBRID = layers_of("state", "full", "state", "full")
HOST = store_config(host_size="16MiB")


@pytest.fixture(scope="module")
def pool():
    with PoolServers() as servers:
        yield servers


def hybrid(config, **settings):
    """vLLM keeps states at boundaries only with its own prefix cache."""
    return RigEngine(config, **{"layers": HYBRID, **settings})


def serve_uncached(engine, prompt, **fields):
    assert engine.scheduler.reset_prefix_cache()
    return serve(engine, prompt, **fields)


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("load_async", [False, True])
def test_a_hit_ends_where_a_step_has_left_a_snapshot(async_scheduling, load_async):
    with hybrid(store_config(host_size="16MiB", load_async=load_async), async_scheduling=async_scheduling) as engine:
        serve(engine, prompt := fresh_prompt(10 * B + 3))  # In steps of four blocks.
        for shared, hit in ((10 * B + 3, 10 * B), (8 * B + 5, 8 * B), (8 * B - 1, 4 * B), (4 * B - 1, 0)):
            assert serve_uncached(engine, prompt[:shared] + fresh_prompt(2)) == (hit, 0)


def test_a_state_does_not_step_back_from_the_end_of_a_prompt():
    with hybrid(HOST) as engine:
        serve(engine, (prompt := fresh_prompt(8 * B)) + [5])
        assert serve_uncached(engine, prompt) == (4 * B, 0)


def test_these_tests_see_a_block_that_is_no_snapshot(monkeypatch):
    monkeypatch.setattr(Snapshot, "can_resume", HitPolicy.can_resume)
    with hybrid(HOST) as engine, pytest.raises(WrongKV):
        serve(engine, (prompt := fresh_prompt(8 * B)) + [5])
        serve_uncached(engine, prompt)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_conversation_moves_between_engines(pool, async_scheduling):
    config = pool.config(save_decode_cache=True)
    with (
        hybrid(config, tp=2, async_scheduling=async_scheduling) as first,
        hybrid(config, tp=2, partition=(1, 3)) as second,
    ):
        history = []
        for engine in (first, second) * 2:
            known = max(0, len(history) - 1) // B * B
            prompt = history + fresh_prompt(5 * B + 3)
            assert sum(serve_uncached(engine, prompt, max_tokens=2 * B)) == known
            history = prompt + expected_output(prompt, 2 * B)


def test_attention_is_shared_between_unequal_blocks(pool):
    """Beside recurrent state, TP changes the size of vLLM's blocks, and not that of the kernel's."""
    settings = {"allocate": allocator(kernel_block_size=B)}
    with hybrid(pool.config(), block_size=2 * B, **settings) as large, hybrid(pool.config(), **settings) as small:
        for writer, reader in ((large, small), (small, large)):
            serve(writer, prompt := fresh_prompt(9 * B + 1))
            assert serve(reader, prompt) == (0, 8 * B)


def test_a_preempted_request_resumes_from_its_latest_snapshot():
    with hybrid(HOST) as engine:
        request = engine.submit(prompt := fresh_prompt(2 * B + 3), max_tokens=3 * B)
        run(engine, until=lambda: request.num_computed_tokens == 4 * B + 5 and not store_scheduler(engine).has_work)
        engine.preempt(request)
        assert engine.scheduler.reset_prefix_cache()
        settle(engine)
        assert list(request.output_token_ids) == expected_output(prompt, 3 * B)
        assert (engine.metric("restored_tokens_total"), engine.metric("recomputed_tokens_total")) == (4 * B, 5)


def test_p_reuses_what_d_has_decoded(pool):
    def engine(side, **options):
        return hybrid(multi_config(handoff_config(side), pool.config(**options)))

    with engine("producer") as p, engine("consumer", role="consumer", save_decode_cache=True) as d:
        request = d.submit(prompt := fresh_prompt(3 * B + 5), prefill_first(p, prompt), max_tokens=2 * B)
        run(p, d)
        settle(d)
        prompt += [*request.output_token_ids, *fresh_prompt(20)]
        request = d.submit(prompt, prefill_first(p, prompt))
        run(p, d)
        assert list(request.output_token_ids) == expected_output(prompt)
        assert p.metric("tokens_total", "pool") == 2 * B


def test_with_drafts_only_a_prefill_and_accepted_tokens_make_snapshots():
    with hybrid(HOST, configure=drafting) as engine:
        request = engine.submit(prompt := fresh_prompt(2 * B + 1), max_tokens=B - 1)
        while not request.is_finished():  # The last steps' drafts reach the third block's end.
            request.spec_token_ids = [7, 7] if request.num_output_tokens else []
            engine.step()
        settle(engine)
        assert serve_uncached(engine, [*prompt, *request.output_token_ids, 7, 8]) == (2 * B, 0)


def test_a_boundary_that_drafts_crossed_counts_only_once_the_runner_has_surely_copied_its_state():
    def saved(has_ended=False, is_pipelined=False):
        policy = Snapshot(CacheGroup(B, recurrent=True), B, has_drafts=True, is_pipelined=is_pipelined)
        return policy.savable(range(3), Progress(3 * B + 1, 3 * B + 4, B + 5, has_ended), 3 * B + 2)

    assert (saved(), saved(has_ended=True), saved(is_pipelined=True)) == ([2], [], [])


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_random_conversations_on_tiny_caches(async_scheduling):
    chance, layers = random.Random(1), layers_of("state", "full", "window")
    settings = {"layers": layers, "num_blocks": 40, "async_scheduling": async_scheduling, "max_batched_tokens": 48}
    with hybrid(store_config(host_size="1MiB"), **settings) as engine:
        histories = [fresh_prompt(chance.randrange(1, 40)) for _ in range(6)]
        for _ in range(5):
            requests = [engine.submit(history, max_tokens=chance.randrange(1, 24)) for history in histories]
            settle(engine)
            for history, request in zip(histories, requests, strict=True):
                assert list(request.output_token_ids) == expected_output(history, request.max_tokens)
                history += [*request.output_token_ids, *fresh_prompt(chance.randrange(20))]
        assert engine.metric("tokens_total", "host")


def test_windows_are_saved_only_before_a_boundary_of_all_groups(pool):
    """As in DeepSeek V4, whose compressed blocks span thousands of tokens and whose windows' blocks only a few."""

    def spec_of(layer, tp, block_size):
        common = {"num_kv_heads": layer.local_heads(tp), "head_size": layer.head_size, "dtype": torch.bfloat16}
        if layer.kind == "window" and IS_OLD_VLLM:
            return specs.SlidingWindowSpec(block_size=B, sliding_window=layer.window, **common)
        plain = specs.FullAttentionSpec if IS_OLD_VLLM else specs.AttentionSpec
        return plain(block_size=B if layer.kind == "window" else 8 * B, **common)

    def allocate(layers, tp, num_blocks, _):
        return allocator()(layers[:1], tp, num_blocks, 8 * B) | allocator()(layers[1:], tp, num_blocks, B)

    settings = {"layers": layers_of("full", "window", window=20), "spec_of": spec_of, "allocate": allocate}
    with store_engine(pool.config(), **settings) as writer, store_engine(pool.config(), tp=2, **settings) as reader:
        serve(writer, prompt := fresh_prompt(18 * B))
        assert writer.metric("host_blocks") == 2 * (1 + 2)
        assert serve(reader, prompt[: 15 * B]) == (0, 8 * B)
        assert sum(serve(reader, prompt[: 16 * B])) == 16 * B - 1


@only_on_035
def test_a_ring_is_not_stored_and_allows_no_hit_within_a_row():
    layers = (*TARGET, FakeLayer("model.layers.4.ring", "ring", is_checked=False))
    with store_engine(HOST, layers=layers) as engine:
        serve(engine, prompt := fresh_prompt(3 * B + 1))
        assert engine.metric("host_blocks") == 3
        assert [serve(engine, prompt[:length]) for length in (3 * B + 1, 3 * B)] == [(3 * B, 0), (2 * B, 0)]


@only_on_035
def test_dflash_needs_its_window_only_at_the_end_of_the_prompt():
    manager = managers.DFlashSlidingWindowManager.config(sliding_window=32, num_speculative_tokens=2)
    layers = (*TARGET, replace(DRAFT, kind="tail", manager=manager))
    with store_engine(HOST, layers=layers, configure=with_draft) as engine:
        serve(engine, prompt := fresh_prompt(12 * B + 3))
        assert serve(engine, prompt) == (12 * B, 0)
        assert serve(engine, prompt + fresh_prompt(5 * B)) == (12 * B, 0)
        assert serve(engine, prompt[: 8 * B + 3]) == (6 * B, 0)  # Nobody has computed that window.


@only_on_035
def test_bounded_replay_is_refused_where_vllms_own_hits_would_not_replay():
    with pytest.raises(Unsupported, match="the store needs --enable-prefix-caching or --no-swa-bounded-replay"):
        store_engine(HOST, layers=with_replay())


def with_replay():
    manager = managers.SlidingWindowManager.config(sliding_window=32, bounded_replay=True)
    return *TARGET, FakeLayer("model.layers.4.swa", "tail", manager=manager)


@only_on_035
@pytest.mark.parametrize("load_async", [True, False])
def test_a_hit_under_bounded_replay_is_replayed_as_vllms_own_is(pool, load_async):
    def computed(engine, prompt):
        request = engine.submit(prompt, max_tokens=1)
        settle(engine)
        assert list(request.output_token_ids) == expected_output(prompt, 1)
        return engine.computed_tokens[request.request_id]

    config = pool.config(load_async=load_async)
    with RigEngine(config, layers=with_replay()) as writer, RigEngine(config, layers=with_replay(), tp=2) as reader:
        for length in (B + 1, 2 * B + 1, 3 * B, 6 * B, 6 * B + 1, 9 * B + 5):
            assert computed(writer, prompt := fresh_prompt(length)) == length
            assert computed(reader, prompt) == computed(writer, prompt)
        assert reader.metric("tokens_total", "pool") == (5 + 6 + 9) * B


@only_on_035
def test_engines_with_and_without_bounded_replay_share_nothing(pool):
    with RigEngine(pool.config(), layers=with_replay()) as replaying, RigEngine(pool.config(), layers=TARGET) as exact:
        serve(replaying, prompt := fresh_prompt(6 * B + 1))
        assert serve(exact, prompt) == (0, 0)


@only_on_035
def test_under_bounded_replay_the_store_leaves_a_prefilled_request_to_the_handoff():
    on_d = multi_config(HOST, handoff_config("consumer"))
    with RigEngine(handoff_config("producer"), layers=with_replay()) as p, RigEngine(on_d, layers=with_replay()) as d:
        serve(d, prompt := fresh_prompt(6 * B + 1))
        assert d.scheduler.reset_prefix_cache()
        request = d.submit(prompt, prefill_first(p, prompt))
        run(p, d)
        assert (d.metric("tokens_total", "handoff"), d.metric("tokens_total", "host")) == (6 * B, 0)
        assert request.is_finished()
