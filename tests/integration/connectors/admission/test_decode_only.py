"""A decode engine that cannot prefill refuses whatever would need a prefill, by whichever path it gets there."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from vllm.config import set_current_vllm_config

from harness.rig.engine import IS_OLD_VLLM, KVTransferConfig, RequestStatus, RigEngine, expected_output, run
from harness.rig.fake_model import allocator, layers_of
from harness.rig.handoffs import assert_hands_off, both_at_once, prefill_first
from harness.rig.stores import settle
from harness.serving.evidence import fresh_prompt as fresh
from harness.serving.evidence import handoff_config as config
from harness.serving.pool import store_config
from tests.support.connectors.multi import BYSTANDER, multi_config
from vllm_ascend_kv.connectors.admission import decode_only
from vllm_ascend_kv.memory.layout import Unsupported

pytestmark = pytest.mark.both_vllms
MLA = layers_of("mla", "mla")
POLICIES = pytest.mark.parametrize("policy", ["fail", "recompute"])


def nz(vllm_config):
    vllm_config.additional_config = {"enable_kv_nz": True}


def moe_with_recompute_scheduler(vllm_config):
    vllm_config.additional_config = {"recompute_scheduler_enable": True}
    vllm_config.model_config.get_num_experts = lambda: 4


@contextmanager
def pair(policy="fail", p_options=(), **settings):
    with (
        RigEngine(config("producer", lease_seconds=1, **dict(p_options)), layers=MLA) as p,
        RigEngine(
            config("consumer", policy=policy, lease_seconds=1),
            layers=MLA, allocate=allocator("nz"), configure=nz, **settings,
        ) as d,
    ):  # fmt: skip
        yield p, d


def assert_refused(d, request, because, computed=0):
    run(d)
    assert request.status == RequestStatus.FINISHED_ERROR and d.computed_tokens[request.request_id] == computed
    assert d.used_blocks == 0
    if not IS_OLD_VLLM:  # That release cannot tell the client why.
        assert because in d.last_outputs[request.request_id].error.message


@POLICIES
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_every_request_without_kv_fails_alone(policy, async_scheduling, log):
    with pair(policy, async_scheduling=async_scheduling) as (p, d):
        prompts = [fresh(40) for _ in range(7)]
        _, healthy = both_at_once(p, d, prompts[0], max_tokens=20)
        requests = [
            d.submit(prompts[1]),
            d.submit(prompts[2], {"do_remote_prefill": True, "ticket": 5}),
            d.submit(prompts[3], {"do_remote_decode": True}),
            d.submit(prompts[4], {"do_remote_prefill": True, "prefill_failed": "every prefill engine is down"}),
            d.submit(prompts[5], prefill_first(p, fresh(40))),
            d.submit(prompts[6], prefill_first(p, prompts[6]), sampling={"prompt_logprobs": 0}),
        ]
        run(p, d, until=healthy.is_finished)
        for request in requests:
            assert_refused(d, request, "enable_kv_nz")
        assert list(healthy.output_token_ids) == expected_output(prompts[0], 20)
        assert d.metric("failures_total", "cannot_prefill") == len(requests)
        assert len({line for line in log.messages if "cannot prefill (with enable_kv_nz" in line}) == len(requests)
        assert d.scheduler.recompute_kv_load_failures == (policy == "recompute")


@POLICIES
def test_other_weights_on_p_fail_the_request(policy):
    with pair(policy, {"weights_id": "other"}) as (p, d):
        assert_refused(d, d.submit(prompt := fresh(40), prefill_first(p, prompt)), "no prefill engine has supplied")


def test_a_load_that_fails_half_way_is_not_recomputed():
    with pair("recompute") as (p, d):
        _, request = both_at_once(p, d, fresh(200))
        p.step()
        run(d, until=lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        p.close()
        assert_refused(d, request, "no prefill engine has supplied")


@POLICIES
def test_a_preempted_request_is_not_recomputed(policy):
    with pair(policy) as (p, d):
        _, request = both_at_once(p, d, fresh(40), max_tokens=20)
        run(p, d, until=lambda: request.num_output_tokens == 5)
        d.preempt(request)
        assert_refused(d, request, "it was preempted", computed=5)


def test_a_request_that_needs_only_its_last_token_is_served():
    with pair() as (p, d):
        assert_hands_off(p, d, prompt := fresh(33))
        for request in (d.submit(prompt), d.submit([7])):
            run(d)
            assert list(request.output_token_ids) == expected_output(request.prompt_token_ids)


@pytest.mark.parametrize("store_first", [False, True])
def test_a_partial_store_hit_neither_is_prefilled_nor_beats_the_handoff(store_first):
    children = [config("consumer"), store_config("consumer", host_size="4MiB")][:: -1 if store_first else 1]
    settings = {"prefix_caching": False, "configure": moe_with_recompute_scheduler}
    with RigEngine(config("producer")) as p, RigEngine(multi_config(*children), **settings) as d:
        assert_hands_off(p, d, prompt := fresh(40))
        settle(d)
        assert d.metric("saved_tokens_total", "host") == 32
        assert_hands_off(p, d, prompt)
        assert_refused(d, d.submit(prompt), "mixture of experts")
        assert d.metric("tokens_total", "host") == 0


def test_a_store_alone_refuses_too():
    with RigEngine(store_config("consumer", host_size="4MiB"), configure=moe_with_recompute_scheduler) as d:
        assert_refused(d, d.submit(fresh(40)), "mixture of experts")


def test_another_packages_store_may_not_come_first():
    kv_config = multi_config(BYSTANDER, config("consumer"))
    with RigEngine(config("consumer")) as any_engine:
        current = any_engine.config
    current.kv_transfer_config = KVTransferConfig(**kv_config)  # As vLLM's worker sets it.
    with set_current_vllm_config(current), pytest.raises(Unsupported, match="list the hand-off before Bystander"):
        RigEngine(kv_config, layers=MLA, configure=nz)


W8A8 = {"model.layers.0.self_attn.q_a_proj.weight": "W8A8"}


def settings(
    role="consumer", mla=False, sparse=False, moe=False, weights=None, batch=512, scheduler=None, **additional
):
    return SimpleNamespace(
        kv_transfer_config=SimpleNamespace(kv_role=f"kv_{role}"),
        model_config=SimpleNamespace(
            use_mla=mla, is_moe=moe, hf_text_config=SimpleNamespace(**({"index_topk": 2048} if sparse else {}))
        ),
        quant_config=None if weights is None else SimpleNamespace(quant_description=weights),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=batch, scheduler_cls=scheduler),
        additional_config=additional,
    )


@pytest.mark.parametrize(
    ("given", "on_023", "on_035"),
    [
        (settings(), "", ""),
        (settings(mla=True), "", ""),
        (settings(mla=True, weights=W8A8), "MLAPO", "MLAPO"),
        (settings(mla=True, weights={}), "MLAPO", "MLAPO"),
        (settings(mla=True, weights=dict.fromkeys(W8A8, "FLOAT")), "", ""),
        (settings(mla=True, weights=W8A8, batch=1025), "", ""),
        (settings(mla=True, weights=W8A8, enable_mlapo=False), "", ""),
        (settings(mla=True, weights=W8A8, mlapo_keep_prefill_weights=True), "MLAPO", ""),
        (settings("both", mla=True, weights=W8A8), "", ""),
        (settings(mla=True, sparse=True, weights=W8A8), "", ""),
        (settings(mla=True, sparse=True, enable_sparse_sfa_c8=True), "enable_sparse_sfa_c8", ""),
        (settings(recompute_scheduler_enable=True), "", ""),
        (settings(moe=True), "", ""),
        (settings(moe=True, recompute_scheduler_enable="false"), "", ""),
        (settings(moe=True, recompute_scheduler_enable=True), "experts", "experts"),
        (settings(moe=True, scheduler_config={"recompute_scheduler_enable": True}), "experts", "experts"),
        (settings(moe=True, scheduler="vllm_ascend.AsyncRecomputeScheduler"), "experts", "experts"),
        (settings(moe=True, scheduler="vllm_ascend.DecoderAppendPrefillRecomputeScheduler"), "", ""),
        (settings("producer", moe=True, recompute_scheduler_enable=True), "", ""),
    ],
)
def test_which_settings_take_the_prefill_away(given, on_023, on_035, monkeypatch):
    for release, expected in (("0.23.0", on_023), ("0.35.0rc1", on_035)):
        monkeypatch.setattr("vllm_ascend_kv.connectors.compat.ascend.ascend_release", lambda release=release: release)
        reason = decode_only.why_no_prefill(given)
        assert expected in reason and bool(reason) == bool(expected)
