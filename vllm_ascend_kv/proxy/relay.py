"""Carries one request to an engine, and an engine's answer to the client."""

import time
from collections.abc import Awaitable, Callable, Mapping

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from vllm_ascend_kv.proxy import replies
from vllm_ascend_kv.proxy.continuation import Transcript
from vllm_ascend_kv.proxy.engines import EngineInstance
from vllm_ascend_kv.proxy.errors import CutShort, ErrorReply

# These describe one connection or one encoding of the body. All others pass, in both directions.
_OWN_HEADERS = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "proxy-authorization"),
    *("host", "date", "server", "accept-encoding", "content-encoding", "content-length"),
}

CachedTokens = Callable[[], Awaitable[int | None]]


class ClientLeft(Exception):
    """The client closed its connection while the answer was being written."""


class _EventStream(web.StreamResponse):
    """A response of server-sent events whose headers wait for the first event."""

    _send_headers_immediately = False  # They share a packet with the first token.


def _forwarded(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in _OWN_HEADERS)


async def _as_reported() -> None:
    """The `CachedTokens` that leaves the engine's own figure in the usage."""
    return None


class Relay:
    """One client request's connection, and its exchanges with engines."""

    def __init__(self, session: aiohttp.ClientSession, request: web.Request) -> None:
        self.response: web.StreamResponse | None = None
        self.has_answered = False  # In this attempt. There is then no going back to another engine.
        self.answered_at = 0.0
        self.path = request.rel_url.raw_path_qs  # Where engines are asked.
        self.transcript: Transcript | None = None  # Set if the stream may have to be continued.
        self.stops_at_recomputed = False  # The client chose that word as a stop string, so it means no cut.
        self._session = session
        self._request = request
        self._headers = _forwarded(request.headers)
        self._headers["Content-Type"] = "application/json"

    async def fetch(self, engine: EngineInstance, body: bytes, path: str | None = None) -> bytes:
        """Returns the engine's answer, which the client does not see."""
        headers = self._headers.copy()
        headers.popall("X-Data-Parallel-Rank", None)  # It names a rank of the engine that answers.
        async with engine.upstream_request(), await self._send(engine, body, headers, path) as answer:
            return await answer.read()

    async def forward(
        self, engine: EngineInstance, body: bytes | None, cached_tokens: CachedTokens = _as_reported
    ) -> None:
        """Passes the engine's answer to the client. `cached_tokens` gives the figure for its usage."""
        async with engine.upstream_request(), await self._send(engine, body, self._headers) as answer:
            if answer.content_type == "text/event-stream":
                await self._forward_stream(answer, cached_tokens)
                return
            document = await answer.read()
        if replies.is_cut_short(document) and not self.stops_at_recomputed:
            raise CutShort
        self.has_answered = True
        self.response = response = web.Response(status=answer.status, headers=_forwarded(answer.headers))
        if replies.needs_editing(document):
            cached = await cached_tokens() if replies.reports_cached_tokens(document) else None
            document = replies.edit_document(document, cached)
        response.body = document
        self.answered_at = time.monotonic()

    async def fail(self, error: ErrorReply) -> web.StreamResponse:
        """Gives the client the error: as the response, or as a last event if its stream has begun."""
        if self.response is None or not self.response.prepared:
            return error.response()
        await self._write(self.response, replies.error_event(self._request.path, error))
        return self.response

    async def _send(
        self, engine: EngineInstance, body: bytes | None, headers: CIMultiDict[str], path: str | None = None
    ) -> aiohttp.ClientResponse:
        url = engine.address + (path or self.path)
        answer = await self._session.request(
            self._request.method, url, data=body, headers=headers, allow_redirects=False
        )
        if answer.status >= 300:
            async with answer:
                raise ErrorReply(answer.status, await answer.read(), _forwarded(answer.headers))
        return answer

    async def _forward_stream(self, answer: aiohttp.ClientResponse, cached_tokens: CachedTokens) -> None:
        held = bytearray()  # Events ahead of the first token. Until that comes, another engine can take over.
        async for events in replies.whole_events(answer.content):
            cut = b""
            if not self.stops_at_recomputed:
                events, cut = replies.split_before_cut(events)
            if not self.has_answered and replies.starts_the_answer(events):
                self.has_answered = True
                events = bytes(held + events)
                if self.response is None:  # Otherwise this attempt continues a stream that was cut.
                    self.response = _EventStream(status=answer.status, headers=_forwarded(answer.headers))
                    self.answered_at = time.monotonic()
            if self.response is None or not self.has_answered:
                held += events
            elif events:
                if replies.needs_editing(events):
                    events = await self._edited(self.response, events, cached_tokens)
                await self._write_answer(self.response, events)
            if cut:
                raise CutShort  # Tokens that vLLM merged into the cut's event are dropped and generated again.
        if not self.has_answered:
            raise ErrorReply.saying(502, "The engine ended its stream without an answer.")

    async def _edited(self, response: web.StreamResponse, events: bytes, cached_tokens: CachedTokens) -> bytes:
        """Sends the tokens ahead of a usage report at once, since the report may have to wait for P."""
        tokens, report = replies.split_before_cached_tokens(events)
        if not report:
            return replies.edit_events(tokens, None)
        await self._write_answer(response, replies.edit_events(tokens, None))
        return replies.edit_events(report, await cached_tokens())

    async def _write_answer(self, response: web.StreamResponse, events: bytes) -> None:
        await self._write(response, self.transcript.record(events) if self.transcript else events)

    async def _write(self, response: web.StreamResponse, data: bytes) -> None:
        try:
            if not response.prepared:
                await response.prepare(self._request)
            await response.write(data)
        except ConnectionError as error:
            raise ClientLeft from error  # aiohttp raises the same types for the engine's connection.
