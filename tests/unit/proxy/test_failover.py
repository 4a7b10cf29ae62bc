import asyncio
import json

import pytest

from harness.serving.stub_engine import DONE, StubEngine, event
from tests.support.routers.stub_deployment import deployment, documents, hang, in_event_loop, refuse, until
from vllm_ascend_kv.proxy import health, pairing

TOKEN = event({"choices": [{"text": "a"}]})
AHEAD_OF_ANY_TOKEN = (
    b": keep-alive\n\n"
    + event({"type": "response.created"})
    + event({"choices": [{"delta": {"role": "assistant", "content": ""}, "finish_reason": None}]})
)

pytestmark = pytest.mark.usefixtures("frequent_probes")


async def hang_up(engine, call):
    call.request.transport.abort()
    await asyncio.Event().wait()


async def fall_ill(engine, call):
    engine.health_status = 503
    await asyncio.Event().wait()


def stream_then(events, behaviour=None):
    async def send(engine, call):
        stream = await call.open_stream()
        await stream.write(events)
        return await behaviour(engine, call) if behaviour else stream

    return send


@pytest.mark.parametrize("fault", [refuse(500), hang_up, fall_ill])
@in_event_loop
async def test_a_failed_p_is_replaced_under_a_new_transfer(fault):
    async with deployment(prefill=2) as proxy:
        (bad, good), (d,) = proxy.prefill, proxy.decode

        async def fail_once_d_waits(engine, call):
            await until(lambda: d.calls and d.calls[-1].pairings)
            return await fault(engine, call)

        async def open_the_stream_early(engine, call):
            stream = await call.open_stream()
            await stream.write(AHEAD_OF_ANY_TOKEN)
            await engine.meet(call)
            await stream.write(TOKEN + DONE)
            return stream

        bad.behaviour, d.behaviour = fail_once_d_waits, open_the_stream_early
        assert await proxy.post(stream=True) == (200, AHEAD_OF_ANY_TOKEN + TOKEN + DONE)
        assert d.calls[-1].pairings[0].result().ticket.boot == "p1"
        assert d.calls[-1].invitation.transfer == good.calls[0].invitation.transfer != bad.calls[0].invitation.transfer


@in_event_loop
async def test_with_no_p_left_d_is_told_why():
    async with deployment(prefill=2) as proxy:
        proxy.prefill[0].behaviour = proxy.prefill[1].behaviour = refuse(500, "out of memory")
        await proxy.complete()
        assert "out of memory" in proxy.decode[0].calls[-1].params["prefill_failed"]
        assert [len(p.calls) for p in proxy.prefill] == [1, 1]


@in_event_loop
async def test_an_engine_that_closes_one_connection_gets_a_second_chance():
    async def hang_up_once(engine, call):
        engine.behaviour = StubEngine.answer
        await hang_up(engine, call)

    async with deployment() as proxy:
        proxy.prefill[0].behaviour = proxy.decode[0].behaviour = hang_up_once
        await proxy.complete()
        assert proxy.decode[0].calls[-1].pairings[0].result().ticket.boot == "p0"


@pytest.mark.parametrize(
    "fault",
    [
        refuse(500),
        hang_up,
        fall_ill,
        stream_then(AHEAD_OF_ANY_TOKEN + event({"error": {"code": 500}})),
        stream_then(AHEAD_OF_ANY_TOKEN + event({"choices": [], "usage": {}}) + DONE),
    ],
)
@in_event_loop
async def test_a_failed_d_is_replaced(fault):
    async with deployment(decode=2) as proxy:
        proxy.decode[0].behaviour = fault
        assert (await proxy.complete(stream=True))["choices"] == [{"text": "d1"}]


@in_event_loop
async def test_a_request_that_fails_everywhere_is_tried_three_times_and_ejects_no_engine():
    async with deployment(prefill=2, decode=4) as proxy:
        for d in proxy.decode:
            d.behaviour = refuse(500, "load error")
        for _ in range(8):
            assert await proxy.post() == (500, b'{"error": {"message": "load error", "code": 500}}')
        assert sum(len(d.calls) for d in proxy.decode) == 8 * 3
        assert await proxy.metric("engine_up") == 6


@in_event_loop
async def test_an_error_in_the_place_of_the_first_token_gets_its_status():
    error = {"error": {"message": "too long", "code": 400}}
    async with deployment() as proxy:
        proxy.prefill[0].behaviour, proxy.decode[0].behaviour = hang, stream_then(event(error) + DONE)
        status, answer = await proxy.post(stream=True)
        assert (status, json.loads(answer)) == (400, error)


@pytest.mark.parametrize("fault", [hang_up, fall_ill])
@in_event_loop
async def test_losing_d_mid_stream_ends_the_stream_with_an_error(fault):
    async with deployment(decode=2) as proxy:
        token_arrived = asyncio.Event()

        async def fail_later(engine, call):
            await token_arrived.wait()
            await fault(engine, call)

        proxy.decode[0].behaviour = stream_then(TOKEN + b'data: {"half an ev', fail_later)
        async with proxy.open(stream=True) as response:
            assert await response.content.readuntil(b"\n\n") == TOKEN
            token_arrived.set()
            (last,) = documents(await response.read())
        assert last["error"]["code"] == 502 and proxy.decode[0].url in last["error"]["message"]
        assert not proxy.decode[1].calls


@pytest.mark.parametrize(("attribute", "frozen"), [("health_delay", 100), ("scheduler_is_frozen", True)])
@in_event_loop
async def test_a_frozen_engine_is_dropped_and_readmitted(attribute, frozen, monkeypatch):
    async with deployment() as proxy:
        (d,) = proxy.decode
        d.behaviour = hang
        request = asyncio.create_task(proxy.post())
        await until(lambda: d.handshakes > 1)
        with monkeypatch.context() as patch:
            patch.setattr(health, "SILENCE_SECONDS", 0.2)
            patch.setattr(d, attribute, frozen)
            status, answer = await request
            assert status == 502 and b"silent" in answer
        d.behaviour = StubEngine.answer
        await proxy.until_metric("engine_up", 2)
        await proxy.complete()


@in_event_loop
async def test_a_slow_engine_is_kept(monkeypatch):
    async def outlast_many_probes(engine, call):
        await engine.meet(call)
        await until(lambda: engine.handshakes > 10)
        return await refuse(418)(engine, call)

    async with deployment() as proxy:
        proxy.decode[0].behaviour, proxy.decode[0].health_delay = outlast_many_probes, 0.02
        assert (await proxy.post())[0] == 418
        assert len(proxy.decode[0].calls) == 1


@in_event_loop
async def test_a_restarted_engine_serves_before_the_next_health_check(monkeypatch):
    async with deployment() as proxy:
        (d,) = proxy.decode
        assert (await proxy.client.get("/health")).status == 200
        await d.stop()
        await proxy.until_metric("engine_up", 0, role="decode")
        monkeypatch.setattr(health, "PROBE_INTERVAL_SECONDS", 100)
        report = await proxy.client.get("/health")
        assert report.status == 503 and (await report.json())["prefill"] == {proxy.prefill[0].url: "up"}
        status, answer = await proxy.post()
        assert status == 502 and d.url.encode() in answer
        await d.start()
        await proxy.complete()


@in_event_loop
async def test_d_stops_waiting_for_a_p_that_failed_after_the_first_token(monkeypatch):
    monkeypatch.setattr(pairing, "LATE_PREFILL_REGISTRATION_SECONDS", 0)
    token_arrived = asyncio.Event()

    async def fail_later(engine, call):
        await token_arrived.wait()
        return await refuse(500)(engine, call)

    async def register_after_a_token(engine, call):
        stream = await call.open_stream()
        await stream.write(TOKEN)
        await engine.meet(call)
        await stream.write(DONE)
        return stream

    async with deployment() as proxy:
        proxy.prefill[0].behaviour, proxy.decode[0].behaviour = fail_later, register_after_a_token
        async with proxy.open(stream=True) as response:
            token_arrived.set()
            assert await response.read() == TOKEN + DONE
        assert proxy.decode[0].calls[0].pairings[0].result().ticket is None
