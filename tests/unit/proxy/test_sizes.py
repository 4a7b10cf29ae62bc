"""Huge, wide and deep bodies and events. Work is counted in bytes allocated, and never timed."""

import asyncio
import json
import sys
import tracemalloc
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

from tests.support.routers.stub_deployment import deployment, in_event_loop
from vllm_ascend_kv.engine_info import EngineInfo
from vllm_ascend_kv.proxy import replies
from vllm_ascend_kv.proxy.continuation import can_continue
from vllm_ascend_kv.proxy.errors import ErrorReply
from vllm_ascend_kv.proxy.requests import MAX_FIELDS, MAX_VALUES, ClientRequest
from vllm_ascend_kv.proxy.routes import CHAT, COMPLETIONS, RESPONSES
from vllm_ascend_kv.proxy.usage import PromptUsage

MANY_FIELDS = b"{%s}" % b",".join(b'"%x":0' % number for number in range(100 * MAX_FIELDS))
MANY_VALUES = b"[%s{}]" % (b"{}," * MAX_VALUES)


@contextmanager
def allocating_at_most(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= size
    finally:
        tracemalloc.stop()


def events_of(chunks):
    async def iter_any():
        for chunk in chunks:
            yield chunk

    async def collect():
        return [events async for events in replies.whole_events(SimpleNamespace(iter_any=iter_any))]

    return asyncio.run(collect())


@pytest.mark.parametrize(
    "body",
    [MANY_FIELDS, b'{"vllm_xargs":%s}' % MANY_FIELDS, b'{"tools":%s}' % MANY_VALUES, b'{"stop":%s}' % MANY_VALUES],
    ids=["fields", "vllm_xargs", "tools", "stop"],
)
def test_too_many_fields_or_values_are_refused_undecoded(body):
    with allocating_at_most(2 * len(body)), pytest.raises(ErrorReply, match=r"HTTP 413.*over \d+"):
        ClientRequest(RESPONSES, body)


@pytest.mark.parametrize(("route", "name"), [(COMPLETIONS, b"prompt"), (CHAT, b"messages")])
def test_a_prompt_of_any_shape_passes_undecoded(route, name):
    body = b'{"%s":%s}' % (name, MANY_VALUES)
    with allocating_at_most(3 * len(body)):
        request = ClientRequest(route, body)
        assert not can_continue(request, EngineInfo("handoff", "kv_consumer", max_model_len="30"))
        assert request.decode_body(None) == body


def test_tools_of_any_depth_are_refused_or_pass_both_ways():
    passed = []
    for depth in [*range(1, sys.getrecursionlimit(), 3), 100_000]:
        tools = b'"tools":[{"type":"function","parameters":%s}]' % (b"[" * depth + b"]" * depth)
        with suppress(ErrorReply):
            assert tools in ClientRequest(RESPONSES, b"{%s}" % tools).prefill_body({})
            passed.append(depth)
        echo = b'{%s,"usage":{"input_tokens_details":{"cached_tokens":0}}}' % tools
        event = b'data: {"type":"response.completed","response":%s}\n\n' % echo
        assert replies.starts_the_answer(event) and tools in replies.edit_events(event, PromptUsage(read=1))
        assert replies.usage_of(echo).read == 0
    assert 100 < passed[-1] < 100_000


def test_a_large_event_is_searched_once(monkeypatch):
    searched = []

    class Buffer(bytearray):
        def rfind(self, what, start=0):
            searched.append(len(self) - start)
            return super().rfind(what, start)

    monkeypatch.setattr(replies, "bytearray", Buffer, raising=False)
    chunks = [b"x" * 100] * 1000 + [b"\n", b"\nrest"]
    assert events_of(chunks) == [b"x" * 100_000 + b"\n\n", b"rest"]
    assert 100_000 <= sum(searched) < 110_000


def test_a_large_event_passes_undecoded():
    event = b'data: {"choices":%s,"usage":{"prompt_tokens_details":{"cached_tokens":0}}}\n\n' % MANY_VALUES
    with allocating_at_most(6 * len(event)):
        assert replies.starts_the_answer(event) and b'"cached_tokens":7' in replies.edit_events(
            event, PromptUsage(read=7)
        )


def test_an_event_without_end_is_given_up(monkeypatch):
    monkeypatch.setattr(replies, "MAX_EVENT_BYTES", 1000)
    with pytest.raises(ErrorReply, match="HTTP 502"):
        events_of(iter(lambda: b"x" * 100, None))


@in_event_loop
async def test_a_body_that_is_declared_too_large_is_refused_unread():
    async with deployment(max_body_mib=1) as proxy:
        url = proxy.client._base_url
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: proxy\r\nContent-Length: 2000000\r\n\r\n")
        assert b" 413 " in await reader.readline()
        writer.close()


@pytest.mark.parametrize(
    ("route", "asked", "limits"),
    [
        (COMPLETIONS, {"truncate_prompt_tokens": -1, "max_tokens": 9}, {"max_tokens": 9}),
        (COMPLETIONS, {"truncate_prompt_tokens": "-1"}, {}),
        (COMPLETIONS, {"truncate_prompt_tokens": 5, "max_tokens": 9}, {"max_tokens": 1}),
        (CHAT, {"truncate_prompt_tokens": -1, "max_tokens": 9}, {"max_tokens": 9}),
        (RESPONSES, {"truncation": "auto", "max_output_tokens": 9}, {"max_output_tokens": 9}),
        (RESPONSES, {"truncation": "disabled", "max_output_tokens": 9}, {"max_output_tokens": 1}),
    ],
)
def test_p_gets_the_clients_limit_where_that_decides_how_the_prompt_is_cut(route, asked, limits):
    body = json.loads(ClientRequest(route, json.dumps(asked).encode()).prefill_body({}))
    assert {name: value for name, value in body.items() if name.startswith("max_")} == limits
