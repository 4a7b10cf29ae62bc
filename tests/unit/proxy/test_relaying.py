import asyncio
import json

import pytest
from aiohttp import web

from harness.serving.stub_engine import DONE, event
from tests.support.routers.stub_deployment import deployment, documents, hang, in_event_loop, refuse, until


@pytest.mark.parametrize(
    ("route", "asked", "prefill_gets"),
    [
        ("completions", {"n": "2", "max_tokens": 9, "min_tokens": 5}, {"max_tokens": 1}),
        ("chat/completions", {"max_tokens": 9, "max_completion_tokens": 9}, {"max_completion_tokens": 1}),
        ("responses", {"max_output_tokens": 9, "store": True}, {"max_output_tokens": 1, "store": False}),
        ("messages", {"max_tokens": 9, "min_tokens": 5}, {"max_tokens": 1}),
    ],
)
@in_event_loop
async def test_p_makes_one_token_and_d_gets_the_clients_request(route, asked, prefill_gets):
    async with deployment() as proxy:
        asked = {"prompt": "é", "seed": 2**70, "stream": True, "stream_options": {"include_usage": True}, **asked}
        headers = {"Authorization": "Bearer k", "traceparent": "00-ab-cd-01", "X-Request-Id": "r"}
        await proxy.complete(f"/v1/{route}", headers={**headers, "X-data-parallel-rank": "3"}, **asked)
        (p,), (d,) = proxy.prefill[0].calls, proxy.decode[0].calls
        shared = {"prompt": "é", "seed": 2**70}
        assert p.body == {**shared, **prefill_gets, "stream": False, "kv_transfer_params": p.params}
        assert d.body == {**asked, "kv_transfer_params": d.params}
        assert p.invitation.claims == int(asked.get("n", 1))
        for call in (p, d):
            assert call.request.path == f"/v1/{route}"
            assert {name: call.request.headers[name] for name in headers} == headers
        assert [call.request.headers.get("X-data-parallel-rank") for call in (p, d)] == [None, "3"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo", [False, True])
@in_event_loop
async def test_transfer_parameters_cross_in_neither_direction(stream, echo):
    body = (
        '\ufeff{"kv_transfer_params": {"x": "smuggled"}, "kv_transfer_p\\u0061rams": {"x": "smuggled"}, '
        '"vllm_xargs":  {"kv_transfer_params": "smuggled", "kept": 1}, '
        f'"stream": {json.dumps(stream)}, "echo": {json.dumps(echo)}}}'
    )
    async with deployment() as proxy:
        response = await proxy.client.post("/v1/completions", data=body)
        answer = await response.text()
        assert response.status == 200 and "d0" in answer and "kv_transfer_params" not in answer
        for call in proxy.prefill[0].calls + proxy.decode[0].calls:
            assert "smuggled" not in str(call.body) and call.body["vllm_xargs"] == {"kept": 1}


@in_event_loop
async def test_an_error_that_quotes_the_request_does_not_reveal_the_transfer():
    async def quote(engine, call):
        return await refuse(400, str(call.body))(engine, call)

    async with deployment() as proxy:
        proxy.decode[0].behaviour = quote
        status, answer = await proxy.post()
        assert status == 400 and b"hello" in answer
        assert proxy.decode[0].calls[0].invitation.transfer.encode() not in answer


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("completions", {"use_beam_search": "yes"}),
        ("completions", {"echo": True, "logprobs": 1}),
        ("completions", {"n": 0}),
        ("chat/completions", {"prompt_logprobs": 0}),
        ("responses", {"background": True}),
        ("responses", {"tools": [{"type": "function"}, {"type": "code_interpreter"}]}),
    ],
)
@in_event_loop
async def test_what_a_handoff_cannot_serve_goes_to_d_alone(route, body):
    async with deployment() as proxy:
        await proxy.complete(f"/v1/{route}", **body)
        assert not proxy.prefill[0].calls
        assert proxy.decode[0].calls[0].body == {"prompt": "hello", **body}


@in_event_loop
async def test_a_stored_response_is_found_on_the_engine_that_has_it():
    async with deployment(decode=3) as proxy:
        proxy.decode[0].behaviour = proxy.decode[2].behaviour = refuse(404)
        assert (await proxy.complete("/v1/responses", previous_response_id="resp_1"))["choices"] == [{"text": "d1"}]
        for method, path in [("GET", "responses/resp_1?a=1"), ("POST", "responses/resp_1/cancel")]:
            assert "d1" in await (await proxy.client.request(method, f"/v1/{path}")).text()
            assert proxy.decode[1].calls[-1].request.path_qs == f"/v1/{path}"
        proxy.decode[1].behaviour = refuse(404)
        assert (await proxy.client.get("/v1/responses/resp_1")).status == 404


@in_event_loop
async def test_bad_bodies_reach_no_engine():
    deep = b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    async with deployment(max_body_mib=1) as proxy:
        for body, status, hint in [
            *((body, 400, "JSON") for body in (b"", b"{", b"[]", b'{"\xff":1}', deep)),
            (b'{"prompt":"' + b"a" * (2**20 - 12) + b'"}', 413, "1 MiB"),
        ]:
            response = await proxy.client.post("/v1/completions", data=body)
            assert response.status == status and hint in (await response.json())["error"]["message"]
        assert not proxy.prefill[0].calls and not proxy.decode[0].calls


@in_event_loop
async def test_a_stream_cut_at_every_byte_arrives_intact():
    sent = event({"choices": [{"text": '你好🙂 "cached_tokens":1 "kv_transfer_params":2'}]}) + b": note\n\n" + DONE

    async def dribble(engine, call):
        stream = await call.open_stream()
        await engine.meet(call)
        for index in range(len(sent)):
            await stream.write(sent[index : index + 1])
            await asyncio.sleep(0)
        return stream

    async with deployment() as proxy:
        proxy.decode[0].behaviour = dribble
        assert await proxy.post(stream=True) == (200, sent)


@pytest.mark.parametrize("tokens_sent", [0, 1])
@in_event_loop
async def test_a_leaving_client_cancels_both_upstream_requests(tokens_sent):
    async def stall(engine, call):
        stream = await call.open_stream()
        await stream.write(event({"choices": [{"text": "a"}]}) * tokens_sent)
        await hang(engine, call)

    async with deployment() as proxy:
        (p,), (d,) = proxy.prefill, proxy.decode
        p.behaviour, d.behaviour = hang, stall
        request = asyncio.create_task(proxy.post(stream=True))
        await until(lambda: p.calls and d.calls)
        assert await proxy.metric("engine_load", role="decode") == 1
        request.cancel()
        await until(lambda: p.calls[0].cancelled and d.calls[0].cancelled)
        await proxy.until_metric("requests_total", 1, status="499")


@pytest.mark.parametrize(("p_reports", "client_sees"), [(32, 32), (None, 0)])
@in_event_loop
async def test_usage_has_ps_cache_hits_and_only_usage_waits_for_p(p_reports, client_sees, monkeypatch):
    monkeypatch.setattr("vllm_ascend_kv.proxy.handoff.PREFILL_REPLY_SECONDS", 100)
    token_arrived = asyncio.Event()

    async def reply_last(engine, call):
        reply = await engine.answer(call)
        await token_arrived.wait()
        return reply

    async with deployment() as proxy:
        (p,), (d,) = proxy.prefill, proxy.decode
        p.behaviour, p.cached_tokens, d.cached_tokens = reply_last, p_reports, 99
        expected = {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": client_sees}}
        async with proxy.open(stream=True) as response:
            assert b"d0" in await response.content.readline()
            token_arrived.set()
            assert documents(await response.read())[0]["usage"] == expected
        assert (await proxy.complete())["usage"] == expected


@in_event_loop
async def test_a_streamed_response_object_is_edited_too():
    def completed(cached_tokens, **more):
        return {"usage": {"input_tokens_details": {"cached_tokens": cached_tokens}}, **more}

    async def prefill(engine, call):
        await engine.meet(call)
        return web.json_response(completed(16))

    async def decode(engine, call):
        stream = await call.open_stream()
        await engine.meet(call)
        await stream.write(b"event: done\n" + event({"response": completed(99, kv_transfer_params=call.params)}))
        return stream

    async with deployment() as proxy:
        proxy.prefill[0].behaviour, proxy.decode[0].behaviour = prefill, decode
        answer = await proxy.post("/v1/responses", stream=True)
        assert answer == (200, b"event: done\n" + event({"response": completed(16)}))


@in_event_loop
async def test_usage_in_the_first_event_is_edited():
    def report(cached_tokens):
        return event({"choices": [{"text": "a"}], "usage": {"prompt_tokens_details": {"cached_tokens": cached_tokens}}})

    async def report_continuously(engine, call):
        stream = await call.open_stream()
        await engine.meet(call)
        await stream.write(report(99) * 2 + DONE)
        return stream

    async with deployment() as proxy:
        proxy.prefill[0].cached_tokens, proxy.decode[0].behaviour = 16, report_continuously
        assert await proxy.post(stream=True) == (200, report(16) * 2 + DONE)


@in_event_loop
async def test_a_refusal_keeps_its_headers():
    async def be_busy(engine, call):
        return web.Response(status=429, text="busy", headers={"Retry-After": "3"})

    async with deployment() as proxy:
        proxy.prefill[0].behaviour = be_busy
        async with proxy.open() as response:
            assert (response.status, response.content_type, response.headers["Retry-After"]) == (429, "text/plain", "3")
