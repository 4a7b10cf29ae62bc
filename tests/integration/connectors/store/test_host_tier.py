"""The store without a pool, on vLLM's real scheduler. The fake model checks every value that it reads."""

import random
import threading
import time
from types import SimpleNamespace

import pytest
from vllm.config import KVEventsConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from harness.rig.engine import drafting, expected_output, run
from harness.rig.fake_model import WrongKV, allocator, layers_of
from harness.rig.stores import serve, settle, store_engine, store_scheduler
from harness.serving.evidence import fresh_prompt
from harness.serving.pool import store_config
from vllm_ascend_kv.connectors.engine import hashes_media
from vllm_ascend_kv.memory.layout import CacheGroup, Unsupported
from vllm_ascend_kv.store.host import HostTier
from vllm_ascend_kv.store.policies import HitPolicy
from vllm_ascend_kv.store.request import HitRules, StoreRequest

pytestmark = pytest.mark.both_vllms

B = 16
BLOCK_BYTES = 4 * B * 4 * 32 * 2 * 2
HYBRID = layers_of("window", "full", "window", "full")
MODES = {"async": {}, "in-step": {"load_async": False}, "layerwise": {"use_layerwise": True}}


def host_config(blocks=256, role="both", **options):
    return store_config(role, host_size=blocks * BLOCK_BYTES, **options)


@pytest.fixture
def gates(monkeypatch):
    """Each kind of copy waits while its gate is closed."""
    events = {"save": threading.Event(), "load": threading.Event()}
    for name, event in events.items():
        event.set()
        copy = getattr(HostTier, name)
        monkeypatch.setattr(HostTier, name, lambda *arguments, e=event, c=copy: (e.wait(60), c(*arguments)))
    yield events
    for event in events.values():
        event.set()


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_s5_a_repeated_prompt_loads_its_full_blocks_but_never_the_last_token(mode, async_scheduling):
    with store_engine(host_config(**MODES[mode]), async_scheduling=async_scheduling) as engine:
        for length in (1, B - 1, B, B + 1, 2 * B, 9 * B + 5):
            prompt = fresh_prompt(length)
            assert serve(engine, prompt) == (0, 0)
            assert serve(engine, prompt) == (min(length // B * B, length - 1), 0)


def test_a_damaged_slot_is_seen_by_these_tests():
    with store_engine(host_config()) as engine:
        serve(engine, prompt := fresh_prompt(3 * B))
        engine.ranks[0].connector._worker._host.memory._buffer.tensor[BLOCK_BYTES + 5] ^= 1
        with pytest.raises(WrongKV):
            serve(engine, prompt)


@pytest.mark.parametrize(
    "settings",
    [
        {"tp": 2, "partition": (1, 3)},
        {"tp": 8},
        {"allocate": allocator("split")},
        {"allocate": allocator("fused")},
        {"allocate": allocator("paged", kernel_block_size=8)},
        {"layers": layers_of("mla", "mla"), "tp": 2},
        {"layers": HYBRID, "partition": (1, 3)},
    ],
    ids=["tp2-pp2", "tp8", "split", "fused", "kernel-blocks", "mla", "hybrid-pp2"],
)
def test_layouts_and_parallelism(settings):
    with store_engine(host_config(), **settings) as engine:
        prompt = fresh_prompt(7 * B)
        serve(engine, prompt[: 5 * B + 3])
        assert serve(engine, prompt) == (5 * B, 0)
        assert serve(engine, prompt) == (7 * B - 1, 0)


def test_a_window_loads_only_what_the_next_token_reads():
    with store_engine(host_config(), layers=HYBRID) as engine:
        serve(engine, prompt := fresh_prompt(10 * B + 1))
        assert serve(engine, prompt) == (10 * B, 0)
        assert engine.metric("bytes_total", "host") == (10 + 2) * BLOCK_BYTES // 2


def test_a_hit_continues_the_local_prefix_cache():
    # One chunk is one save, so its blocks are freed in the same order however late that ends.
    with store_engine(host_config(), prefix_caching=True, num_blocks=13, max_batched_tokens=9 * B) as engine:
        serve(engine, prompt := fresh_prompt(8 * B + 1))
        serve(engine, fresh_prompt(8 * B + 1))  # Leaves the first three blocks on the device.
        assert serve(engine, prompt) == (5 * B, 0)


@pytest.mark.parametrize("hooks", ["named", "unnamed", "repeated", "none"])
def test_layerwise_is_right_whatever_hooks_fire(hooks, monkeypatch):
    load, calls = HostTier.load, []

    def slow_load(tier, moves, layers):
        time.sleep(0.02)
        load(tier, moves, layers)
        calls.append(len(layers))

    monkeypatch.setattr(HostTier, "load", slow_load)
    with store_engine(host_config(use_layerwise=True), hooks=hooks) as engine:
        prompt = fresh_prompt(8 * B)
        serve(engine, prompt[: 4 * B])
        assert serve(engine, prompt) == (4 * B, 0)
        assert calls == ([0, 1, 1, 1, 1] if hooks in ("named", "repeated") else [4])
        engine.hooks = "none"  # As vllm-ascend's MLA does in a step that only decodes.
        assert serve(engine, prompt) == (8 * B - 1, 0)


def test_the_end_of_a_prefix_is_evicted_before_its_beginning():
    with store_engine(host_config(blocks=10)) as engine:
        serve(engine, old := fresh_prompt(8 * B + 1))
        serve(engine, fresh_prompt(5 * B + 1))
        assert serve(engine, old) == (5 * B, 0)


def test_a_save_that_outlasts_its_request_is_counted_before_the_engine_idles(gates):
    with store_engine(host_config()) as engine:
        gates["save"].clear()
        request = engine.submit(fresh_prompt(2 * B + 1))
        run(engine, until=request.is_finished)
        engine.step()
        gates["save"].set()
        run(engine)
        assert engine.metric("saved_tokens_total", "host") == 2 * B


def test_what_does_not_fit_is_dropped_and_counted():
    with store_engine(host_config(blocks=3)) as engine:
        serve(engine, prompt := fresh_prompt(8 * B + 1))
        assert engine.metric("saved_tokens_total", "host") == 3 * B
        assert engine.metric("dropped_tokens_total", "host") == 5 * B
        assert serve(engine, prompt) == (3 * B, 0)


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize(("options", "blocks"), [({}, 4), ({"restore": False}, 1)])
def test_the_next_turn_of_a_chat_hits_decoded_tokens(options, blocks, async_scheduling):
    with store_engine(host_config(**options), async_scheduling=async_scheduling) as engine:
        serve(engine, prompt := fresh_prompt(B + 1), max_tokens=3 * B)
        assert serve(engine, prompt + expected_output(prompt, 3 * B) + [7, 8]) == (blocks * B, 0)


def test_the_last_sampled_token_has_no_kv_to_save():
    with store_engine(host_config()) as engine:
        serve(engine, prompt := fresh_prompt(B + 1), max_tokens=B - 1)
        assert serve(engine, prompt + expected_output(prompt, B - 1) + [7]) == (B, 0)


def test_with_a_draft_layer_a_block_hits_only_before_the_same_token(monkeypatch):
    monkeypatch.setattr("vllm_ascend_kv.connectors.compat.draft_lookahead", lambda config: 1)
    with store_engine(host_config()) as engine:
        serve(engine, prompt := fresh_prompt(3 * B + 4))
        assert serve(engine, [*prompt[: 3 * B], 7, 8]) == (2 * B, 0)
        assert serve(engine, prompt) == (3 * B, 0)


def test_a_rejected_draft_is_never_saved():
    """The last step's draft reaches the end of a block, where the token that replaces it then has no KV."""
    with store_engine(host_config(), configure=drafting) as engine:
        request = engine.submit(prompt := fresh_prompt(B + 1), max_tokens=B - 1)
        while not request.is_finished():
            request.spec_token_ids = [7, 7] if request.num_output_tokens else []
            engine.step()
        settle(engine)
        assert serve(engine, prompt + expected_output(prompt, B - 1) + [7, 8]) == (B, 0)


def test_s6_an_image_is_part_of_the_key():
    def keys(identifier):
        image = SimpleNamespace(identifier=identifier, mm_position=SimpleNamespace(offset=B + 2, length=4))
        plain = dict.fromkeys(("prompt_embeds", "resumable", "lora_request", "cache_salt"))
        request = SimpleNamespace(all_token_ids=[5] * 3 * B, mm_features=[image], **plain)
        return StoreRequest(request, HitRules([HitPolicy(CacheGroup(B), B)], [B])).keys(0).values()

    assert [a == b for a, b in zip(keys("cat"), keys("dog"), strict=True)] == [True, False, False]


def test_prompt_logprobs_are_never_served_from_the_store():
    with store_engine(host_config()) as engine:
        serve(engine, prompt := fresh_prompt(3 * B))
        assert serve(engine, prompt, sampling={"prompt_logprobs": 1}) == (0, 0)


@pytest.mark.parametrize("ending", ["abort", "preempt"])
def test_s3_blocks_that_a_save_reads_are_not_reused(gates, ending):
    with store_engine(host_config(), num_blocks=11) as engine:
        gates["save"].clear()
        request = engine.submit(prompt := fresh_prompt(4 * B), max_tokens=9)
        engine.step()
        getattr(engine, ending)(request)
        for _ in range(3):  # Together they go round the whole cache, and no step waits for the save.
            other = engine.submit(fresh_prompt(B - 3))
            run(engine, until=other.is_finished)
        assert engine.used_blocks >= 4
        gates["save"].set()
        settle(engine)
        assert serve(engine, prompt) == (4 * B - 1, 0)


def test_s4_a_load_that_is_aborted_is_reported_once(gates):
    with store_engine(host_config(), tp=2) as engine:
        serve(engine, prompt := fresh_prompt(4 * B))
        gates["load"].clear()
        request, other = engine.submit(prompt), engine.submit(fresh_prompt(5), max_tokens=9)
        engine.step()
        engine.abort(request)
        run(engine, until=other.is_finished)
        assert engine.used_blocks == 4
        gates["load"].set()
        settle(engine)
        assert not engine.scheduler.requests


def test_s6_nothing_hits_after_a_reset_not_even_what_was_running():
    with store_engine(host_config()) as engine:
        serve(engine, prompt := fresh_prompt(4 * B))
        engine.submit(running := fresh_prompt(8 * B))
        engine.step()
        engine.scheduler.reset_prefix_cache(reset_connector=True)
        settle(engine)
        assert serve(engine, prompt) == serve(engine, running) == (0, 0)
        assert serve(engine, prompt) == (4 * B - 1, 0)


@pytest.mark.parametrize("role", ["both", "producer", "consumer"])
def test_a_preempted_request_keeps_its_blocks_and_recomputes_only_the_last(role):
    with store_engine(host_config(blocks=6, role=role), max_num_seqs=1) as engine:
        request = engine.submit(prompt := fresh_prompt(2 * B), max_tokens=3 * B)
        run(engine, until=lambda: request.num_computed_tokens == 4 * B + 5)
        engine.preempt(request)
        engine.scheduler.waiting.remove_request(request)
        other = engine.submit(fresh_prompt(6 * B))
        run(engine, until=other.is_finished)
        engine.scheduler.waiting.add_request(request)
        settle(engine)
        assert list(request.output_token_ids) == expected_output(prompt, 3 * B)
        assert engine.metric("restored_tokens_total") == 4 * B
        assert engine.metric("recomputed_tokens_total") == 5


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.full if n % 2 == n // 6 else ()) for n in range(12)]
)
def test_random_traffic_on_tiny_caches(seed):
    """Shared prefixes, preemptions, aborts and evictions at once."""
    rng = random.Random(seed)
    config = host_config(rng.choice([5, 24, 200]), **list(MODES.values())[seed % 3])
    settings = {"async_scheduling": seed % 2 == 0, "prefix_caching": seed % 4 < 2, "num_blocks": 24}
    with store_engine(config, layers=HYBRID[:2] if seed >= 6 else HYBRID[1:2], **settings) as engine:
        stems, requests = [fresh_prompt(5 * B) for _ in range(3)], []
        for _ in range(24):
            prompt = rng.choice(stems)[: rng.randint(1, 5 * B)] + fresh_prompt(rng.choice([0, 3, 20]))
            requests.append((engine.submit(prompt, max_tokens=rng.randint(1, 3 * B)), prompt))
            for _ in range(rng.randint(0, 6)):
                engine.step()
            if rng.random() < 0.2:
                engine.abort(rng.choice(requests)[0])
        settle(engine)
        for request, prompt in requests:
            assert list(request.output_token_ids) == expected_output(prompt, request.num_output_tokens)
        assert any(request.num_preemptions for request, _ in requests)
        assert not store_scheduler(engine)._requests


def test_recurrent_state_is_refused_by_name():
    with pytest.raises(Unsupported, match="recurrent state"):
        store_engine(host_config(), layers=layers_of("full", "state"))


def test_a_tier_smaller_than_a_block_is_refused():
    with pytest.raises(ValueError, match="'host_size' is 1024 bytes"):
        store_engine(store_config(host_size="1KiB"))


@pytest.mark.parametrize("name", ["MooncakeConnectorStoreV1", "AscendStoreConnector"])
def test_an_old_configuration_works_and_its_producer_still_loads(name):
    old = {"backend": "mooncake", "lookup_rpc_port": "0", "load_async": "false", "consumer_is_to_load": False}
    with store_engine(store_config("producer", name, **old) | {"kv_connector_module_path": "vllm_ascend_kv"}) as engine:
        serve(engine, prompt := fresh_prompt(2 * B + 1))
        assert serve(engine, prompt) == (2 * B, 0)


def with_events(config):
    config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")


def test_events_follow_the_tier_under_vllms_own_hashes():
    with store_engine(host_config(blocks=4), prefix_caching=True, configure=with_events) as engine:
        events = []
        engine.scheduler.kv_event_publisher.publish = lambda batch: events.extend(batch.events)
        serve(engine, prompt := fresh_prompt(3 * B + 1))
        on_device = next(event for event in events if event.medium == "GPU").block_hashes
        stored = [event for event in events if event.medium == "CPU"]
        assert [event.block_hashes for event in stored] == [[each] for each in on_device]
        assert [event.parent_block_hash for event in stored] == [None, *on_device[:2]]
        assert [token for event in stored for token in event.token_ids] == prompt[: 3 * B]
        serve(engine, fresh_prompt(3 * B + 1))
        removed = [event.block_hashes[0] for event in events if type(event).__name__ == "BlockRemoved"]
        assert removed == [on_device[2], on_device[1]]


def test_events_have_vllms_own_extra_keys():
    with store_engine(host_config(), prefix_caching=True, configure=with_events) as engine:
        events = []
        engine.scheduler.kv_event_publisher.publish = lambda batch: events.extend(batch.events)
        serve(engine, fresh_prompt(B + 1), cache_salt="salt")
        assert {event.medium: event.extra_keys for event in events} == {"GPU": [("salt",)], "CPU": [("salt",)]}


@pytest.mark.parametrize(("cache_gb", "hit"), [(0, 0), (4, 2 * B)])
def test_media_that_vllm_only_numbers_bypass_the_store(monkeypatch, cache_gb, hit):
    image = MultiModalFeatureSpec(None, "image", "renderer0-mm-1-image-0", PlaceholderRange(offset=4, length=6))
    media = SimpleNamespace(multimodal_config=SimpleNamespace(mm_processor_cache_gb=cache_gb))
    config = SimpleNamespace(model_config=media, cache_config=SimpleNamespace(enable_prefix_caching=False))
    monkeypatch.setattr("vllm_ascend_kv.connectors.engine.hashes_media", lambda _: hashes_media(config))
    monkeypatch.setattr("vllm.v1.request.Request.has_encoder_inputs", False)  # The fake model has no encoder.
    with store_engine(host_config()) as engine:
        serve(engine, prompt := fresh_prompt(2 * B + 1), mm_features=[image])
        assert serve(engine, prompt, mm_features=[image]) == (hit, 0)


def test_a_request_may_end_after_its_preemption_in_a_deep_pipeline(gates):
    def three_stages(config):
        config.parallel_config.pipeline_parallel_size = 3

    with store_engine(host_config(), configure=three_stages) as engine:
        gates["save"].clear()
        request = engine.submit(prompt := fresh_prompt(2 * B + 1), max_tokens=1)
        last_step = engine._schedule()
        output = engine._execute(last_step)
        engine.preempt(request)
        engine.step()
        engine.step()
        engine.scheduler.update_from_output(last_step, output)
        gates["save"].set()
        settle(engine)
        assert list(request.output_token_ids) == expected_output(prompt, 1)
