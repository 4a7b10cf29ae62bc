"""With no fault, no request waits for a timeout, whatever the caches' sizes and the order of arrival."""

import pytest

from harness.rig.engine import RequestStatus, RigEngine, expected_output, run
from harness.rig.fake_model import layers_of
from harness.rig.handoffs import PREFILL, both_at_once, handoff_scheduler, prefill_first
from harness.rig.stores import settle
from harness.serving.evidence import fresh_prompt as fresh
from harness.serving.evidence import handoff_config as config
from harness.serving.pool import store_config
from tests.support.connectors.multi import multi_config
from vllm_ascend_kv.handoff.claims import ClaimStage

pytestmark = pytest.mark.both_vllms
B = 16
ONE_LAYER = {"layers": layers_of("full")}


def assert_answered(engines, *requests):
    run(*engines)
    for request in requests:
        assert list(request.output_token_ids) == expected_output(request.prompt_token_ids, request.max_tokens)
    for engine in engines:
        assert engine.used_blocks == 0


def assert_nothing_failed(*engines):
    assert not [key for engine in engines for key in engine._samples if key.startswith("failures_total")]


def until_offered(d, *requests):
    book = handoff_scheduler(d)._decode.book
    run(until=lambda: all(book.get(request.request_id).stage is ClaimStage.OFFERED for request in requests))


def loading(request):
    return lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


def short_chunks(vllm_config):
    vllm_config.scheduler_config.long_prefill_token_threshold = 32


def test_a_later_prompt_does_not_take_the_blocks_of_a_promised_one():
    with (
        RigEngine(config("producer"), num_blocks=33, configure=short_chunks, **ONE_LAYER) as p,
        RigEngine(config("consumer"), num_blocks=33, **ONE_LAYER) as d,
    ):
        on_p, first = both_at_once(p, d, fresh(400))
        p.step()
        run(d, until=loading(first))
        assert_answered([p, d], first, both_at_once(p, d, fresh(200))[1])
        assert on_p.num_preemptions == 0
        assert_nothing_failed(p, d)


@pytest.mark.emulated
def test_partial_prefills_do_not_fill_a_producer_of_vllm_ascend():
    """In 0.23 it never preempts, so prefills that each lack one block would wait for each other for ever."""
    on_p = {"num_blocks": 20, "max_batched_tokens": 128, "configure": short_chunks}
    with RigEngine(config("producer"), **on_p) as p, RigEngine(config("consumer")) as d:
        assert_answered([p, d], *(both_at_once(p, d, fresh(200))[1] for _ in range(4)))
        assert_nothing_failed(p, d)


def test_a_preemption_after_the_last_chunk_costs_nothing():
    settings = {"async_scheduling": True, **ONE_LAYER}
    with RigEngine(config("producer"), **settings) as p, RigEngine(config("consumer"), **settings) as d:
        on_p, on_d = both_at_once(p, d, fresh(40))
        p.step()
        p.preempt(on_p)
        overwriting = p.submit(fresh(60))
        assert_answered([p, d], on_d, overwriting)
        assert d.metric("tokens_total", "handoff") == 39
        assert_nothing_failed(p, d)


def test_the_handoff_and_the_store_count_each_others_loads():
    settings = {"prefix_caching": False, "max_batched_tokens": 512, **ONE_LAYER}
    both = multi_config(config("consumer"), store_config("consumer", host_size="4MiB"))
    with RigEngine(config("producer"), **settings) as p, RigEngine(both, num_blocks=18, **settings) as d:
        d.submit(prefix := fresh(2 * B + 1))
        settle(d)
        on_p, slow = both_at_once(p, d, fresh(8 * B))
        p.scheduler.waiting.remove_request(on_p)
        others = [both_at_once(p, d, fresh(2 * B + 1))[1] for _ in range(2)]
        p.step()
        until_offered(d, *others)
        hit = d.submit(prefix[: 2 * B] + fresh(2 * B))
        d.step()
        p.scheduler.waiting.add_request(on_p)
        p.step()
        until_offered(d, slow)
        assert_answered([p, d], slow, hit, *others)
        assert_nothing_failed(p, d)


def test_a_failed_load_does_not_wedge_the_requests_before_it():
    with (
        RigEngine(config("producer", lease_seconds=1), **ONE_LAYER) as p,
        RigEngine(config("consumer", policy="recompute", lease_seconds=1), num_blocks=20, **ONE_LAYER) as d,
    ):
        (on_p, earlier), (_, later) = both_at_once(p, d, fresh(200)), both_at_once(p, d, fresh(200))
        p.scheduler.waiting.remove_request(on_p)
        p.step()
        run(d, until=loading(later))
        p.close()
        assert_answered([d], earlier, later, d.submit(fresh(5)))


def test_failed_loads_do_not_wedge_each_other():
    """A load of a window takes few blocks, and computing the prompt in its place takes many."""
    settings = {"layers": layers_of("window"), "num_blocks": 17, "max_batched_tokens": 256}
    with (
        RigEngine(config("producer", lease_seconds=1), **settings | {"num_blocks": 128}) as p,
        RigEngine(config("consumer", policy="recompute", lease_seconds=1), **settings) as d,
    ):
        requests = [d.submit(prompt, prefill_first(p, prompt)) for prompt in map(fresh, [143] * 4)]
        until_offered(d, *requests)
        p.close()
        assert_answered([d], *requests)


def by_priority(vllm_config):
    short_chunks(vllm_config)
    vllm_config.scheduler_config.policy = "priority"


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize(
    "kv_config", [config("both"), store_config("both", host_size="1MiB")], ids=["handoff", "store"]
)
def test_a_request_preempted_while_it_is_scheduled_leaves_no_unwritten_block_cached(kv_config, async_scheduling):
    settings = {"configure": by_priority, "async_scheduling": async_scheduling, "max_batched_tokens": 256}
    with RigEngine(kv_config, num_blocks=12, **settings, **ONE_LAYER) as engine:
        victim = engine.submit(fresh(8 * B), priority=1)
        engine.submit(fresh(1), max_tokens=1, priority=2)  # vLLM 0.35 does not cut a lone prompt into short chunks.
        engine.step()
        # It needs its fourth block in the step in which the victim, ahead of it, takes the last two.
        urgent = engine.submit(fresh(3 * B), max_tokens=4, priority=0)
        assert_answered([engine], victim, urgent)
        assert victim.num_preemptions == 1


def test_two_full_engines_with_both_roles_do_not_wait_for_each_other():
    kv_config = config("both", lease_seconds=2, offer_seconds=600)
    with RigEngine(kv_config, num_blocks=20, **ONE_LAYER) as a, RigEngine(kv_config, num_blocks=20, **ONE_LAYER) as b:
        one, other = fresh(200), fresh(200)
        tickets = prefill_first(a, one), prefill_first(b, other)
        assert_answered([a, b], b.submit(one, tickets[0]), a.submit(other, tickets[1]), a.submit(fresh(5)))
        assert_nothing_failed(a, b)


def test_samples_share_one_copy_of_the_prompt():
    with RigEngine(config("producer"), **ONE_LAYER) as p, RigEngine(config("consumer"), **ONE_LAYER) as d:
        ticket = prefill_first(p, prompt := fresh(20 * B + 6))
        samples, peak = [d.submit(prompt, ticket, 10) for _ in range(8)], 0
        until_offered(d, *samples)
        while not all(sample.is_finished() for sample in samples):
            d.step()
            peak = max(peak, d.used_blocks)
        assert_answered([p, d], *samples)
        assert peak == 20 + 8 and d.metric("tokens_total", "handoff") == 20 * B + 8 * 5
        assert [d.computed_tokens[sample.request_id] for sample in samples] == [10] * 8


def test_an_id_can_be_used_again_while_p_holds_its_blocks():
    with RigEngine(config("producer"), **ONE_LAYER) as p, RigEngine(config("consumer"), **ONE_LAYER) as d:
        prompts = [fresh(40) for _ in range(3)]
        tickets = [prefill_first(p, prompt, request_id="retried") for prompt in prompts]
        assert_answered([p, d], *map(d.submit, prompts, tickets))
        assert d.metric("tokens_total", "handoff") == 3 * 39


def test_an_id_can_be_used_again_while_its_aborted_load_is_still_out():
    with RigEngine(config("producer"), **ONE_LAYER) as p, RigEngine(config("consumer"), **ONE_LAYER) as d:
        _, aborted = both_at_once(p, d, fresh(200), request_id="retried")
        p.step()
        run(d, until=loading(aborted))
        d.abort(aborted)
        assert_answered([p, d], d.submit(prompt := fresh(40), prefill_first(p, prompt), request_id="retried"))


def test_an_id_that_is_in_use_does_not_kill_the_engine():
    with RigEngine(config("producer"), **ONE_LAYER) as p:
        first = p.submit(fresh(200), request_id="twice")
        p.submit(fresh(40), PREFILL, request_id="twice")
        assert_answered([p], first)
