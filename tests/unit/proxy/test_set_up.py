"""The proxy asks each engine what it is, and routes by the answer."""

import json

import pytest

from harness.serving.stub_engine import metrics_of
from tests.support.routers.stub_deployment import deployment, in_event_loop, until
from vllm_ascend_kv.engine_info import EngineInfo
from vllm_ascend_kv.proxy import health


def ours(role, weights="a", **more):
    return metrics_of(EngineInfo("handoff", f"kv_{role}", json.dumps({"weights": weights}), **more))


P, D, PURE_D = ours("producer"), ours("consumer"), ours("consumer", cannot_prefill="it has an NZ cache")


async def report(proxy):
    async with proxy.client.get("/health") as response:
        return response.status, await response.json()


@pytest.mark.parametrize(
    ("metrics", "fault"),
    [
        (metrics_of(), "ASCEND_KV_TAKE_OVER=1"),
        (metrics_of(EngineInfo("store", "kv_both")) + "ascend_kv_tokens_total 0\n", "no hand-off connector"),
        (P, "its kv_role is kv_producer, and a decode engine needs kv_consumer"),
        (metrics_of(EngineInfo("handoff", "kv_consumer", "[")), "cannot be read"),
    ],
    ids=["another connector", "only our store", "the other role", "nonsense"],
)
@in_event_loop
async def test_an_engine_that_is_set_up_wrongly_gets_nothing(metrics, fault, caplog):
    async with deployment(decode=2, metrics=[P, metrics, D], up=2) as proxy:
        wrong, right = proxy.decode
        await until(lambda: fault in caplog.text)
        for _ in range(4):
            assert (await proxy.complete())["choices"][0]["text"] == right.name
        status, states = await report(proxy)
        assert status == 200 and fault in states["decode"][wrong.url]
        await right.stop()
        await proxy.until_metric("engine_up", 0, role="decode")
        status, answer = await proxy.post()
        assert status in (502, 503) and fault.encode() in answer and (await report(proxy))[0] == 503
        assert not wrong.calls


@in_event_loop
async def test_an_engine_is_checked_before_a_request_that_outruns_its_health_check(monkeypatch):
    async with deployment(metrics=[P, D]) as proxy:
        (d,) = proxy.decode
        await d.stop()
        await proxy.until_metric("engine_up", 0, role="decode")
        monkeypatch.setattr(health, "PROBE_INTERVAL_SECONDS", 100)
        d.metrics = metrics_of()
        await d.start()
        status, answer = await proxy.post()
        assert status == 503 and b"no hand-off connector" in answer and not d.calls


@in_event_loop
async def test_an_earlier_release_and_kv_both_are_accepted():
    async with deployment(metrics=[ours("both"), metrics_of() + "ascend_kv_tokens_total 0\n"]) as proxy:
        await proxy.complete()
        assert proxy.decode[0].calls[0].body["kv_transfer_params"]["do_remote_prefill"]


@in_event_loop
async def test_an_engine_without_statistics_gets_parameters_that_other_connectors_ignore(caplog):
    async with deployment(metrics=["python_info 1\n"] * 2) as proxy:
        await proxy.complete()
        for engine in (*proxy.prefill, *proxy.decode):
            assert list(engine.calls[0].body["kv_transfer_params"]) == ["ascend_kv"] and engine.calls[0].invitation
        assert "--disable-log-stats" in caplog.text


@in_event_loop
async def test_only_engines_with_one_fingerprint_are_paired(caplog):
    metrics = [ours("producer", "b"), P, D, ours("consumer", "c")]
    async with deployment(prefill=2, decode=2, metrics=metrics) as proxy:
        for _ in range(4):
            await proxy.complete()
        assert [len(engine.calls) for engine in (*proxy.prefill, *proxy.decode)] == [0, 4, 4, 0]
        _, states = await report(proxy)
        assert "weights differs: b on P, c on D" in states["decode"][proxy.decode[1].url]
        assert "weights differs: b on P, a on D" in states["prefill"][proxy.prefill[0].url]
        await until(lambda: "gets no hand-offs" in caplog.text)


@in_event_loop
async def test_without_a_matching_prefill_engine_the_policy_decides():
    async with deployment(metrics=[ours("producer", "b"), D]) as proxy:
        await proxy.complete()
        assert "weights differs: b on P, a on D" in proxy.decode[0].calls[0].params["prefill_failed"]
        assert not proxy.prefill[0].calls


@pytest.mark.parametrize("fields", [{"prompt_logprobs": 0}, {"echo": True}, {"use_beam_search": True}], ids=str)
@in_event_loop
async def test_a_request_for_one_engine_goes_to_one_that_can_prefill(fields):
    async with deployment(decode=2, metrics=[P, PURE_D, D]) as proxy:
        for _ in range(2):
            assert (await proxy.complete(**fields))["choices"][0]["text"] == "d1"
        await proxy.decode[1].stop()
        assert (await proxy.complete(max_tokens=9, **fields))["choices"][0]["text"] == "p0"
        assert proxy.prefill[0].calls[0].body == {"prompt": "hello", "max_tokens": 9, **fields}
        assert not proxy.decode[0].calls


@in_event_loop
async def test_an_engine_that_cannot_prefill_is_not_asked_to_when_p_is_gone():
    async with deployment(metrics=[P, PURE_D]) as proxy:
        await proxy.prefill[0].stop()
        await proxy.until_metric("engine_up", 0, role="prefill")
        status, answer = await proxy.post()
        assert status == 503 and b"No prefill engine" in answer and b"refuses connections" in answer
        assert not proxy.decode[0].calls


@in_event_loop
async def test_a_p_that_gets_sealed_parameters_keeps_a_limit_above_the_thinking_budget():
    async with deployment(metrics=["python_info 1\n"]) as proxy:
        await proxy.post("/v1/messages", max_tokens=4096, thinking={"type": "enabled", "budget_tokens": 1024})
        assert proxy.prefill[0].calls[0].body["max_tokens"] == 4096
