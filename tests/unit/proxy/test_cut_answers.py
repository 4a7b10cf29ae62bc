"""The proxy never passes on an answer that vllm-ascend's recompute scheduler has cut short."""

import json

import pytest
from aiohttp import web

from harness.serving.stub_engine import DONE, event, metrics_of
from tests.support.routers.stub_deployment import deployment, documents, in_event_loop, refuse
from vllm_ascend_kv.engine_info import EngineInfo
from vllm_ascend_kv.proxy.attempts import MAX_FRUITLESS_CUTS

METRICS = [
    metrics_of(EngineInfo("handoff", "kv_producer")),
    metrics_of(EngineInfo("handoff", "kv_consumer", scheduler="recompute", max_model_len="30")),
]
CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "hello"}]
PROMPT = [1, 2, 3]


def counting(cut_after, tail="", first_delta="content"):
    """A model whose next token is its context's length. It is cut short after so many tokens, each time."""

    async def behaviour(engine, call):
        if call.request.path == "/detokenize":
            return web.json_response({"prompt": "".join(f"{token} " for token in call.body["tokens"]) + tail})
        is_chat, body = call.request.path == CHAT, call.body
        prompt = body["prompt"] if isinstance(body["prompt"], list) else PROMPT
        limit = body.get("max_tokens") or (30 - len(prompt) if is_chat else 16)
        tokens = range(len(prompt), len(prompt) + min(limit, cut_after))
        cut = len(tokens) < limit
        ending = {"finish_reason": "stop" if cut else "length", "stop_reason": "recomputed" if cut else None}
        call.body = {**body, "prompt": str(body["prompt"])}
        await engine.meet(call)
        call.body = body
        if not body.get("stream"):
            return web.Response(body=json.dumps({"choices": [ending]}, separators=(",", ":")))
        stream, heading = await call.open_stream(), {"id": f"id-{len(engine.calls)}", "object": call.request.path}
        for token in (*tokens, None):
            text = "" if token is None else f"{token} "
            choice = {"delta": {first_delta: text}} if is_chat else {"text": text}
            if body.get("return_token_ids"):
                choice |= {"token_ids": [token] if text else [], "prompt_token_ids": prompt}
            await stream.write(event({**heading, "choices": [{**choice, **({} if text else ending)}]}))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
        await stream.write(event({**heading, "choices": [], "usage": usage}) + DONE)
        return stream

    return behaviour


def with_behaviour(proxy, behaviour):
    async def prefill(engine, call):
        call.body = {**call.body, "prompt": str(call.body["prompt"])}
        return await type(engine).answer(engine, call)

    proxy.prefill[0].behaviour, proxy.decode[0].behaviour = prefill, behaviour


def text_of(events):
    choices = [choice for each in events for choice in each.get("choices", ())]
    return "".join(choice["delta"].get("content", "") if "delta" in choice else choice["text"] for choice in choices)


@pytest.mark.parametrize(("route", "fields"), [("/v1/completions", {}), (CHAT, {"messages": MESSAGES})])
@in_event_loop
async def test_a_stream_goes_on_from_its_last_token(route, fields):
    async with deployment(metrics=METRICS) as proxy:
        with_behaviour(proxy, counting(cut_after=2))
        _, answer = await proxy.post(route, stream=True, max_tokens=23, min_tokens=3, temperature=0.5, **fields)
        events = documents(answer)
        assert text_of(events) == "".join(f"{token} " for token in range(3, 26))
        assert {(each["id"], each["object"]) for each in events} == {("id-1", route)}
        assert all(("delta" in each["choices"][0]) == (route == CHAT) for each in events[:-1])
        assert events[-1]["usage"] == {"prompt_tokens": 3, "completion_tokens": 23}
        assert answer.count(b"finish_reason") == answer.count(b"[DONE]") == 1
        assert b"recomputed" not in answer and b"token_ids" not in answer
        second = proxy.decode[0].calls[2]
        assert second.params["resubmits"] and proxy.prefill[0].calls[1].body["prompt"] == "[1, 2, 3, 3, 4]"
        assert [second.body[name] for name in ("max_tokens", "min_tokens", "temperature")] == [21, 1, 0.5]


@pytest.mark.parametrize(
    ("fields", "model", "invited"),
    [
        ({"seed": 1}, {}, False),
        ({"stop": ["x"]}, {}, False),
        ({"presence_penalty": 0.5}, {}, False),
        ({"tools": [{"type": "function"}]}, {}, False),
        ({"logprobs": True}, {}, False),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, {}, False),
        ({"include_reasoning": False}, {}, False),
        ({}, {"tail": "\ufffd"}, True),
        ({}, {"tail": "<"}, True),
        ({}, {"first_delta": "reasoning"}, True),
    ],
    ids=str,
)
@in_event_loop
async def test_a_stream_that_could_go_on_differently_ends_with_an_error(fields, model, invited):
    async with deployment(metrics=METRICS) as proxy:
        with_behaviour(proxy, counting(cut_after=2, **model))
        _, answer = await proxy.post(CHAT, stream=True, max_tokens=9, **{"messages": MESSAGES, **fields})
        assert "The answer is incomplete" in documents(answer)[-1]["error"]["message"]
        assert b"finish_reason" not in answer and len(proxy.prefill[0].calls) == 1
        assert proxy.decode[0].calls[0].params.get("resubmits", False) == invited


@in_event_loop
async def test_a_chat_without_a_limit_goes_on_to_the_models_even_if_a_p_fails():
    async with deployment(prefill=2, metrics=[METRICS[0], *METRICS]) as proxy:
        with_behaviour(proxy, counting(cut_after=5))
        works, failures = proxy.prefill[0].behaviour, [1]

        async def fails_once(engine, call):
            fails = call.request.path != CHAT and failures and failures.pop()
            return await (refuse(500) if fails else works)(engine, call)

        proxy.prefill[0].behaviour = proxy.prefill[1].behaviour = fails_once
        _, answer = await proxy.post(CHAT, stream=True, messages=MESSAGES)
        assert text_of(documents(answer)) == "".join(f"{token} " for token in range(3, 30)) and not failures


@pytest.mark.parametrize(
    "malformed",
    [b"data: {not JSON\n\n", *map(event, ({"choices": 1}, {"choices": [1]}, {"choices": [{"token_ids": "ab"}]}))],
)
@in_event_loop
async def test_a_malformed_event_passes_and_its_stream_is_not_continued(malformed):
    async def send(engine, call):
        stream = await call.open_stream()
        await engine.meet(call)
        token = event({"choices": [{"text": "3 ", "token_ids": [3], "prompt_token_ids": PROMPT}]})
        await stream.write(token + malformed + event({"choices": [{"stop_reason": "recomputed"}]}))
        return stream

    async with deployment(metrics=METRICS) as proxy:
        proxy.decode[0].behaviour = send
        _, answer = await proxy.post(stream=True)
        assert malformed in answer and b"The answer is incomplete" in answer and len(proxy.decode[0].calls) == 1


@in_event_loop
async def test_other_weights_never_finish_an_answer():
    def engine(role, weights):
        return metrics_of(EngineInfo("handoff", role, f'{{"weights":"{weights}"}}', "", "recompute", "30"))

    metrics = [engine(role, weights) for role in ("kv_producer", "kv_consumer") for weights in "ab"]
    async with deployment(prefill=2, decode=2, metrics=metrics) as proxy:
        with_behaviour(proxy, counting(cut_after=2))
        proxy.prefill[1].behaviour, proxy.decode[1].behaviour = proxy.prefill[0].behaviour, proxy.decode[0].behaviour
        _, answer = await proxy.post(stream=True, max_tokens=7)
        assert text_of(documents(answer)) == "3 4 5 6 7 8 9 " and not proxy.decode[1].calls


@in_event_loop
async def test_a_server_with_a_default_penalty_is_not_continued():
    info = EngineInfo("handoff", "kv_consumer", "{}", "", "recompute", "30", "presence_penalty,temperature")
    async with deployment(metrics=[METRICS[0], metrics_of(info)]) as proxy:
        await proxy.complete(stream=True)
        assert "resubmits" not in proxy.decode[0].calls[0].params


@in_event_loop
async def test_an_answer_that_the_client_has_not_seen_starts_again_a_few_times():
    async with deployment(metrics=METRICS) as proxy:
        (d,) = proxy.decode
        with_behaviour(proxy, lambda engine, call: counting(2 if len(d.calls) < 3 else 9)(engine, call))
        assert (await proxy.complete(max_tokens=9, seed=1))["choices"][0]["finish_reason"] == "length"
        assert len(proxy.prefill[0].calls) == 3
        status, answer = await proxy.post(max_tokens=10)
        assert status == 503 and b"incomplete" in answer and len(d.calls) == 3 + MAX_FRUITLESS_CUTS + 1


@in_event_loop
async def test_d_may_not_cut_where_the_proxy_could_not_tell():
    async with deployment(metrics=METRICS) as proxy:
        with_behaviour(proxy, counting(cut_after=2))
        assert (await proxy.complete(max_tokens=9, stop="recomputed"))["choices"][0]["stop_reason"] == "recomputed"
        await proxy.complete("/v1/responses", max_tokens=1)
        assert ["resubmits" in call.params for call in proxy.decode[0].calls] == [False, False]
