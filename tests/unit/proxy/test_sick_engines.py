"""Engines that pass their health checks and fail requests, or that are shutting down."""

import asyncio
import errno
import json

import pytest
from aiohttp import web

from harness.serving.stub_engine import DONE, StubEngine, event
from tests.support.routers.stub_deployment import deployment, documents, hang, in_event_loop, refuse, until
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.proxy import callback, ejection, health

pytestmark = pytest.mark.usefixtures("frequent_probes")

TOKEN = event({"choices": [{"text": "a"}]})
START = event({"type": "message_start", "message": {}})
ABORT = {"choices": [{"text": "", "finish_reason": "abort"}]}


def sending(answer):
    """Answers with these events, or with this document, written as vLLM writes it."""

    async def behaviour(engine, call):
        if isinstance(answer, dict):
            return web.Response(body=json.dumps(answer, separators=(",", ":")))
        stream = await call.open_stream()
        await stream.write(answer)
        return stream

    return behaviour


def failing_loads(from_engine, then=None):
    async def behaviour(engine, call):
        await engine.meet(call)
        if call.pairings[0].result().ticket.boot != from_engine:
            return web.json_response({"choices": [{"text": "loaded"}]})
        assert await engine.report(call, "incompatible", "weights differs") == 200
        return await (then or refuse(500, "Internal server error"))(engine, call)

    return behaviour


@in_event_loop
async def test_a_dead_p_does_not_replace_a_healthy_one_after_ds_error():
    async with deployment(prefill=2, decode=2) as proxy:
        await proxy.prefill[1].stop()
        await proxy.until_state(proxy.prefill[1], "down")
        proxy.decode[0].behaviour = refuse(500)
        for _ in range(8):
            await proxy.complete()
        assert [call.pairings[0].result().ticket.boot for call in proxy.decode[1].calls] == ["p0"] * 8


@pytest.mark.parametrize("role", ["prefill", "decode"])
@in_event_loop
async def test_an_engine_that_fails_what_others_serve_is_ejected_for_a_while(role, monkeypatch):
    monkeypatch.setattr(ejection, "FIRST_SECONDS", 100)
    async with deployment(**{role: 2}) as proxy:
        bad, good = getattr(proxy, role)
        bad.behaviour = refuse(500, "out of order")
        for _ in range(12):
            await proxy.complete()
        assert len(bad.calls) == ejection.FAULTS_TO_EJECT and (await proxy.states())[bad.url] == "ejected"
        assert await proxy.metric("engine_up", engine=bad.url) == 0
        bad.behaviour = StubEngine.answer
        await good.stop()
        await proxy.complete()
        assert len(bad.calls) == ejection.FAULTS_TO_EJECT + 1, "it is better than none"


def test_ejections_grow_until_a_success(monkeypatch):
    now = [0]
    monkeypatch.setattr(ejection.time, "monotonic", lambda: now[0])
    record, lengths = ejection.Ejection(), []
    assert [record.note_fault("") for _ in range(4)] == [0, 0, 10, 0]
    record.note_success()  # Of a request from before the ejection.
    for _ in range(5):
        now[0] += 1000
        assert not record.is_active
        lengths.append(record.note_fault(""))
    assert lengths == [20, 40, 80, 160, 160]
    now[0] += 1000
    record.note_success()
    assert [record.note_fault("") for _ in range(3)] == [0, 0, 10]


@pytest.mark.parametrize(
    ("route", "answer"),
    [
        ("completions", ABORT),
        ("completions", event(ABORT) + DONE),
        ("responses", {"status": "cancelled"}),
        ("responses", event({"type": "response.completed", "response": {"status": "cancelled"}})),
        ("messages", {"content": []}),
        ("messages", START + event({"type": "message_delta", "delta": {"stop_reason": None}})),
    ],
)
@in_event_loop
async def test_an_aborted_request_is_tried_elsewhere_and_its_engine_avoided(route, answer):
    async with deployment(decode=2) as proxy:
        proxy.decode[0].behaviour = sending(answer)
        for _ in range(3):
            assert "d1" in str(await proxy.complete(f"/v1/{route}", stream=isinstance(answer, bytes)))
        assert len(proxy.decode[0].calls) == 1


@in_event_loop
async def test_an_empty_message_is_a_failure_but_no_abort():
    """vLLM 0.23 sends it for a failed load."""
    ending = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 0}}
    async with deployment() as proxy:
        proxy.decode[0].behaviour = sending(START + event(ending) + event({"type": "message_stop"}))
        assert (await proxy.post("/v1/messages", stream=True))[0] == 502
        assert await proxy.metric("engine_up") == 2


@in_event_loop
async def test_a_p_that_aborts_is_replaced():
    async with deployment(prefill=2) as proxy:
        proxy.prefill[0].behaviour = sending(ABORT)
        await proxy.complete()
        assert await proxy.outcomes() == {"failed": 1, "paired": 1}


@in_event_loop
async def test_an_abort_is_never_passed_off_as_an_answer():
    async with deployment() as proxy:
        proxy.decode[0].behaviour = sending(TOKEN + event(ABORT) + DONE)
        token, last = documents((await proxy.post(stream=True))[1])
        assert token["choices"] == [{"text": "a"}] and last["error"]["code"] == 503
        proxy.decode[0].behaviour = sending(ABORT)
        status, answer = await proxy.post()
        assert status == 503 and b"aborted" in answer


@pytest.mark.parametrize(
    ("route", "fields", "answer"),
    [
        ("messages", {}, {"content": [{"input": {**ABORT, "stop_reason": "recomputed"}}], "stop_reason": "tool_use"}),
        ("responses", {}, {"status": "completed", "metadata": {"status": "cancelled", "finish_reason": "abort"}}),
        ("responses", {"background": True}, {"status": "cancelled"}),
        ("completions/derender", {}, ABORT),
    ],
)
@in_event_loop
async def test_what_only_looks_like_an_abort_passes(route, fields, answer):
    async with deployment() as proxy:
        proxy.decode[0].behaviour = sending(answer)
        assert await proxy.complete(f"/v1/{route}", **fields) == answer


@pytest.mark.parametrize("role", ["prefill", "decode"])
@in_event_loop
async def test_a_request_is_given_up_when_its_engine_neither_listens_nor_schedules(role, monkeypatch):
    monkeypatch.setattr(health, "LAST_WORDS_SECONDS", 0.05)
    async with deployment(prefill=2, decode=2) as proxy:
        dying, d = getattr(proxy, role)[0], proxy.decode[0]
        dying.behaviour = d.behaviour = hang
        request = asyncio.create_task(proxy.complete())
        await until(lambda: dying.handshakes > 1 and d.calls)
        d.behaviour = StubEngine.answer
        await dying.stop_listening()
        await proxy.until_state(dying, "down")
        handshakes = dying.handshakes
        await until(lambda: dying.handshakes > handshakes + 15)
        assert not dying.calls[0].cancelled, "it may still finish while its scheduler lives"
        dying.stop_scheduler()
        await request
        assert await proxy.outcomes() == {"failed": 1, "paired": 1}


@in_event_loop
async def test_a_stream_that_flows_outlives_its_engines_health(monkeypatch):
    may_end = asyncio.Event()

    async def keep_sending(engine, call):
        stream = await call.open_stream()
        while not may_end.is_set():
            await stream.write(TOKEN)
            await asyncio.sleep(0.001)
        await stream.write(DONE)
        return stream

    async with deployment() as proxy:
        (d,) = proxy.decode
        d.behaviour = keep_sending
        async with proxy.open(stream=True) as response:
            monkeypatch.setattr(health, "SILENCE_SECONDS", 0.5)
            d.health_delay = 100
            await proxy.until_state(d, "down")
            may_end.set()
            assert (await response.read()).endswith(TOKEN + DONE)


@in_event_loop
async def test_an_engine_whose_probe_is_overdue_is_avoided(monkeypatch):
    async with deployment(decode=2) as proxy:
        slow, quick = proxy.decode
        slow.health_delay = quick.health_delay = 100
        monkeypatch.setattr(health, "OVERDUE_SECONDS", 0)
        await quick.stop()
        await proxy.until_state(quick, "down")
        await asyncio.sleep(0.05)
        monkeypatch.setattr(health, "OVERDUE_SECONDS", 100)
        quick.health_delay = 0
        await quick.start()
        await proxy.until_state(quick, "up")
        for _ in range(4):
            await proxy.complete()
        assert not slow.calls


@in_event_loop
async def test_with_no_p_the_client_learns_why_d_failed():
    async with deployment() as proxy:
        await proxy.prefill[0].stop()
        await proxy.until_state(proxy.prefill[0], "down")
        proxy.decode[0].behaviour = refuse(500, "Internal server error")
        status, answer = await proxy.post()
        assert status == 503 and b"No prefill engine" in answer and b"refuses connections" in answer
        assert await proxy.outcomes() == {"no_prefill": 1}


async def break_off(engine, call):
    await (await call.open_stream()).write(event({"type": "response.created"}))
    call.request.transport.close()
    await asyncio.Event().wait()


@pytest.mark.parametrize("ending", [None, break_off])
@in_event_loop
async def test_a_failed_load_is_tried_with_another_p_and_else_explained(ending):
    async with deployment(prefill=2, secret="s") as proxy:
        proxy.decode[0].behaviour = failing_loads("p0", then=ending)
        assert (await proxy.complete())["choices"] == [{"text": "loaded"}]
        await proxy.prefill[1].stop()
        await proxy.until_state(proxy.prefill[1], "down")
        status, answer = await proxy.post()
        assert status == 503 and b"incompatible: weights differs" in answer


@in_event_loop
async def test_a_load_that_d_makes_up_for_is_counted():
    async with deployment() as proxy:
        proxy.decode[0].behaviour = failing_loads("p0", then=sending({"choices": []}))
        await proxy.complete()
        assert await proxy.outcomes() == {"recomputed": 1}
        assert await proxy.metric("decode_computed_tokens_total") == await proxy.metric("prompt_tokens_total") > 0


@in_event_loop
async def test_an_unsigned_setback_is_refused():
    async def forge(engine, call):
        await engine.meet(call)
        engine._trust = Trust("another")
        return web.json_response({"status": await engine.report(call, "a", "b")})

    async with deployment(secret="s") as proxy:
        proxy.decode[0].behaviour = forge
        assert await proxy.complete() == {"status": 403} and await proxy.outcomes() == {"paired": 1}


@in_event_loop
async def test_a_callback_that_cannot_listen_is_named(monkeypatch):
    def exhausted(host, port):
        raise OSError(errno.EMFILE, "Too many open files")

    async with deployment(prefill=0, decode=0, admin=True) as proxy:
        p, d = await StubEngine("p").start(), await StubEngine("d").start()
        await proxy.change("add", "prefill", p.url)
        await proxy.change("add", "decode", d.url)
        d.behaviour = refuse(500)
        with monkeypatch.context() as patch:
            patch.setattr(callback, "_bind", exhausted)
            status, answer = await proxy.post()
        assert status == 503 and b"the proxy cannot listen" in answer and b"Too many open files" in answer
        d.behaviour = StubEngine.answer
        await proxy.complete()
        await asyncio.gather(p.stop(), d.stop())


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("hangs_up", [False, True])
@in_event_loop
async def test_a_request_that_crashes_engines_does_not_reach_them_all(role, hangs_up):
    async def crash(engine, call):
        await engine.stop_listening()
        if hangs_up:
            call.request.transport.abort()
        return web.Response(status=500)

    async with deployment(prefill=5, decode=5) as proxy:
        for engine in getattr(proxy, role):
            engine.behaviour = crash
        assert (await proxy.post())[0] >= 500
        assert sum(bool(engine.calls) for engine in getattr(proxy, role)) == 3


@in_event_loop
async def test_a_request_that_no_p_can_serve_ejects_none():
    async with deployment(prefill=2) as proxy:
        for engine in proxy.prefill:
            engine.behaviour = refuse(500)
        assert [(await proxy.post())[0] for _ in range(4)] == [200] * 4
        assert set((await proxy.states()).values()) == {"up"}


@in_event_loop
async def test_an_ejection_shows_nothing_of_the_request():
    async with deployment(decode=2) as proxy:
        proxy.decode[0].behaviour = refuse(500, "cannot handle a private prompt")
        while (await proxy.states())[proxy.decode[0].url] != "ejected":
            await proxy.complete()
        async with proxy.client.get("/status") as response:
            status = await response.text()
        assert "HTTP 500" in status and "private" not in status


@in_event_loop
async def test_requests_end_when_an_engine_stops_behind_a_port_forwarder(monkeypatch):
    monkeypatch.setattr(health, "LAST_WORDS_SECONDS", 0.5)
    async with deployment() as proxy:
        (d,) = proxy.decode
        d.behaviour = hang
        request = asyncio.create_task(proxy.post())
        await until(lambda: d.calls)
        await d.stop_listening()
        async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", d.port):
            d.stop_scheduler()
            assert (await request)[0] == 502
