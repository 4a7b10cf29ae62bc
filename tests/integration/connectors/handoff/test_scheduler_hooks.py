"""What vLLM 0.35 asks of a connector beyond loads: sleep, early loads, and blocks about to be freed."""

import pkgutil

import pytest
import torch
from vllm.v1.core.sched.interface import PauseState

from harness.rig.engine import IS_OLD_VLLM, RequestStatus, RigEngine, expected_output, run
from harness.rig.fake_model import layers_of
from harness.rig.handoffs import PREFILL, assert_hands_off, both_at_once, fresh, pair, prefill_first
from harness.serving.evidence import handoff_config
from harness.serving.pool import store_config

pytestmark = pytest.mark.skipif(IS_OLD_VLLM, reason="vLLM 0.23 has none of these hooks")
B = 16
GQA = layers_of("full", "full")


def sleep_mode(vllm_config):
    vllm_config.model_config.enable_sleep_mode = True


def early_loads(vllm_config):
    vllm_config.scheduler_config.max_num_inflight_kv_loads = 4


@pytest.mark.parametrize("sleepers", ["p", "d", "pd"])
def test_hand_offs_go_on_after_sleep(sleepers):
    with pair(GQA, {"tp": 2}, configure=sleep_mode) as (p, d):
        engines = [{"p": p, "d": d}[name] for name in sleepers]
        for _ in range(3):
            assert_hands_off(p, d, fresh(150))
            for step in (RigEngine.sleep, RigEngine.sleep, RigEngine.wake, RigEngine.wake):  # vLLM may repeat either.
                for engine in engines:
                    step(engine)
        assert_hands_off(p, d, fresh(150))


@pytest.mark.parametrize("sleeper", ["p", "d"])
def test_a_cache_that_is_unmapped_in_mid_transfer_gives_no_token(sleeper):
    """vLLM drains an engine first. This is what happens if that should ever fail."""
    with pair(GQA, configure=sleep_mode, options={"lease_seconds": 1}) as (p, d):
        engine = {"p": p, "d": d}[sleeper]
        _, request = both_at_once(p, d, fresh(220))
        p.step()
        run(d, until=lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        engine.ranks[0].connector.unregister_kv_caches()
        run(p, d)
        assert (request.status, p.used_blocks, d.used_blocks) == (RequestStatus.FINISHED_ERROR, 0, 0)
        engine.wake()
        assert_hands_off(p, d, fresh(150))


def test_a_paused_engine_leaves_its_weights_alone_in_an_empty_step():
    with RigEngine(handoff_config("consumer"), configure=sleep_mode) as d:
        d.scheduler.connector._admission.identity.query = lambda output: "query"  # The fake model has no weights.
        d.scheduler.set_pause_state(PauseState.PAUSED_NEW)
        d.abort(d.submit(fresh(5)))
        assert d.scheduler.schedule().kv_connector_metadata.identity_query is None
        d.scheduler.set_pause_state(PauseState.UNPAUSED)
        d.submit(fresh(5))
        assert d.scheduler.schedule().kv_connector_metadata.identity_query is not None


def test_the_host_tier_outlives_a_sleep_that_keeps_it():
    with RigEngine(store_config("both", host_size="8MiB"), configure=sleep_mode) as engine:
        engine.submit(prompt := fresh(100))
        run(engine)
        engine.sleep(reset_connector=False)
        engine.wake()
        request = engine.submit(prompt)
        run(engine)
        assert list(request.output_token_ids) == expected_output(prompt)
        assert engine.metric("tokens_total", "host") == 6 * B


def test_a_hand_off_loads_while_the_batch_is_full():
    with pair(GQA, {}, {"max_num_seqs": 1, "configure": early_loads}) as (p, d):
        ticket = prefill_first(p, prompt := fresh(100))
        running = d.submit(fresh(5), max_tokens=1500)
        d.step()
        d.submit(fresh(5))
        request = d.submit(prompt, ticket)
        run(d, p, until=lambda: d.metric("tokens_total", "handoff") == 99)
        assert not running.is_finished()
        d.abort(running)
        run(p, d)
        assert list(request.output_token_ids) == expected_output(prompt)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "scheduler",
    [
        "core.recompute_scheduler.RecomputeScheduler",
        "core.dyntra_lb_scheduler.DyntraLBScheduler",
        "patch.platform.patch_balance_schedule.BalanceScheduler",
    ],
)
def test_early_loads_strand_no_request_under_vllm_ascends_own_schedulers(scheduler):
    def configure(vllm_config):
        early_loads(vllm_config)
        vllm_config.scheduler_config.scheduler_cls = pkgutil.resolve_name(f"vllm_ascend.{scheduler}")

    with pair(GQA, {}, {"configure": configure}) as (p, d):
        if "Balance" in scheduler:  # Its option needs DP.
            d.scheduler._balance_enabled, d.scheduler.balance_queue = True, [torch.zeros(1)]
        assert_hands_off(p, d, fresh(100))


def test_a_store_hit_loads_while_the_batch_is_full():
    config = store_config("both", host_size="8MiB", load_async=True)
    with RigEngine(config, max_num_seqs=1, prefix_caching=False, configure=early_loads) as engine:
        engine.submit(prompt := fresh(100))
        run(engine)
        running = engine.submit(fresh(5), max_tokens=1500)
        run(engine, until=lambda: running.num_output_tokens)
        request = engine.submit(prompt)
        run(engine, until=lambda: engine.metric("tokens_total", "host") == 6 * B)
        assert not running.is_finished()
        engine.abort(running)
        run(engine)
        assert list(request.output_token_ids) == expected_output(prompt)


@pytest.mark.parametrize("is_released", [True, False])
def test_p_waits_a_moment_for_held_blocks_before_it_preempts(is_released):
    settings = {"layers": GQA, "prefix_caching": False}
    with (
        RigEngine(handoff_config("producer", lease_seconds=8 if is_released else 1), num_blocks=11, **settings) as p,
        RigEngine(handoff_config("consumer"), **settings) as d,
    ):
        decoding = p.submit(fresh(B), max_tokens=4 * B)
        held = p.submit(prompt := fresh(8 * B), PREFILL, max_tokens=1)
        run(p, until=lambda: held.is_finished() and decoding.num_tokens > 2 * B)
        if is_released:
            for _ in range(5):
                assert not p.step()
            d.submit(prompt, p.returned_params[held.request_id])
            run(p, d)
            assert (decoding.num_preemptions, decoding.num_output_tokens) == (0, 4 * B)
        else:
            run(p, until=lambda: decoding.num_preemptions)
            assert p.used_blocks == 8
