"""Engines that share a real Mooncake Store."""

import signal
import time
from itertools import chain

import pytest

from harness.rig.engine import expected_output, run
from harness.rig.fake_model import FakeLayer, allocator, layers_of
from harness.rig.handoffs import both_at_once
from harness.rig.stores import serve, settle, store_engine, store_scheduler
from harness.serving.evidence import fresh_prompt, handoff_config
from harness.serving.pool import PoolServers, kill
from harness.serving.processes import wait_until
from tests.support.connectors.multi import multi_config
from tests.support.store.old_mooncake import not_on_old_mooncake
from vllm_ascend_kv.rendezvous.tickets import no_prefill_params
from vllm_ascend_kv.store.pool.buffers import ObjectBuffer

B = 16
BLOCK_BYTES = 4 * B * 4 * 32 * 2 * 2
MLA = layers_of("mla", "mla", "mla")
HYBRID = layers_of("window", "full", "window", "full")
WITH_DRAFT = (*layers_of("full", "full"), FakeLayer("model.layers.2.mtp.attn", heads=2, head_size=64))


@pytest.fixture(scope="module")
def pool():
    with PoolServers() as servers:
        yield servers


@pytest.fixture(scope="module")
def client(pool):
    return pool.client()


@pytest.fixture(scope="module")
def writer(pool):
    with store_engine(pool.config()) as engine:
        yield engine


@pytest.fixture(scope="module")
def reader(pool):
    with store_engine(pool.config(), tp=2) as engine:
        yield engine


def objects_by_block(pool, engine, prompt):
    """Serve the prompt, and return the names of each block's objects."""
    request = engine.submit(prompt, max_tokens=5)
    run(engine, until=lambda: request.num_computed_tokens)
    keys = list(store_scheduler(engine)._state(request).keys(0).values())
    settle(engine)
    names = pool.names()
    return [sorted(name for name in names if key.digests.hex() in name) for key in keys]


@pytest.mark.both_vllms
def test_a_second_engine_hits_the_pool_and_then_its_own_host_tier(writer, reader):
    prompt = fresh_prompt(9 * B)
    assert serve(writer, prompt[: 6 * B + 2]) == (0, 0)
    assert serve(reader, prompt) == (0, 6 * B)
    assert serve(reader, prompt) == (9 * B - 1, 0)
    assert serve(writer, prompt) == (6 * B, 3 * B - 1)


@pytest.mark.parametrize(
    ("layers", "writing", "reading"),
    [
        pytest.param(None, {"tp": 4}, {"allocate": allocator("hnd")}, marks=pytest.mark.full),
        (None, {"tp": 2, "partition": (1, 3)}, {"partition": (2, 1, 1), "allocate": allocator("split", 8)}),
        pytest.param(None, {"tp": 8}, {"tp": 2}, marks=pytest.mark.full),
        (MLA, {"tp": 4}, {"partition": (2, 1)}),
        (HYBRID, {"partition": (3, 1)}, {"tp": 2}),
        (WITH_DRAFT, {"tp": 2}, {"partition": (1, 2)}),
    ],
    ids=["tp4-tp1", "pp2-pp3", "replicated-heads", "mla", "hybrid", "draft-layer"],
)
def test_engines_of_any_parallelism_share_entries_that_are_written_once(pool, layers, writing, reading):
    with (
        store_engine(pool.config(), layers=layers, **writing) as first,
        store_engine(pool.config(use_layerwise=True), layers=layers, **reading) as second,
    ):
        serve(first, one := fresh_prompt(5 * B + 1))
        serve(second, other := fresh_prompt(5 * B + 1))
        token_bytes = sum(160 if each.kind == "mla" else each.heads * each.head_size * 4 for each in first.layers)
        assert first.metric("pool_written_bytes_total") == 5 * B * token_bytes
        assert serve(second, one) == serve(first, other) == (0, 5 * B)


def test_a_prefix_that_engines_of_different_pp_wrote_in_turn_hits_in_full(pool, writer, reader):
    prompt = fresh_prompt(6 * B + 1)
    with store_engine(pool.config(), partition=(3, 1)) as pipelined:
        serve(writer, prompt[: 2 * B + 1])
        serve(pipelined, prompt[: 4 * B + 1])
        serve(writer, prompt)
    assert serve(reader, prompt) == (0, 6 * B)


def test_a_fetched_block_is_written_again_from_its_slot(pool, client, writer):
    """The engine computes a block that its host tier has from the pool, and the pool has lost since."""
    objects = objects_by_block(pool, writer, prompt := fresh_prompt(3 * B + 1))
    with store_engine(pool.config()) as middle, store_engine(pool.config(), tp=2) as last:
        assert serve(middle, prompt) == (0, 3 * B)
        for name in chain(*objects):
            client.remove(name, True)
        store_scheduler(middle).may_load = lambda request: False
        assert serve(middle, prompt) == (0, 0)
        assert serve(last, prompt) == (0, 3 * B)


@pytest.mark.parametrize("partition", [None, (3, 1)], ids=["whole objects", "parts of objects"])
def test_a_late_read_that_lands_in_the_buffer_never_reaches_the_cache(pool, writer, monkeypatch, partition):
    """It lands after a batch has arrived, just before the copy to a slot."""
    serve(writer, prompt := fresh_prompt(2 * B + 1))
    with store_engine(pool.config(), partition=partition) as reader:
        unpack = ObjectBuffer.unpack

        def land_then_unpack(buffer, each):
            buffer.exposed.tensor[each.start] ^= 1
            return unpack(buffer, each)

        monkeypatch.setattr(ObjectBuffer, "unpack", land_then_unpack)
        assert serve(reader, prompt) == (0, 0)
        assert reader.metric("failures_total", "pool_checksum") > 0


def test_what_the_pool_has_is_not_written_again(pool, writer):
    serve(writer, prompt := fresh_prompt(4 * B + 1))
    with store_engine(pool.config("producer")) as producer:
        assert serve(producer, [*prompt, *fresh_prompt(B)]) == (0, 0)
        assert producer.metric("pool_written_bytes_total") == BLOCK_BYTES


@pytest.mark.parametrize(
    ("role", "options", "blocks"),
    [("consumer", {}, 0), ("consumer", {"save": True}, 2), ("both", {"save_decode_cache": True}, 3)],
)
def test_roles_and_options_decide_what_is_shared(pool, reader, role, options, blocks):
    with store_engine(pool.config(role, **options)) as engine:
        serve(engine, prompt := fresh_prompt(2 * B + 1), max_tokens=B + 2)
    assert serve(reader, prompt + expected_output(prompt, B + 2)) == (0, blocks * B)


def test_a_hit_larger_than_the_host_tier_is_cut_to_fit(pool, writer):
    serve(writer, prompt := fresh_prompt(9 * B + 1))
    with store_engine(pool.config(host_size=4 * BLOCK_BYTES)) as small:
        assert serve(small, prompt) == (0, 4 * B)


@pytest.mark.both_vllms
def test_a_burst_of_hits_takes_turns_in_a_small_host_tier(pool, writer):
    prompts = [fresh_prompt(4 * B + 1) for _ in range(6)]
    for prompt in prompts:
        serve(writer, prompt)
    with store_engine(pool.config(host_size=9 * BLOCK_BYTES), num_blocks=16) as small:
        requests = [small.submit(prompt) for prompt in prompts]
        settle(small)
        assert [list(request.output_token_ids) for request in requests] == list(map(expected_output, prompts))
        assert small.metric("tokens_total", "pool") == 6 * 4 * B


def test_a_request_that_no_prefill_engine_serves_uses_the_pool(writer, reader):
    serve(writer, prompt := fresh_prompt(3 * B + 1))
    assert serve(reader, prompt, params=no_prefill_params("all are down")) == (0, 3 * B)


def test_blocks_that_vllm_evicts_during_a_fetch_are_fetched_too(pool, writer):
    serve(writer, prompt := fresh_prompt(5 * B + 1))
    with store_engine(pool.config(save=False, restore=False), prefix_caching=True) as engine:
        serve(engine, prompt[: 2 * B + 1])
        store_scheduler(engine)._tier.index.clear()
        request = engine.submit(prompt, max_tokens=1)
        run(engine, until=lambda: len(store_scheduler(engine)._tier.index))
        assert engine.scheduler.reset_prefix_cache()
        settle(engine)
        assert engine.computed_tokens[request.request_id] == 1


def test_s1_a_hit_needs_every_shard(pool, client, writer, reader):
    objects = objects_by_block(pool, writer, prompt := fresh_prompt(5 * B + 1))
    assert [len(names) for names in objects] == [4] * 5
    assert client.remove(objects[3][-1], True) == 0
    assert serve(reader, prompt) == (0, 3 * B)
    assert objects[3][-1] in pool.names()


@pytest.mark.both_vllms
def test_s1_eviction_between_lookup_and_load_is_a_miss_from_there_on(pool, client, writer, reader, monkeypatch):
    objects = objects_by_block(pool, writer, prompt := fresh_prompt(5 * B + 1))
    finder = store_scheduler(reader)._fetcher.finder
    find = finder._find

    def find_then_evict(keys):
        found = yield from find(keys)
        client.remove(objects[2][-1], True)
        return found

    monkeypatch.setattr(finder, "_find", find_then_evict)
    assert serve(reader, prompt) == (0, 2 * B)
    assert reader.metric("failures_total", "pool_evicted") == 1


@pytest.mark.parametrize("damage", ["one bit", "another key's object", "cut short", "too long"])
def test_s2_a_damaged_object_is_a_miss(pool, client, writer, reader, damage):
    objects = objects_by_block(pool, writer, prompt := fresh_prompt(5 * B + 1))
    name = objects[2][1]
    good = client.get(name)
    bad = {
        "one bit": good[:99] + bytes([good[99] ^ 1]) + good[100:],
        "another key's object": client.get(objects[1][1]),
        "cut short": good[:-64],
        "too long": good + bytes(64),
    }[damage]
    assert client.remove(name, True) == client.put(name, bad) == 0
    cause = "pool_read" if len(bad) != len(good) else "pool_checksum"
    before = reader.metric("failures_total", cause)
    assert serve(reader, prompt) == (0, 2 * B)
    assert reader.metric("failures_total", cause) == before + 1
    assert client.get(name) == good


@not_on_old_mooncake("has no call that begins a put without ending it")
def test_s2_a_put_that_never_ended_is_not_visible(pool, client, writer, reader):
    objects = objects_by_block(pool, writer, prompt := fresh_prompt(3 * B + 1))
    assert client.remove(objects[1][0], True) == 0
    assert client.batch_put_session_start([objects[1][0]], [BLOCK_BYTES // 4 + 8]) == [0]
    assert serve(reader, prompt) == (0, B)


def test_s6_salts_and_adapters_are_kept_apart(writer, reader, tmp_path):
    import torch
    from safetensors.torch import save_file
    from vllm.lora.request import LoRARequest

    def adapter(folder, value, number):
        (path := tmp_path / folder).mkdir(exist_ok=True)
        (path / "adapter_config.json").write_text("{}")
        save_file({"lora_A": torch.full((4, 4), value)}, path / "adapter_model.safetensors")
        return LoRARequest("same-name", number, str(path))

    prompt = fresh_prompt(2 * B + 1)
    serve(writer, prompt, cache_salt="a")
    serve(writer, prompt, lora_request=adapter("x", 1.0, 1))
    assert serve(reader, prompt) == serve(reader, prompt, cache_salt="b") == (0, 0)
    assert serve(reader, prompt, lora_request=adapter("x", 2.0, 2)) == (0, 0)
    assert serve(reader, prompt, cache_salt="a") == (0, 2 * B)
    assert serve(reader, prompt, lora_request=adapter("y", 1.0, 3)) == (0, 2 * B)


def test_s6_other_weights_dtypes_and_block_sizes_do_not_hit(pool, writer):
    import torch

    serve(writer, prompt := fresh_prompt(4 * B + 1))
    for settings in ({"model_seed": 1}, {"allocate": allocator(dtype=torch.float16)}, {"block_size": 32}):
        with store_engine(pool.config(), **settings) as other:
            assert serve(other, prompt) == (0, 0)


def test_s6_after_a_reset_an_engine_still_shares_the_pool(pool, writer):
    serve(writer, old := fresh_prompt(2 * B + 1))
    with store_engine(pool.config()) as updated:
        assert updated.scheduler.reset_prefix_cache(reset_connector=True)
        assert serve(updated, old) == (0, 2 * B)
        serve(updated, new := fresh_prompt(2 * B + 1))
    assert serve(writer, new) == (0, 2 * B)


@pytest.mark.both_vllms
def test_s9_two_requests_in_one_batch_share_one_fetch(writer, reader):
    serve(writer, prompt := fresh_prompt(4 * B + 1))
    before = reader.metric("bytes_total", "pool")
    requests = [reader.submit(prompt) for _ in range(2)]
    settle(reader)
    assert [list(request.output_token_ids) for request in requests] == [expected_output(prompt)] * 2
    assert [reader.computed_tokens[request.request_id] for request in requests] == [3, 3]
    assert reader.metric("bytes_total", "pool") - before == 4 * BLOCK_BYTES


def test_an_abort_during_a_lookup_or_a_fetch_frees_everything(writer, reader):
    for steps in range(4):
        serve(writer, prompt := fresh_prompt(4 * B + 1))
        request = reader.submit(prompt)
        for _ in range(steps):
            reader.step()
        reader.abort(request)
        settle(reader)
        assert sum(serve(reader, prompt)) == 4 * B


@pytest.mark.both_vllms
@pytest.mark.parametrize("store_first", [True, False])
def test_s10_beside_a_handoff_each_token_has_one_owner_and_p_is_released(pool, reader, store_first):
    def both(role):
        children = [pool.config(), handoff_config(role, offer_seconds=600)][:: 1 if store_first else -1]
        return multi_config(*children)

    def hand_off(prompt, max_tokens=3):
        before = [d.metric("tokens_total", path) for path in ("handoff", "host")]
        _, request = both_at_once(p, d, prompt, max_tokens)
        run(p, d)
        assert list(request.output_token_ids) == expected_output(prompt, max_tokens)
        assert (p.used_blocks, d.used_blocks) == (0, 0)
        return d.metric("tokens_total", "handoff") - before[0], d.metric("tokens_total", "host") - before[1]

    with store_engine(both("producer")) as p, store_engine(both("consumer"), tp=2) as d:
        prompt = fresh_prompt(8 * B + 1)
        assert hand_off(prompt[: 4 * B + 1]) == (4 * B, 0)
        assert hand_off(prompt) == (8 * B, 0)  # A part of the prompt in D's store must not displace P.
        assert p.metric("tokens_total", "host") == 4 * B
        assert hand_off(prompt) == ((0, 8 * B) if store_first else (8 * B, 0))
        settle(p)
        assert serve(reader, prompt) == (0, 8 * B)

        _, request = both_at_once(p, d, prompt := fresh_prompt(3 * B), 2 * B)
        run(p, d, until=lambda: request.num_output_tokens == B + 2)
        d.preempt(request)
        run(p, d)
        assert list(request.output_token_ids) == expected_output(prompt, 2 * B)
        assert d.metric("restored_tokens_total") == 4 * B


def test_idle_engines_use_no_cpu(writer, reader):
    serve(writer, prompt := fresh_prompt(2 * B))
    serve(reader, prompt)
    started = time.process_time()
    time.sleep(1)
    assert time.process_time() - started < 0.1


class TestFaults:
    """S8, and the death of an owner. Requests go on under vLLM's default policy, which fails a load error."""

    @staticmethod
    def assert_hits_resume(first, second):
        def hits():
            serve(first, prompt := fresh_prompt(2 * B + 1))
            return serve(second, prompt) == (0, 2 * B)

        wait_until(hits)

    def test_s8_a_master_that_is_absent_then_killed_then_restarted(self):
        with (
            PoolServers(started=False) as pool,
            store_engine(pool.config(lookup_seconds=0.5)) as first,
            store_engine(pool.config(lookup_seconds=0.5)) as second,
        ):
            serve(first, early := fresh_prompt(2 * B + 1))
            assert serve(second, early) == (0, 0)
            assert serve(second, early) == (2 * B, 0)
            assert first.metric("dropped_tokens_total", "pool") == 2 * B
            pool.start()
            self.assert_hits_resume(first, second)

            serve(first, lost := fresh_prompt(2 * B + 1))
            kill(pool.master)
            assert serve(second, lost) == (0, 0)
            pool.start_master()
            self.assert_hits_resume(first, second)
            serve(first, lost)  # A prefix that is still in use returns to the pool.
            with store_engine(pool.config()) as third:
                assert serve(third, lost) == (0, 2 * B)

    @pytest.mark.parametrize("frozen", ["master", pytest.param("owner", marks=pytest.mark.full)])
    def test_s8_a_frozen_server_holds_up_no_step_and_only_one_request(self, frozen):
        with (
            PoolServers() as pool,
            store_engine(pool.config()) as first,
            store_engine(pool.config("consumer", lookup_seconds=1, fetch_seconds=1)) as second,
        ):
            self.assert_hits_resume(first, second)
            prompts = [fresh_prompt(2 * B + 1) for _ in range(3)]
            for prompt in prompts:
                serve(first, prompt)
            getattr(pool, frozen).send_signal(signal.SIGSTOP)
            waiting, short = second.submit(prompts[0]), second.submit(fresh_prompt(5))
            second.step()
            assert (waiting.num_output_tokens, short.num_output_tokens) == (0, 1)
            settle(second)
            assert [serve(second, prompt) for prompt in prompts[1:]] == [(0, 0)] * 2
            assert second.metric("failures_total", "pool_lookup" if frozen == "master" else "pool_timeout") == 1
            getattr(pool, frozen).send_signal(signal.SIGCONT)
            self.assert_hits_resume(first, second)

    def test_s8_an_engine_starts_beside_a_frozen_master(self):
        with PoolServers() as pool:
            pool.master.send_signal(signal.SIGSTOP)
            with store_engine(pool.config()) as engine:
                assert serve(engine, fresh_prompt(2 * B)) == (0, 0)
                assert store_scheduler(engine)._fetcher.finder.pool.client is None

    def test_s1_a_dead_owners_keys_are_a_miss(self):
        with (
            PoolServers(master_flags=["--client_ttl=3"]) as pool,
            store_engine(pool.config()) as first,
            store_engine(pool.config("consumer")) as second,
        ):
            serve(first, prompt := fresh_prompt(2 * B + 1))
            kill(pool.owner)
            assert serve(second, prompt) == (0, 0)
            pool.start_owner()
            self.assert_hits_resume(first, second)

    def test_s8_a_full_pool_drops_saves(self):
        layers = layers_of("full", "full", heads=8, head_size=1024)  # 1 MiB a block.
        with (
            PoolServers("16MB", ["--default_kv_lease_ttl=1000"]) as pool,
            store_engine(pool.config(), layers=layers, max_batched_tokens=512, num_blocks=32) as first,
            store_engine(pool.config("consumer"), layers=layers, num_blocks=32) as second,
        ):
            serve(first, fresh_prompt(24 * B), max_tokens=1)
            assert first.metric("failures_total", "pool_full") == 1
            assert first.metric("dropped_tokens_total", "pool") >= 8 * B
            self.assert_hits_resume(first, second)
