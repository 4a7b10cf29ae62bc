"""The hand-off under vLLM's real scheduler, with real workers and real Mooncake around a fake model."""

import json
import time

import pytest

from harness.rig.engine import RequestStatus, RigEngine, expected_output, run
from harness.rig.fake_model import WrongKV, allocator, layers_of
from harness.rig.handoffs import PREFILL, assert_hands_off, both_at_once, handoff_scheduler, prefill_first
from harness.serving.engines import random_prompt
from harness.serving.evidence import handoff_config as config

pytestmark = pytest.mark.both_vllms
B = 16
LENGTHS = (1, 2, B - 1, B, B + 1, 2 * B, 2 * B + 1, 65, 200)
CONNECTORS = ("AscendKVLayerwiseConnector", "AscendKVPullConnector")
BYTES_PER_BLOCK = 4 * 2 * B * 4 * 32 * 2


def whole_blocks(tokens):
    return tokens // B * B


@pytest.mark.parametrize("connector", CONNECTORS)
@pytest.mark.parametrize(("layout", "async_scheduling"), [("paged", True), ("split", False), ("fused", True)])
def test_only_missing_blocks_move_for_every_length_and_cache_state(connector, layout, async_scheduling):
    settings = {"allocate": allocator(layout), "async_scheduling": async_scheduling}
    with (
        RigEngine(config("producer", connector), **settings) as p,
        RigEngine(config("consumer", connector), **settings) as d,
    ):
        seeds = iter(range(1000))
        for length in LENGTHS:
            for on_p, on_d in [(0, 0), (length // 2, 0), (length, 0), (0, length // 2), (0, length), (length, length)]:
                prompt = random_prompt(length, next(seeds))
                for engine, cached in ((p, on_p), (d, on_d)):
                    if cached:
                        engine.submit([*prompt[:cached], 5], max_tokens=1)
                        run(engine)
                hit, before = min(whole_blocks(on_d), whole_blocks(length - 1)), d.metric("bytes_total", "handoff")
                assert_hands_off(p, d, prompt, hit)
                assert d.metric("bytes_total", "handoff") - before == -(-(length - 1 - hit) // B) * BYTES_PER_BLOCK


def test_a_corrupted_block_is_noticed_by_these_tests():
    with RigEngine(config("producer")) as p, RigEngine(config("consumer")) as d:
        params = prefill_first(p, prompt := random_prompt(40))
        p.ranks[0].caches[p.layers[2].name][1][0][2, 3] += 1
        d.submit(prompt, params)
        with pytest.raises(WrongKV, match=r"layers.2.* \[19\]"):
            run(p, d)


def test_d_holds_early_layers_before_p_has_computed_its_last(tmp_path):
    trace = tmp_path / "trace"
    with (
        RigEngine(config("producer"), max_batched_tokens=256) as p,
        RigEngine(config("consumer", trace_file=str(trace))) as d,
    ):

        def received():
            return {json.loads(line)["layer"] for line in trace.read_text().splitlines()}

        def pause_before_the_last_layer(name):
            if name == p.layers[2].name:
                run(d, until=lambda: len(received()) == 3)
                assert received() == {0, 1, 2}
                assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
                paused.append(name)

        p.after_layer, paused = pause_before_the_last_layer, []
        _, request = both_at_once(p, d, prompt := random_prompt(100))
        run(p, d)
        assert paused and list(request.output_token_ids) == expected_output(prompt)


@pytest.mark.parametrize("hooks", ["unnamed", "repeated", "none"])
def test_every_layer_moves_whatever_the_hooks_do(hooks):
    with RigEngine(config("producer"), hooks=hooks) as p, RigEngine(config("consumer"), hooks=hooks) as d:
        for connector in (p.ranks[0].connector, d.ranks[0].connector):  # As in warm-up, with nothing bound.
            connector.wait_for_layer_load(p.layers[0].name)
            connector.save_kv_layer(p.layers[0].name, [], None)
            connector.wait_for_save()
        assert_hands_off(p, d, random_prompt(150))


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_batch_with_repeated_prompts_and_ordinary_requests_between_two_engines_of_both_roles(async_scheduling):
    settings = {"async_scheduling": async_scheduling, "num_blocks": 256}
    with RigEngine(config("both"), **settings) as a, RigEngine(config("both", verify=True), **settings) as b:
        prompts = [random_prompt(20 + 13 * (index % 9), index % 9) for index in range(24)]
        requests = [both_at_once(*(a, b)[:: 1 if index % 3 else -1], prompt)[1] for index, prompt in enumerate(prompts)]
        requests += [a.submit(prompts[0]), b.submit(prompts[1])]
        run(a, b)
        assert [list(r.output_token_ids) for r in requests] == [expected_output(p) for p in prompts + prompts[:2]]
        assert a.metric("tokens_total", "handoff") > 0 and b.metric("tokens_total", "handoff") > 0
        assert (a.used_blocks, b.used_blocks) == (0, 0)


def test_lora_and_salt_are_part_of_a_prompts_identity():
    from vllm.lora.request import LoRARequest

    with RigEngine(config("producer")) as p, RigEngine(config("consumer")) as d:
        for seed, fields in enumerate([{"cache_salt": "a"}, {"lora_request": LoRARequest("a", 1, "a")}]):
            params = prefill_first(p, prompt := random_prompt(40, seed), **fields)
            stranger = d.submit(prompt, params)
            run(d)
            owner = d.submit(prompt, params, **fields)
            run(p, d)
            assert (d.computed_tokens[stranger.request_id], d.computed_tokens[owner.request_id]) == (42, 3)


def test_a_request_for_prompt_logprobs_is_computed_on_d_and_releases_p():
    with RigEngine(config("producer")) as p, RigEngine(config("consumer")) as d:
        request = d.submit(prompt := random_prompt(40), prefill_first(p, prompt), sampling={"prompt_logprobs": 0})
        run(p, d, seconds=20)
        assert d.computed_tokens[request.request_id] == 42
        assert p.metric("expired_leases_total") == 0


def test_a_replayed_ticket_never_gives_another_prompts_kv():
    with RigEngine(config("producer"), num_blocks=8) as p, RigEngine(config("consumer"), prefix_caching=False) as d:
        params = prefill_first(p, prompt := random_prompt(60))
        first = d.submit(prompt, params)
        run(p, d)
        other_params = prefill_first(p, other := random_prompt(100, 1))  # Takes the same blocks.
        replays = [d.submit(prompt, params), d.submit(other, params), d.submit(prompt, other_params)]
        run(d)
        assert [d.computed_tokens[r.request_id] for r in (first, *replays)] == [3, 62, 102, 62]
        assert d.metric("misses_total") == 3


def test_held_blocks_are_counted_until_d_has_them():
    with RigEngine(config("producer")) as p, RigEngine(config("consumer")) as d:
        params = prefill_first(p, prompt := random_prompt(60))
        p.step()  # vLLM 0.23 takes a step's statistics before it ends requests.
        assert p.metric("held_blocks") == 4
        d.submit(prompt, params)
        run(p, d)
        assert p.metric("held_blocks") == 0


def assert_outcome(d, request, prompt, policy, cause):
    if policy == "fail":
        assert request.status == RequestStatus.FINISHED_ERROR and not request.output_token_ids
    else:
        assert list(request.output_token_ids) == expected_output(prompt)
    assert d.metric("failures_total", cause) >= 1
    assert d.used_blocks == 0


@pytest.mark.parametrize("policy", ["fail", "recompute"])
class TestFailures:
    def test_an_offer_that_expired_before_the_read(self, policy):
        with RigEngine(config("producer", offer_seconds=0.1)) as p, RigEngine(config("consumer", policy=policy)) as d:
            params = prefill_first(p, prompt := random_prompt(60))
            assert p.used_blocks == 4
            run(p)
            assert (p.used_blocks, p.metric("held_blocks"), p.metric("expired_leases_total")) == (0, 0, 1)
            request = d.submit(prompt, params)
            run(d)
            assert_outcome(d, request, prompt, policy, "offer_gone")

    @pytest.mark.parametrize("tp", [1, 2])
    def test_a_lease_that_ends_during_the_read(self, policy, tp):
        with RigEngine(config("producer"), num_blocks=8) as p, RigEngine(config("consumer", policy=policy), tp=tp) as d:
            params, reads = prefill_first(p, prompt := random_prompt(100)), hold_reads(d.ranks[-1])
            request = d.submit(prompt, params)
            run(d, until=lambda: reads)
            context, book = handoff_scheduler(p)._context, handoff_scheduler(p)._prefill.book
            with context.lock:
                book.tick(time.monotonic() + 60)
            p.submit(random_prompt(100, 1))  # Overwrites the blocks.
            run(p)
            reads.let_go()
            run(d)
            assert_outcome(d, request, prompt, policy, "offer_gone")

    def test_p_aborts_in_the_middle(self, policy):
        with RigEngine(config("producer")) as p, RigEngine(config("consumer", policy=policy)) as d:
            on_p, request = start_loading(p, d, prompt := random_prompt(200))
            p.abort(on_p)
            run(p, d)
            assert_outcome(d, request, prompt, policy, "offer_gone")
            assert p.used_blocks == 0 and d.setbacks in (["offer_gone"], ["load_failed"])

    def test_p_preempts_and_cannot_resume(self, policy):
        with (
            RigEngine(config("producer"), max_num_seqs=1) as p,
            RigEngine(config("consumer", policy=policy, lease_seconds=1.5)) as d,
        ):
            on_p, request = start_loading(p, d, prompt := random_prompt(200))
            p.preempt(on_p)
            p.scheduler.max_num_scheduled_tokens = 0
            run(p, d, until=lambda: not d.busy)
            assert_outcome(d, request, prompt, policy, "preempted")
            assert d.setbacks == ["load_failed"]

    def test_no_p_is_left(self, policy):
        with RigEngine(config("consumer", policy=policy)) as d:
            request = d.submit(prompt := random_prompt(40), {"do_remote_prefill": True, "prefill_failed": "all down"})
            run(d)
            assert_outcome(d, request, prompt, policy, "no_prefill")

    def test_verify_catches_bytes_that_change_on_the_way(self, policy, monkeypatch):
        from vllm_ascend_kv.memory.copier import Copier

        with RigEngine(config("producer")) as p, RigEngine(config("consumer", policy=policy, verify=True)) as d:
            params, copy = prefill_first(p, prompt := random_prompt(40)), Copier.copy
            damaged = d.ranks[0].caches[d.layers[1].name][1][0]

            def copy_and_damage(copier, plans):
                copy(copier, plans)
                damaged[1:4, 0] = 1

            monkeypatch.setattr(Copier, "copy", copy_and_damage)
            request = d.submit(prompt, params)
            run(d, until=lambda: d.metric("failures_total", "checksum"))
            monkeypatch.undo()
            run(p, d)
            assert_outcome(d, request, prompt, policy, "checksum")


def set_model(**fields):
    return {"configure": lambda vllm_config: vars(vllm_config.model_config).update(fields)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (set_model(dtype="float16"), "dtype differs: float16 on P, bfloat16 on D"),
        (set_model(quantization="ascend"), "quantization differs: ascend on P, None on D"),
        (set_model(hf_overrides={"rope_theta": 5}), 'hf_overrides differs: {"rope_theta": 5} on P, {} on D'),
        ({"model_seed": 1}, "weights differs: "),
        ({"layers": layers_of(*["full"] * 4, head_size=64)}, "differs: 128 at the source, 64 here"),
        ({"layers": layers_of(*["full"] * 3)}, "layer model.layers.3.self_attn.attn is missing"),
        ({"version": 1}, "protocol version differs: 1 on P, 2 on D"),
    ],
)
def test_unlike_engines_are_refused_by_name(settings, message, monkeypatch, log):
    settings = dict(settings)
    with RigEngine(config("consumer")) as d:
        monkeypatch.setattr("vllm_ascend_kv.control.channel.PROTOCOL_VERSION", settings.pop("version", 2))
        with RigEngine(config("producer", offer_seconds=3), **settings) as p:
            request = d.submit(prompt := random_prompt(40), prefill_first(p, prompt))
            run(d, p)
            assert_outcome(d, request, prompt, "fail", "incompatible")
            assert message in log.text
            assert p.used_blocks == 0


class hold_reads(list):
    """Keeps a worker's reads from starting, as a slow link would, until `let_go`."""

    def __init__(self, rank):
        self._mover = rank.connector._worker._mover
        self._mover.read = lambda *arguments: self.append(arguments) or self

    def cancel(self):
        """The bytes are on their way all the same."""

    def __bool__(self):
        return len(self) > 0

    def let_go(self):
        del self._mover.read
        for arguments in self:
            self._mover.read(*arguments)


def start_loading(p, d, prompt):
    """Leave P after its first chunk, and D with blocks and waiting for the rest."""
    on_p, on_d = both_at_once(p, d, prompt)
    p.step()
    run(d, until=lambda: on_d.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    return on_p, on_d


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_p_preempts_in_the_middle_and_resumes_in_other_blocks(prefix_caching):
    with (
        RigEngine(config("producer"), num_blocks=16, prefix_caching=prefix_caching) as p,
        RigEngine(config("consumer")) as d,
    ):
        reads = hold_reads(d.ranks[0])
        on_p, request = start_loading(p, d, prompt := random_prompt(200))
        run(d, until=lambda: reads)
        p.preempt(on_p)
        p.step()
        reads.let_go()
        run(p, d)
        assert list(request.output_token_ids) == expected_output(prompt)
        assert (d.computed_tokens[request.request_id], p.used_blocks, d.used_blocks) == (3, 0, 0)


def test_a_cache_reset_on_p_counts_as_a_preemption():
    with RigEngine(config("producer"), num_blocks=16) as p, RigEngine(config("consumer")) as d:
        reads = hold_reads(d.ranks[0])
        _, request = start_loading(p, d, prompt := random_prompt(200))
        run(d, until=lambda: reads)
        p.scheduler.reset_prefix_cache(reset_running_requests=True)
        p.step()
        reads.let_go()
        run(p, d)
        assert list(request.output_token_ids) == expected_output(prompt)
        assert (d.computed_tokens[request.request_id], p.used_blocks, d.used_blocks) == (3, 0, 0)


def test_d_preempts_after_the_load_and_does_not_load_again():
    with RigEngine(config("producer")) as p, RigEngine(config("consumer"), prefix_caching=False) as d:
        _, request = both_at_once(p, d, prompt := random_prompt(100), max_tokens=6)
        run(p, d, until=lambda: len(request.output_token_ids) == 2)
        d.preempt(request)
        run(p, d)
        assert list(request.output_token_ids) == expected_output(prompt, 6)
        assert d.metric("tokens_total", "handoff") == 99 and not d.setbacks


@pytest.mark.parametrize("moment", ["before allocation", "mid-transfer", "after the last layer"])
def test_the_client_leaves(moment):
    with RigEngine(config("producer")) as p, RigEngine(config("consumer"), num_blocks=16) as d:
        prompt, reads = random_prompt(200), hold_reads(d.ranks[0])
        _, request = (both_at_once if moment == "before allocation" else start_loading)(p, d, prompt)
        if moment == "mid-transfer":
            run(d, until=lambda: reads)
        elif moment == "after the last layer":
            reads.let_go()
            run(p, d, until=lambda: request.request_id in d.scheduler.finished_recving_kv_req_ids)
        d.abort(request)
        successor = d.submit(other := random_prompt(200, 1), max_tokens=20)
        if moment == "mid-transfer":
            run(p, d, until=lambda: not p.busy)
            assert not successor.num_computed_tokens, "its blocks were reused while a read could land in them"
            reads.let_go()
        run(p, d, seconds=9)  # Sooner than any lease would end.
        assert list(successor.output_token_ids) == expected_output(other, 20)
        assert (p.used_blocks, d.used_blocks, p.metric("expired_leases_total")) == (0, 0, 0)


def test_a_request_that_ds_api_rejected_releases_p():
    with RigEngine(config("producer")) as p, RigEngine(config("consumer")) as d:
        d.submit([0], prefill_first(p, random_prompt(40)), abort_immediately=True)
        run(p, d, seconds=20)
        assert (p.used_blocks, p.metric("expired_leases_total")) == (0, 0)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_tiny_caches_and_opposite_orders_make_progress(async_scheduling):
    settings = {"num_blocks": 15, "max_batched_tokens": 32, "async_scheduling": async_scheduling}
    with RigEngine(config("producer"), **settings) as p, RigEngine(config("consumer"), **settings) as d:
        prompts = [random_prompt(length, seed) for seed, length in enumerate([200, 130, 90, 180, 60, 150])]
        requests = [both_at_once(p, d, prompt)[1] for prompt in prompts]
        for request in requests:
            d.scheduler.waiting.remove_request(request)
            d.scheduler.waiting.prepend_request(request)
        run(p, d)
        assert [list(r.output_token_ids) for r in requests] == [expected_output(prompt) for prompt in prompts]
        assert d.metric("tokens_total", "handoff") == sum(len(prompt) - 1 for prompt in prompts)
        assert (p.used_blocks, d.used_blocks, p.metric("expired_leases_total")) == (0, 0, 0)


def test_a_slow_peer_is_not_taken_for_dead():
    """Each side's loop stands still for longer than every time limit, in the queue and in the middle of a prefill."""
    limits = {"lease_seconds": 1.5, "offer_seconds": 1}

    def stall(engine):
        end = time.monotonic() + 2.5
        run(engine, until=lambda: time.monotonic() > end)

    with RigEngine(config("producer", **limits)) as p, RigEngine(config("consumer", **limits)) as d:
        _, queued_on_p = both_at_once(p, d, random_prompt(200))
        stall(d)
        p.step()
        stall(d)
        _, queued_on_d = both_at_once(p, d, random_prompt(200, 1))
        stall(p)
        run(p, d)
        assert [d.computed_tokens[r.request_id] for r in (queued_on_p, queued_on_d)] == [3, 3]


TICKET = {"transfer": "t", "digest": "d", "address": "127.0.0.1:1", "boot": "b"}
BAD_PARAMS = [
    "text",
    [1],
    {"do_remote_prefill": True},
    {"do_remote_prefill": "yes", "do_remote_decode": 7},
    {"do_remote_prefill": True, "do_remote_decode": True},
    {"do_remote_prefill": True, "remote_block_ids": [10**18], "remote_host": "x", "remote_port": -1},
    {"do_remote_prefill": True, "ticket": {"transfer": 1}},
    {"do_remote_prefill": True, "ticket": {**TICKET, "address": "nowhere"}},
    {"do_remote_prefill": True, "ticket": {**TICKET, "transfer": "x" * 10**6}},
    {"do_remote_prefill": True, "ticket": {**TICKET, "transfer": "\ud800"}},
    {"do_remote_prefill": True, "ticket": TICKET},
    {"do_remote_prefill": True, "metaserver": "file:///x"},
    {"do_remote_decode": True, "invitation": {"transfer": "t", "callback": "http://127.0.0.1:1", "claims": 10**12}},
    {"do_remote_decode": True, "ticket": TICKET},
]


@pytest.mark.parametrize(
    ("role", "other_roles"), [("producer", {"do_remote_prefill": True, "ticket": TICKET}), ("consumer", PREFILL)]
)
def test_bad_parameters_are_served_locally(role, other_roles):
    with RigEngine(config(role)) as engine:
        for seed, params in enumerate([*BAD_PARAMS, other_roles]):
            request = engine.submit(prompt := random_prompt(20, seed), params)
            run(engine, seconds=9)
            assert list(request.output_token_ids) == expected_output(prompt), params
        assert engine.used_blocks == 0 and engine.metric("failures_total", "bad_params") >= len(BAD_PARAMS) - 4


def test_with_a_secret_only_its_holders_are_heard(monkeypatch, log):
    monkeypatch.setenv("ASCEND_KV_SECRET", "ours")
    with RigEngine(config("producer")) as p, RigEngine(config("consumer"), prefix_caching=False) as d:
        params = prefill_first(p, prompt := random_prompt(40))
        forged = d.submit(prompt, {**params, "ticket": {**params["ticket"], "address": "127.0.0.1:1"}})
        unlisted = d.submit(prompt, {"do_remote_prefill": True, "metaserver": "http://127.0.0.1:1/v1/metaserver"})
        genuine = d.submit(prompt, params)
        run(p, d)
        assert [d.computed_tokens[r.request_id] for r in (forged, unlisted, genuine)] == [42, 42, 3]
        assert "not signed" in log.text and "not listed in the option 'metaservers'" in log.text


def test_p_makes_one_token_for_our_proxy_whatever_the_limit():
    with RigEngine(config("producer")) as p:
        handoff_scheduler(p)._context.callbacks.register = lambda *_: None
        invitation = {"transfer": "truncated", "callback": "http://127.0.0.1/unused"}
        request = p.submit(range(20), {**PREFILL, "invitation": invitation}, max_tokens=9)
        run(p, until=request.is_finished)
        assert request.num_output_tokens == 1
