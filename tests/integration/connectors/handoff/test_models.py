"""The hand-off between engines that are sharded differently, and for every kind of cache."""

import copy
import itertools
from types import SimpleNamespace

import pytest

from harness.rig.engine import IS_OLD_VLLM, RequestStatus, RigEngine, drafting, expected_output, run
from harness.rig.fake_model import FakeLayer, allocator, layers_of
from harness.rig.handoffs import (
    PREFILL,
    assert_hands_off,
    both_at_once,
    fresh,
    handoff_scheduler,
    pair,
    prefill_first,
    warm,
)
from harness.serving.evidence import eventually
from harness.serving.evidence import handoff_config as config
from vllm_ascend_kv.connectors.handoff import prefill as handoff_prefill
from vllm_ascend_kv.handoff.claims import ClaimStage
from vllm_ascend_kv.identity.prompts import prompt_digest

pytestmark = pytest.mark.both_vllms
B = 16
GQA, TWO_HEADS, MLA = layers_of(*["full"] * 4), layers_of("full", "full", heads=2), layers_of("mla", "mla", "mla")
WINDOWED, RECURRENT = layers_of("window", "full", "window", "full"), layers_of("state", "state", "full")
DRAFT = FakeLayer("model.layers.4.mtp.attn", head_size=64)
BLOCK_BYTES = 2 * B * 4 * 32 * 2  # Of one layer.


def nz(vllm_config):
    vllm_config.additional_config = {"enable_kv_nz": True}


def hnd(vllm_config):
    vllm_config.cache_config.kv_cache_layout = "LBHNC"


SHAPES = {
    "tp 4 to 1": (GQA, {"tp": 4}, {}),
    "tp 1 to 4": (GQA, {"allocate": allocator("split")}, {"tp": 4}),
    "tp 2 to 4, head-major to token-major": (GQA, {"tp": 2, "allocate": allocator("hnd")}, {"tp": 4}),
    "more ranks than heads on D": (TWO_HEADS, {}, {"tp": 4}),
    "more ranks than heads on P": (TWO_HEADS, {"tp": 4}, {"tp": 2}),
    "pp 1+3 to 2+1+1": (GQA, {"partition": (1, 3)}, {"partition": (2, 1, 1)}),
    "pp and tp": (GQA, {"partition": (3, 1), "tp": 2}, {"partition": (1, 3)}),
    "blocks of 16 to 48": (GQA, {}, {"block_size": 48, "tp": 2}),
    "blocks of 48 to 32": (GQA, {"block_size": 48}, {"block_size": 32}),
    "kernel blocks": (
        GQA,
        {"block_size": 64, "allocate": allocator("split", 16), "tp": 2},
        {"block_size": 32, "allocate": allocator("paged", 8)},
    ),
    "mla": (MLA, {"tp": 2, "partition": (1, 2)}, {"block_size": 32}),
    "mla to nz": (MLA, {"block_size": 32}, {"tp": 2, "allocate": allocator("nz"), "configure": nz}),
    "mla, dcp 2 to 4": (MLA, {"tp": 2, "dcp": 2}, {"tp": 4, "dcp": 4}),
    "mla, pcp and pp to dcp": (MLA, {"pcp": 2, "partition": (1, 2)}, {"tp": 2, "dcp": 2, "block_size": 32}),
    "gqa, dcp to none": (TWO_HEADS, {"tp": 4, "dcp": 2, "interleave": 4}, {}),
    "a draft layer": ((*GQA, DRAFT), {"partition": (2, 3)}, {"tp": 2}),
    "a draft layer on P only": ((*GQA, DRAFT), {"tp": 2}, {"layers": GQA}),
    "windows": (WINDOWED, {"partition": (1, 3), "block_size": 32}, {"tp": 2}),
    "states": (RECURRENT, {"partition": (2, 1), "tp": 2}, {"tp": 2, "block_size": 32}),
}


@pytest.mark.parametrize(("layers", "on_p", "on_d"), SHAPES.values(), ids=SHAPES)
def test_engines_of_different_shapes(layers, on_p, on_d):
    with pair(layers, on_p, on_d) as (p, d):
        for length in (33, 64):
            assert_hands_off(p, d, fresh(length))
        prompt = fresh(180)
        assert warm(p, prompt[:130]) > 0
        hit = warm(d, prompt[:70], p if on_d and on_d.get("configure") is nz else None)
        assert hit > 0
        assert_hands_off(p, d, prompt, hit)


@pytest.mark.skipif(IS_OLD_VLLM, reason="vllm-ascend 0.23 has no HND")
def test_hnd_with_as_many_heads_as_tokens():
    with pair(layers_of("full", heads=B), {"allocate": allocator("hnd"), "configure": hnd}, {"tp": 2}) as (p, d):
        assert_hands_off(p, d, fresh(50))


@pytest.mark.skipif(not IS_OLD_VLLM, reason="vllm-ascend 0.35 obeys it")
def test_the_layout_variable_means_nothing_to_vllm_ascend_023(monkeypatch):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "HND")
    with pair(layers_of("full", heads=B), {}, {"tp": 2}) as (p, d):
        assert_hands_off(p, d, fresh(50))


def test_ranks_with_one_head_each_are_not_taken_for_copies_when_some_layers_have_more_heads():
    def configure(vllm_config):
        vllm_config.model_config.hf_text_config = SimpleNamespace(
            to_dict=lambda: {"num_key_value_heads": 2, "swa_num_key_value_heads": 4}
        )

    layers = FakeLayer("model.layers.0.attn", heads=2), FakeLayer("model.layers.1.attn", heads=4)
    with pair(layers, tp=4, configure=configure) as (p, d):
        assert {layer.shards for layer in p.ranks[0].connector._worker._cache.layout.layers} == {4}
        assert_hands_off(p, d, fresh(50))


def test_mla_reads_spread_over_ps_ranks():
    with pair(MLA, tp=4) as (p, d):
        read_from = []
        for rank in d.ranks:
            mover = rank.connector._worker._mover
            mover.read = lambda source, *rest, read=mover.read: read_from.append(source) or read(source, *rest)
        assert_hands_off(p, d, fresh(50))
        assert all(rank.connector._worker._mover.endpoint in read_from for rank in p.ranks)


@pytest.mark.parametrize("layers", [(*GQA, DRAFT), (*RECURRENT, DRAFT)], ids=["attention", "states"])
def test_lookahead_blocks_do_not_shift_the_tables(layers):
    with pair(layers, configure=drafting) as (p, d):
        for length in (2 * B - 1, 2 * B, 2 * B + 1, 8 * B):
            assert_hands_off(p, d, fresh(length))
        request = p.submit(fresh(2 * B), PREFILL, max_tokens=1)
        run(p, until=request.is_finished)
        assert len(p.block_tables(request)[DRAFT.name][0]) == 3


class TestSlidingWindow:
    @pytest.mark.parametrize("async_scheduling", [False, True])
    def test_only_the_window_moves(self, async_scheduling):
        with pair(WINDOWED, async_scheduling=async_scheduling, max_batched_tokens=24) as (p, d):
            for length in (2, 31, 32, 33, 47, 48, 49, 62, 63, 64, 65, 200):
                before = d.metric("bytes_total", "handoff")
                assert_hands_off(p, d, fresh(length))
                blocks = -(-(length - 1) // B)
                in_window = blocks - max(0, length - 32) // B
                assert d.metric("bytes_total", "handoff") - before == 2 * (blocks + in_window) * BLOCK_BYTES

    def test_prefix_hits_on_either_side(self):
        with pair(WINDOWED) as (p, d):
            for length, on_p, on_d in itertools.product((63, 129), (0, 50, 128), (0, 50, 112, 128)):
                prompt = fresh(length)
                warm(p, prompt[: min(on_p, length - 1)])
                assert_hands_off(p, d, prompt, warm(d, prompt[: min(on_d, length - 1)]))

    def test_p_keeps_the_window_while_it_decodes_on_and_others_take_its_blocks(self):
        with pair(WINDOWED, {"num_blocks": 32, "prefix_caching": False}) as (p, d):
            request = p.submit(prompt := fresh(64), PREFILL, max_tokens=60)
            run(p, until=request.is_finished)
            others = [p.submit(fresh(100)) for _ in range(4)]
            run(p, until=others[-1].is_finished)
            loaded = d.submit(prompt, p.returned_params[request.request_id])
            run(p, d)
            assert (d.computed_tokens[loaded.request_id], p.used_blocks, d.used_blocks) == (3, 0, 0)

    @pytest.mark.parametrize("layers", [layers_of("window", "window"), WINDOWED], ids=["windows only", "no manager"])
    def test_one_group_is_accepted_by_every_vllm(self, layers):
        """As after --disable-hybrid-kv-cache-manager, where window layers keep all their blocks."""
        layers = tuple(FakeLayer(layer.name, layer.kind, group="one") for layer in layers[::-1])

        def engine(role):
            return RigEngine(config(role), layers=layers, spec_of=spec_of)

        def spec_of(_, tp, block_size):
            return RigEngine._default_spec(None, layers[0], tp, block_size)

        with engine("producer") as p, engine("consumer") as d:
            for length in (63, 64, 150):
                assert_hands_off(p, d, fresh(length))


class TestRecurrentState:
    @pytest.mark.parametrize(
        ("cached_on_p", "cached_on_d"), [(False, False), (True, True), (True, False), (False, True)]
    )
    def test_p_stops_one_token_early(self, cached_on_p, cached_on_d):
        settings = [{"prefix_caching": cached} for cached in (cached_on_p, cached_on_d)]
        with pair(RECURRENT, *settings, async_scheduling=cached_on_p == cached_on_d) as (p, d):
            for length in (1, 2, B, B + 1, B + 2, 65, 66, 200):
                before = sum(p.computed_tokens.values())
                assert_hands_off(p, d, fresh(length))
                assert sum(p.computed_tokens.values()) - before == max(1, length - 1)

    def test_the_missing_tail_and_the_final_state_move_after_a_prefix_hit(self):
        with pair(RECURRENT) as (p, d):
            for length, on_p, on_d in itertools.product((97, 98, 120), (0, 48, 96), (0, 48, 96)):
                prompt = fresh(length)
                assert (warm(p, prompt[:on_p]), warm(d, prompt[:on_d])) == (on_p, on_d)
                before, blocks = d.metric("bytes_total", "handoff"), -(-(length - 1 - on_d) // B)
                assert_hands_off(p, d, prompt, on_d)
                states = 2 * (4 * 7 * 32 * 2) if blocks else 0
                assert d.metric("bytes_total", "handoff") - before == blocks * BLOCK_BYTES + states

    def test_states_alone_are_accepted_by_every_vllm(self):
        layers = layers_of("state", "state")
        with RigEngine(config("producer"), layers=layers) as p, RigEngine(config("consumer"), layers=layers) as d:
            assert_hands_off(p, d, fresh(100))

    def test_p_takes_no_further_step_whatever_the_client_asks_for(self):
        with pair(RECURRENT, prefix_caching=False) as (p, d):
            request = p.submit(prompt := fresh(40), PREFILL, max_tokens=5, sampling={"min_tokens": 5})
            run(p, until=request.is_finished)
            loaded = d.submit(prompt, p.returned_params[request.request_id])
            run(p, d)
            assert (p.computed_tokens[request.request_id], d.computed_tokens[loaded.request_id]) == (39, 3)

    def test_the_model_runner_is_sent_the_shortened_prompt(self):
        with RigEngine(config("producer"), layers=RECURRENT, prefix_caching=False) as p:
            request = p.submit(prompt := fresh(2 * B), PREFILL)
            (sent,) = p.scheduler.schedule().scheduled_new_reqs
            assert list(sent.prompt_token_ids) == list(request.all_token_ids) == prompt[:-1]
            assert sent.prefill_token_ids is None if IS_OLD_VLLM else list(sent.prefill_token_ids) == prompt[:-1]
            assert request.block_hashes == p.submit(prompt[:-1]).block_hashes

    def test_a_prompt_that_ends_in_media_is_not_shortened(self, log):
        with RigEngine(config("producer"), layers=RECURRENT) as p:
            image = SimpleNamespace(identifier="image", mm_position=SimpleNamespace(offset=4, length=6))
            assert p.submit(fresh(10), PREFILL, mm_features=[image]).num_prompt_tokens == 10
            assert "ends in an image" in log.text


def start_loading(p, d, prompt, steps):
    on_p, on_d = both_at_once(p, d, prompt)
    for _ in range(steps):
        p.step()
    run(d, until=lambda: on_d.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    return on_p, on_d


@pytest.mark.parametrize("layers", [WINDOWED, RECURRENT], ids=["windows", "states"])
class TestHybridsInTrouble:
    """Three steps compute 192 tokens, so P is into the last window of 220."""

    @pytest.mark.parametrize("prefix_caching", [False, True])
    def test_p_preempts(self, layers, prefix_caching):
        with pair(layers, prefix_caching=prefix_caching) as (p, d):
            on_p, request = start_loading(p, d, prompt := fresh(220), steps=3)
            p.preempt(on_p)
            run(p, d)
            assert list(request.output_token_ids) == expected_output(prompt)
            assert (d.computed_tokens[request.request_id], p.used_blocks, d.used_blocks) == (3, 0, 0)

    @pytest.mark.parametrize("policy", ["fail", "recompute"])
    def test_p_aborts(self, layers, policy):
        with pair(layers, policy=policy) as (p, d):
            warm(d, (prompt := fresh(220))[:50])
            on_p, request = start_loading(p, d, prompt, steps=3)
            p.abort(on_p)
            run(p, d)
            assert list(request.output_token_ids) == (expected_output(prompt) if policy == "recompute" else [])
            assert (d.metric("failures_total", "offer_gone"), p.used_blocks, d.used_blocks) == (1, 0, 0)
            assert_hands_off(p, d, fresh(100))

    def test_tiny_caches_make_progress(self, layers):
        with pair(layers, num_blocks=34, max_batched_tokens=32, async_scheduling=True) as (p, d):
            prompts = [fresh(length) for length in (200, 130, 90, 180, 60, 150)]
            requests = [both_at_once(p, d, prompt)[1] for prompt in prompts]
            run(p, d)
            assert [list(each.output_token_ids) for each in requests] == list(map(expected_output, prompts))
            assert d.metric("tokens_total", "handoff") == sum(len(prompt) - 1 for prompt in prompts)
            assert (p.used_blocks, d.used_blocks) == (0, 0)


def test_a_stream_of_small_loads_does_not_starve_a_large_one():
    with pair(GQA, {"num_blocks": 512}, {"num_blocks": 16}) as (p, d):
        prompts = [fresh(60), fresh(215), *(fresh(60) for _ in range(20))]
        tickets = [prefill_first(p, prompt) for prompt in prompts]
        requests = [d.submit(prompts[0], tickets[0], max_tokens=1)]
        run(d, until=lambda: requests[0].status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        requests += [d.submit(*each, max_tokens=1) for each in zip(prompts[1:], tickets[1:], strict=True)]
        claims = handoff_scheduler(d)._decode.book
        eventually(lambda: all(claims.get(each.request_id).stage is ClaimStage.OFFERED for each in requests[1:]))
        run(d, until=requests[1].is_finished)
        assert sum(request.is_finished() for request in requests[2:]) < 3
        run(p, d)
        assert d.metric("tokens_total", "handoff") == sum(len(prompt) - 1 for prompt in prompts)


def test_loads_that_all_fail_do_not_hold_each_other_back():
    with pair(GQA, {"max_batched_tokens": 96}, {"num_blocks": 19}, policy="recompute") as (p, d):
        p.scheduler.scheduler_config.long_prefill_token_threshold = 32
        prompts = [fresh(80) for _ in range(3)]
        on_p, on_d = zip(*(both_at_once(p, d, prompt) for prompt in prompts), strict=True)
        p.step()
        run(d, until=lambda: all(each.status == RequestStatus.WAITING_FOR_REMOTE_KVS for each in on_d))
        for request in on_p:
            p.abort(request)
        run(p, d)
        assert [list(each.output_token_ids) for each in on_d] == list(map(expected_output, prompts))


@pytest.mark.parametrize("kind", ["window", "state"])
@pytest.mark.parametrize("local_hit", [0, 50])
def test_a_failed_load_is_recomputed_from_where_d_has_kv(kind, local_hit):
    with pair(layers_of(kind, kind), policy="recompute") as (p, d):
        warm(d, (prompt := fresh(220))[:local_hit])
        on_p, request = start_loading(p, d, prompt, steps=1)
        p.abort(on_p)
        run(p, d)
        assert list(request.output_token_ids) == expected_output(prompt)
        assert (d.metric("failures_total", "offer_gone"), p.used_blocks, d.used_blocks) == (1, 0, 0)


def test_vllm_zeroes_the_block_that_a_load_fills_in_part():
    with pair(layers_of("state", "full"), block_size=64, allocate=allocator("split", 16)) as (p, d):
        zeroed, schedule = [], d.scheduler.schedule

        def watched():
            zeroed.extend((output := schedule()).new_block_ids_to_zero or ())
            return output

        d.scheduler.schedule = watched
        _, request = start_loading(p, d, fresh(10), steps=1)
        table, _ = d.block_tables(request)[d.layers[1].name]
        assert table[0] in zeroed
        run(p, d)


def test_a_request_that_scores_its_prompt_keeps_its_last_token_on_a_recurrent_p():
    with RigEngine(config("producer"), layers=RECURRENT) as p:
        assert p.submit(fresh(10), PREFILL, sampling={"prompt_logprobs": 1}).num_prompt_tokens == 10


def test_d_does_not_compute_the_placeholders_of_media_that_it_lacks(monkeypatch):
    image = SimpleNamespace(identifier="image", mm_position=SimpleNamespace(offset=4, length=6))
    with pair(GQA) as (p, d):
        with monkeypatch.context() as patch:  # The fake model has no encoder, so only P's digest sees the image.
            patch.setattr(handoff_prefill, "prompt_digest", lambda r: prompt_digest(with_media(r, image)))
            params = prefill_first(p, prompt := fresh(40))
        request = d.submit(prompt, params)
        run(d)
        assert (request.status, d.metric("failures_total", "incompatible")) == (RequestStatus.FINISHED_ERROR, 1)


def with_media(request, *media):
    request = copy.copy(request)
    request.mm_features = list(media)
    return request
