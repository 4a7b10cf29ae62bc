"""Preemption under vllm-ascend's own recompute scheduler, around the fake model, which checks every restored byte."""

from contextlib import contextmanager

import pytest

from harness.rig.engine import IS_OLD_VLLM, RequestStatus, RigEngine, drafting, expected_output, managers, run
from harness.rig.fake_model import FakeLayer, WrongKV, allocator, layers_of
from harness.rig.handoffs import prefill_first
from harness.serving.evidence import fresh_prompt as fresh
from harness.serving.evidence import handoff_config as config
from harness.serving.pool import store_config
from tests.support.connectors.multi import BYSTANDER, multi_config
from vllm_ascend_kv.connectors.store.worker import StoreWorker

pytestmark = [pytest.mark.both_vllms, pytest.mark.emulated]
ANSWER = 40
HANDOFF = config("consumer", host_size="4MiB")
STORE = store_config("consumer", host_size="4MiB")
TOO_SMALL = config("consumer", host_size="40KiB")  # One block.


def recompute_scheduler(vllm_config):
    name = "AsyncRecomputeScheduler" if vllm_config.scheduler_config.async_scheduling else "RecomputeScheduler"
    vllm_config.scheduler_config.scheduler_cls = f"vllm_ascend.core.recompute_scheduler.{name}"


def nz(vllm_config):
    vllm_config.additional_config = {"enable_kv_nz": True}


def moe(vllm_config):
    vllm_config.model_config.get_num_experts = lambda: 4


@contextmanager
def crowded(kv_config=HANDOFF, both=(), also=None, params=(), **on_d):
    """D has room for three prompts, but not for their answers. Yields it and the requests."""
    both = dict(both)

    def configure(vllm_config):
        for change in filter(None, (recompute_scheduler, both.get("configure"), also)):
            change(vllm_config)

    on_d = {**both, "num_blocks": 12, "prefix_caching": False, **on_d, "configure": configure}
    with RigEngine(config("producer"), **both) as p, RigEngine(kv_config, **on_d) as d:
        prompts = [fresh(length) for length in (37, 45, 48)]
        tickets = [{**prefill_first(p, prompt), **dict(params)} for prompt in prompts]
        requests = [d.submit(prompt, ticket, ANSWER) for prompt, ticket in zip(prompts, tickets, strict=True)]
        yield d, requests


def tiers(d):
    children = getattr(d.scheduler.connector, "_connectors", [d.scheduler.connector])
    halves = [child._scheduler._swap if child.HANDS_OFF else child._scheduler for child in children]
    return [half._tier for half in halves if half]


def assert_whole(requests):
    for request in requests:
        assert list(request.output_token_ids) == expected_output(request.prompt_token_ids, ANSWER)


HYBRID = {"layers": layers_of("full", "window", "state")}
UNCACHED_HYBRID = {**HYBRID, "prefix_caching": False}


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="two keys"),
        pytest.param({"async_scheduling": True}, id="async scheduling"),
        pytest.param({"prefix_caching": True}, id="prefix caching"),
        pytest.param({"tp": 2, "partition": (1, 3)}, id="TP and PP"),
        pytest.param({"both": {"configure": drafting}, "num_blocks": 14}, id="drafts"),
        pytest.param({"both": {"layers": layers_of("mla")}, "allocate": allocator("nz"), "also": nz}, id="NZ"),
        pytest.param({"both": {"layers": layers_of("window", window=60)}, "num_blocks": 12}, id="window"),
        pytest.param({"both": UNCACHED_HYBRID, "num_blocks": 24}, id="hybrid"),
        pytest.param({"both": HYBRID, "prefix_caching": True, "num_blocks": 24}, id="aligned"),
        pytest.param({"both": {"layers": layers_of("mla")}, "tp": 2}, id="a shared tier"),
        pytest.param(
            {"kv_config": multi_config(HANDOFF, STORE), "both": HYBRID, "prefix_caching": True, "num_blocks": 24},
            id="aligned, beside a store",
        ),
        pytest.param({"kv_config": multi_config(HANDOFF, STORE), "async_scheduling": True}, id="beside a store"),
        pytest.param({"kv_config": multi_config(STORE, HANDOFF), "also": moe}, id="behind a store"),
        pytest.param(
            {
                "kv_config": multi_config(HANDOFF, store_config("consumer", host_size="4MiB", load=False)),
                "both": {"layers": layers_of("mla")}, "allocate": allocator("nz"), "also": nz,
            },
            id="NZ beside a store for victims",
        ),
    ],
)  # fmt: skip
def test_a_victim_resumes_without_a_prefill(settings):
    with crowded(**settings) as (d, requests):
        run(d)
        assert_whole(requests)
        assert sum(request.num_preemptions for request in requests) and d.metric("restored_tokens_total")
        assert [d.computed_tokens[request.request_id] for request in requests] == [ANSWER] * 3
        (tier,) = tiers(d)
        assert (d.used_blocks, tier.index.num_held, d.metric("recomputed_tokens_total")) == (0, 0, 0)


@pytest.mark.skipif(IS_OLD_VLLM, reason="vLLM 0.23 has no bounded replay")
def test_a_replayed_window_returns_whole_after_a_local_hit():
    manager = managers.SlidingWindowManager.config(sliding_window=60, bounded_replay=True)
    layers = (*layers_of("full"), FakeLayer("model.layers.1.swa", "window", window=60, manager=manager))
    with crowded(both={"layers": layers}, prefix_caching=True, num_blocks=28) as (d, requests):
        run(d)
        assert_whole(requests)
        assert d.metric("restored_tokens_total") and not d.metric("recomputed_tokens_total")


def test_a_skipped_copy_is_noticed(monkeypatch):
    monkeypatch.setattr(StoreWorker, "swap_out", lambda worker, step: None)
    with crowded() as (d, _), pytest.raises(WrongKV):
        run(d)


def test_a_victim_that_is_aborted_frees_its_slots():
    with crowded() as (d, requests):
        run(d, until=lambda: any(request.num_preemptions for request in requests))
        victim = next(request for request in requests if request.num_preemptions)
        assert tiers(d)[0].index.num_held
        d.abort(victim)
        run(d)
        assert_whole(request for request in requests if request is not victim)
        assert (d.used_blocks, len(tiers(d)[0].index)) == (0, 0)


def test_without_room_an_engine_that_can_prefill_recomputes(log):
    with crowded(TOO_SMALL) as (d, requests):
        run(d)
        assert_whole(requests)
        assert d.metric("recomputed_tokens_total") and d.metric("failures_total", "no_swap_space")
        assert "raise 'host_size'" in log.text and len(tiers(d)[0].index) == 0


def test_without_room_an_engine_that_cannot_prefill_gives_an_error():
    with crowded(TOO_SMALL, also=moe) as (d, requests):
        run(d)
        victims = [request for request in requests if request.num_preemptions]
        assert victims and all(victim.status == RequestStatus.FINISHED_ERROR for victim in victims)
        assert_whole(request for request in requests if request not in victims)
        assert all(output.stop_reason is None for output in d.last_outputs.values()) and d.used_blocks == 0


@pytest.mark.parametrize("kv_config", [TOO_SMALL, multi_config(HANDOFF, store_config("consumer", host_size="40KiB"))])
def test_without_room_a_victim_goes_back_to_our_proxy(kv_config):
    with crowded(kv_config, params={"resubmits": True}) as (d, requests):
        run(d)
        cut = [request for request in requests if d.last_outputs[request.request_id].stop_reason == "recomputed"]
        assert cut and not any(request.num_preemptions for request in requests)
        assert_whole(request for request in requests if request not in cut)
        assert (d.used_blocks, tiers(d)[0].index.num_held, d.scheduler.requests) == (0, 0, {})


def test_without_room_a_store_leaves_the_victim_to_another_packages_handoff():
    children = [BYSTANDER, store_config("consumer", host_size="40KiB")]
    kv_config = {"kv_connector": "MultiConnector", "kv_role": "kv_consumer"}
    kv_config["kv_connector_extra_config"] = {"connectors": children}
    with RigEngine(kv_config, num_blocks=12, prefix_caching=False, configure=recompute_scheduler) as d:
        requests = [d.submit(fresh(40), max_tokens=ANSWER) for _ in range(3)]
        run(d)
        assert "recomputed" in [output.stop_reason for output in d.last_outputs.values()]
        assert not any(request.num_preemptions for request in requests)
