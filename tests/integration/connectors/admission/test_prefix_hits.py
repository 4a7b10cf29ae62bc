"""No scheduler of vLLM or vllm-ascend resumes a request at a prefix hit that one of its cache groups lacks."""

import pkgutil
from dataclasses import replace

import pytest

from harness.rig.engine import IS_OLD_VLLM, RequestStatus, expected_output, managers, run
from harness.rig.fake_model import FakeLayer, layers_of
from harness.rig.handoffs import assert_hands_off, both_at_once, fresh, pair

pytestmark = pytest.mark.both_vllms
B = 16
RECURRENT = layers_of("state", "full")
_CORE = "vllm_ascend.core"
SCHEDULERS = [
    pytest.param("", id="vLLM"),
    pytest.param(f"{_CORE}.recompute_scheduler.RecomputeScheduler", id="recompute", marks=pytest.mark.emulated),
]
if not IS_OLD_VLLM:
    SCHEDULERS += [
        pytest.param(f"{_CORE}.dyntra_lb_scheduler.DyntraLBScheduler", id="DyntraLB", marks=pytest.mark.emulated),
    ]


def decoder(scheduler, **additional_config):
    def configure(vllm_config):
        vllm_config.additional_config = additional_config
        if scheduler:
            vllm_config.scheduler_config.scheduler_cls = pkgutil.resolve_name(scheduler)

    return {"configure": configure}


def with_a_cached_prompt(p, d):
    """D then has this prompt's attention blocks, and a state only at their end."""
    assert_hands_off(p, d, prompt := fresh(10 * B + 5))
    return prompt


def assert_answers(p, d, request):
    run(p, d)
    assert list(request.output_token_ids) == expected_output(request.prompt_token_ids, request.max_tokens)
    assert (p.used_blocks, d.used_blocks) == (0, 0)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("layers", [RECURRENT, layers_of("state", "window", "full")], ids=["state", "and window"])
def test_every_request_finds_its_state(scheduler, layers):
    with pair(layers, {}, decoder(scheduler), policy="recompute", options={"host_size": "4MiB"}) as (p, d):
        first = with_a_cached_prompt(p, d)
        for prompt in (first[: 8 * B] + fresh(5), first[: 4 * B + 1]):
            assert_answers(p, d, request := both_at_once(p, d, prompt)[1])
            assert d.computed_tokens[request.request_id] == 3
        assert_answers(p, d, d.submit(first[: 7 * B] + fresh(40)))

        on_p, request = both_at_once(p, d, first[: 6 * B] + fresh(100))
        p.step()
        run(d, until=lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        p.abort(on_p)
        assert_answers(p, d, request)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_an_engine_that_cannot_prefill_loads_a_prompt_whose_attention_it_has(scheduler):
    with pair(RECURRENT, {}, decoder(scheduler, enable_kv_nz=True), options={"host_size": "4MiB"}) as (p, d):
        first = with_a_cached_prompt(p, d)
        assert_answers(p, d, request := both_at_once(p, d, first[: 4 * B + 1])[1])
        assert d.computed_tokens[request.request_id] == 3
        plain = d.submit(first[: 6 * B + 1])
        run(d)
        assert (plain.status, d.computed_tokens[plain.request_id]) == (RequestStatus.FINISHED_ERROR, 0)


@pytest.mark.skipif(IS_OLD_VLLM, reason="vLLM 0.23 has no divergent hits of its own")
def test_attention_blocks_beyond_ds_own_state_are_not_loaded_again():
    with pair(RECURRENT) as (p, d):
        assert_hands_off(p, d, with_a_cached_prompt(p, d)[: 8 * B] + fresh(40), local_hit=8 * B)


@pytest.mark.skipif(IS_OLD_VLLM, reason="vLLM 0.23 has no divergent hits of its own")
def test_a_second_attention_group_that_has_lost_blocks_shortens_the_hit():
    manager = managers.FullAttentionManager.config()
    manager = replace(manager, manager_cls=type("OtherFullAttentionManager", (manager.manager_cls,), {}))
    second = FakeLayer("model.layers.2.attn", group="second", manager=manager)  # vLLM looks it up by itself.
    with pair((*RECURRENT, second)) as (p, d):
        _, request = both_at_once(p, d, first := fresh(10 * B + 5))
        run(p, d, until=lambda: request.num_output_tokens)
        table, _ = d.block_tables(request)[second.name]
        run(p, d)
        d.scheduler.kv_cache_manager.evict_blocks(set(table[2:]))
        assert_answers(p, d, both_at_once(p, d, first[: 8 * B] + fresh(40))[1])
