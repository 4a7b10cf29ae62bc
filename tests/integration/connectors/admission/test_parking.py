"""Requests that wait for a connector cost vLLM's scheduler no prefix lookups, and lose nothing by it."""

import collections
import threading
from types import SimpleNamespace

import pytest

from harness.rig.engine import RequestStatus, RigEngine, expected_output, run
from harness.rig.fake_model import layers_of
from harness.rig.handoffs import both_at_once, handoff_scheduler
from harness.rig.stores import serve, store_engine
from harness.serving.evidence import fresh_prompt, handoff_config
from harness.serving.pool import PoolServers
from harness.serving.processes import wait_until
from tests.support.connectors.multi import BYSTANDER, multi_config
from vllm_ascend_kv.handoff.claims import ClaimStage
from vllm_ascend_kv.store.pool.mooncake import MooncakePool

pytestmark = pytest.mark.both_vllms
B = 16
SMALL = {"layers": layers_of("full")}
CONSUMER = handoff_config("consumer")
RECOMPUTE = "vllm_ascend.core.recompute_scheduler.RecomputeScheduler"


def count_lookups(engine):
    """vLLM's prefix lookups from now on, by request."""
    counts, manager = collections.Counter(), engine.scheduler.kv_cache_manager
    look_up = manager.get_computed_blocks
    manager.get_computed_blocks = lambda request, *more: counts.update([request]) or look_up(request, *more)
    return counts


def steps(engine, count):
    for _ in range(count):
        engine.step()


@pytest.mark.parametrize(
    ("config", "scheduler", "async_scheduling"),
    [
        (CONSUMER, None, False),
        (multi_config(BYSTANDER, CONSUMER), None, True),
        pytest.param(CONSUMER, RECOMPUTE, False, marks=pytest.mark.emulated),
    ],
)
def test_a_wait_for_p_takes_two_lookups_and_keeps_the_local_hit(config, scheduler, async_scheduling):
    def configure(vllm_config):
        vllm_config.scheduler_config.scheduler_cls = scheduler

    with (
        RigEngine(handoff_config("producer"), **SMALL) as p,
        RigEngine(config, configure=configure, async_scheduling=async_scheduling, **SMALL) as d,
    ):
        prefix = fresh_prompt(3 * B)
        d.submit([*prefix, 1])
        run(d)
        p.submit(fresh_prompt(126 * B), max_tokens=1)  # P has no blocks to offer until this ends.
        p.step()
        prompts, lookups = [prefix + fresh_prompt(B) for _ in range(4)], count_lookups(d)
        aborted, *requests = [both_at_once(p, d, prompt)[1] for prompt in prompts]
        steps(d, 20)
        d.abort(aborted)
        run(p, d)
        assert [lookups[request] for request in (aborted, *requests)] == [1, 2, 2, 2]
        for request in requests:
            assert list(request.output_token_ids) == expected_output(request.prompt_token_ids)
        assert d.metric("tokens_total", "handoff") == 3 * (B - 1)
        assert aborted.status == RequestStatus.FINISHED_ABORTED and d.used_blocks == 0


def test_an_offer_during_a_step_starts_the_load_in_the_next_and_the_grammar_is_back():
    with RigEngine(handoff_config("producer"), **SMALL) as p, RigEngine(CONSUMER, **SMALL) as d:
        d.submit(fresh_prompt(5), max_tokens=50)
        _, request = both_at_once(p, d, fresh_prompt(2 * B))
        request.structured_output_request = compiled = SimpleNamespace(grammar=object())
        lookups, claim = count_lookups(d), handoff_scheduler(d)._decode.book.get(request.request_id)
        steps(d, 5)
        assert lookups[request] == 1
        d.after_layer = lambda _: (p.step(), wait_until(lambda: claim.stage is ClaimStage.OFFERED))
        d.step()
        d.after_layer = None
        d.step()
        assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        assert request.structured_output_request is compiled


def test_a_wait_for_the_pool_takes_two_lookups(monkeypatch):
    with PoolServers() as pool, store_engine(pool.config()) as writer, store_engine(pool.config()) as reader:
        serve(writer, prompt := fresh_prompt(2 * B + 1))
        may_answer, exist = threading.Event(), MooncakePool.exist
        monkeypatch.setattr(MooncakePool, "exist", lambda *arguments: may_answer.wait() and exist(*arguments))
        lookups, request = count_lookups(reader), reader.submit(prompt)
        steps(reader, 20)
        may_answer.set()
        run(reader)
        assert (lookups[request], reader.metric("tokens_total", "pool")) == (2, 2 * B)
        assert list(request.output_token_ids) == expected_output(prompt)
