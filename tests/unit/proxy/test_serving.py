"""What clients and operators see of the proxy itself: its routes, ids, log, counters and limits."""

import asyncio
import json
import logging

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from harness.serving.stub_engine import StubEngine, event, metrics_of
from tests.support.routers.stub_deployment import deployment, documents, hang, in_event_loop, refuse, until
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.engine_info import EngineInfo
from vllm_ascend_kv.proxy.server import ProxySettings, running
from vllm_ascend_kv.proxy.usage import PromptUsage


@in_event_loop
async def test_other_routes_go_to_an_engine_that_can_serve_them():
    pure_decoder = metrics_of(EngineInfo("handoff", "kv_consumer", cannot_prefill="it has an NZ cache"))
    async with deployment(decode=2, metrics=[None, pure_decoder, pure_decoder]) as proxy:
        proxy.decode[0].behaviour = refuse(500)
        for method, path, engine in [
            ("POST", "/tokenize", proxy.decode[1]),
            ("POST", "/v1/messages/count_tokens?beta=true", proxy.decode[1]),
            ("GET", "/version", proxy.decode[1]),
            ("GET", "/v1/models", proxy.decode[1]),
            ("OPTIONS", "/v1/chat/completions", proxy.decode[1]),
            ("POST", "/v1/embeddings", proxy.prefill[0]),
        ]:
            body = {"input": "a", "kv_transfer_params": {"x": 1}} if method == "POST" else None
            assert engine.name in await (await proxy.client.request(method, path, json=body)).text()
            call = engine.calls[-1]
            assert (call.request.method, call.request.path_qs) == (method, path)
            assert call.body == ({"input": "a"} if body else {})
        assert await proxy.outcomes() == {}


@in_event_loop
async def test_an_upload_passes_as_it_is():
    async def read_form(engine, call):
        return web.json_response({"type": call.request.content_type, "body": await call.request.text()})

    async with deployment() as proxy:
        proxy.decode[0].behaviour = read_form
        form = aiohttp.FormData()
        form.add_field("file", b"RIFF", filename="a.wav")
        seen = await (await proxy.client.post("/v1/audio/transcriptions", data=form)).json()
        assert seen["type"] == "multipart/form-data" and "RIFF" in seen["body"]


@pytest.mark.parametrize(
    ("on_prefill", "on_decode", "expected"),
    [
        (
            {"prompt_tokens": 50, "prompt_tokens_details": {"cached_tokens": 16, "created_cache_tokens": 32}},
            {"prompt_tokens": 50, "prompt_tokens_details": {"cached_tokens": 49, "created_cache_tokens": 0}},
            {"prompt_tokens": 50, "prompt_tokens_details": {"cached_tokens": 16, "created_cache_tokens": 32}},
        ),
        (
            {"input_tokens": 50, "input_tokens_details": {"cached_tokens": 16, "cache_write_tokens": 32}},
            {"input_tokens": 50, "input_tokens_details": {"cached_tokens": 49}},
            {"input_tokens": 50, "input_tokens_details": {"cached_tokens": 16}},
        ),
        (
            {"input_tokens": 1, "cache_read_input_tokens": 16, "cache_creation_input_tokens": 32},
            {"input_tokens": 1, "cache_read_input_tokens": 49, "cache_creation_input_tokens": 0},
            {"input_tokens": 2, "cache_read_input_tokens": 16, "cache_creation_input_tokens": 32},
        ),
        (
            "nonsense",
            {"input_tokens": 1, "cache_read_input_tokens": 49},
            {"input_tokens": 50, "cache_read_input_tokens": 0},
        ),
    ],
)
def test_usage_has_ps_cache_figures_and_ds_total(on_prefill, on_decode, expected):
    PromptUsage.of(on_prefill).put_into(on_decode)
    assert on_decode == expected


@pytest.mark.parametrize(
    ("headers", "body", "expected"),
    [
        ({"X-Request-Id": "mine"}, {"request_id": "other"}, "mine"),
        ({}, {"request_id": "in the body"}, "in the body"),
        ({}, {}, None),
        ({}, {"request_id": "two\r\nlines"}, None),
        ({"X-Request-Id": "long" * 100}, {}, None),
    ],
)
@in_event_loop
async def test_one_id_is_in_the_reply_the_log_and_both_engines_requests(headers, body, expected, caplog):
    caplog.set_level(logging.INFO)
    async with deployment() as proxy:
        (p,), (d,) = proxy.prefill, proxy.decode
        async with proxy.open(headers=headers, stream=True, **body) as response:
            request_id = response.headers["X-Request-Id"]
            await response.read()
        assert request_id == expected or (expected is None and len(request_id) == 32)
        for call in p.calls + d.calls:
            assert call.request.headers["X-Request-Id"] == call.params["proxy_request_id"] == request_id
        line = f'"POST /v1/completions" 200 id={request_id!r} prefill={p.url} decode={d.url} handoff=paired attempts=1'
        await until(lambda: line in caplog.text)


@in_event_loop
async def test_an_engine_never_sees_one_id_twice_for_a_request():
    async with deployment(decode=2) as proxy:
        proxy.decode[0].behaviour = refuse(500)
        async with proxy.open(headers={"X-Request-Id": "r"}) as response:
            assert response.headers["X-Request-Id"] == "r"
        assert [d.calls[0].request.headers["X-Request-Id"] for d in proxy.decode] == ["r", "r-2"]


@in_event_loop
async def test_a_d_without_a_connector_moves_the_counters():
    async def compute_it_all(engine, call):
        await until(lambda: len(proxy.prefill[0].calls) == 2)
        await proxy.until_metric("engine_load", 0, role="prefill")
        return web.json_response({})

    async with deployment() as proxy:
        await proxy.complete(prompt="a" * 400)
        proxy.decode[0].behaviour = compute_it_all
        await proxy.complete()
        proxy.decode[0].behaviour = refuse(400)
        await proxy.post()
        assert await proxy.outcomes() == {"paired": 1, "unpaired": 1, "refused": 1}
        assert await proxy.metric("decode_computed_tokens_total") == 100
        assert await proxy.metric("prompt_tokens_total") == pytest.approx(200, abs=2)


@in_event_loop
async def test_requests_over_the_limit_get_429_in_their_apis_form():
    async with deployment(max_open_requests=2) as proxy:
        (d,) = proxy.decode
        d.behaviour = hang
        requests = [asyncio.create_task(proxy.post()) for _ in range(2)]
        await until(lambda: len(d.calls) == 2)
        async with proxy.open() as response:
            assert (response.status, response.headers["Retry-After"]) == (429, "1") and response.headers["X-Request-Id"]
        refusal = json.loads((await proxy.post("/v1/messages"))[1])
        assert (refusal["type"], refusal["error"]["type"]) == ("error", "rate_limit_error")
        assert (await proxy.client.get("/health")).status == 200 and await proxy.metric("open_requests") == 2
        d.behaviour = StubEngine.answer
        requests[0].cancel()
        await proxy.until_metric("open_requests", 1)
        await proxy.complete()
        requests[1].cancel()


@in_event_loop
async def test_an_error_ahead_of_a_messages_first_token_gets_its_status():
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": "too long"}}

    async def fail(engine, call):
        stream = await call.open_stream()
        await stream.write(event({"type": "message_start", "message": {}}) + event(error))
        return stream

    async with deployment() as proxy:
        proxy.decode[0].behaviour = fail
        status, answer = await proxy.post("/v1/messages", stream=True)
        assert (status, json.loads(answer)) == (400, error)


@pytest.mark.parametrize("route", ["completions", "responses", "messages"])
@in_event_loop
async def test_a_stream_that_outlasts_the_drain_ends_with_an_error(route):
    async def stall(engine, call):
        await (await call.open_stream()).write(event({"choices": [{"text": "a"}]}))
        await hang(engine, call)

    p, d = await StubEngine("p").start(), await StubEngine("d").start()
    d.behaviour = stall
    async with aiohttp.ClientSession() as client:
        async with running(ProxySettings([URL(p.url)], [URL(d.url)], drain_seconds=0.01), Trust(None)) as url:
            response = await client.post(f"{url}/v1/{route}", json={"stream": True})
        answer = await response.read()
    assert "shut down" in documents(answer)[-1]["error"]["message"]
    assert (b"event: error\n" in answer) == (route != "completions")
    await asyncio.gather(p.stop(), d.stop())
