"""Carries one request to an engine, and an engine's answer to the client."""

import random
import re
import time
from collections.abc import Awaitable, Callable, Mapping

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from vllm_ascend_kv.proxy import replies, routes
from vllm_ascend_kv.proxy.continuation import Transcript
from vllm_ascend_kv.proxy.engines import EngineInstance, Exchange
from vllm_ascend_kv.proxy.errors import Aborted, CutShort, ErrorReply
from vllm_ascend_kv.proxy.usage import PromptUsage

# These describe one connection or one encoding of the body. All others pass, in both directions.
_OWN_HEADERS = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "proxy-authorization"),
    *("host", "date", "server", "accept-encoding", "content-encoding", "content-length"),
}

ID_HEADER = "X-Request-Id"
_FIT_ID = re.compile(r"[!-~][ -~]{0,255}")

PrefillUsage = Callable[[], Awaitable[PromptUsage | None]]


class ClientLeft(Exception):
    """The client closed its connection while the answer was being written."""


class _EventStream(web.StreamResponse):
    """A response of server-sent events whose headers wait for the first event."""

    _send_headers_immediately = False  # They share a packet with the first token.


def _forwarded(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in _OWN_HEADERS)


def _aborted(engine: EngineInstance) -> Aborted:
    return Aborted(f"{engine} aborted the request; it may be shutting down")


async def _as_reported() -> None:
    """The `PrefillUsage` that leaves the engine's own figures in the usage."""
    return None


class Relay:
    """One client request's connection, and its exchanges with engines."""

    def __init__(self, session: aiohttp.ClientSession, request: web.Request) -> None:
        self.response: web.StreamResponse | None = None
        self.has_answered = False  # In this attempt. There is then no going back to another engine.
        self.answered_at = 0.0
        self.request_id = random.randbytes(16).hex()
        self.transcript: Transcript | None = None  # Set if the stream may have to be continued.
        self.stops_at_recomputed = False  # The client chose that word as a stop string, so it means no cut.
        self.may_be_cancelled = False  # The client can have the engine abort it, so an abort is no fault.
        # For the access log: the attempts so far, and the latest one's engines and outcome.
        self.attempts = 0
        self.engines: dict[str, str] = {}
        self.outcome = ""
        self._session = session
        self._request = request
        self._route = request.path  # Where engines are asked.
        self._query = f"?{query}" if (query := request.rel_url.raw_query_string) else ""
        self._headers = _forwarded(request.headers)
        if request.method == "POST" and request.path not in routes.UPLOADS:
            self._headers["Content-Type"] = "application/json"
        self.adopt_id(None)

    def adopt_id(self, in_body: object) -> None:
        """Takes the client's id for the request, if it is fit for a header. As in vLLM, the header's comes first."""
        given = self._request.headers.get(ID_HEADER, in_body)
        if isinstance(given, str) and _FIT_ID.fullmatch(given):
            self.request_id = given

    def begin_attempt(self, answering: EngineInstance, prefill: EngineInstance | None = None) -> None:
        self.attempts += 1
        self.engines = {engine.role: engine.address for engine in (prefill, answering) if engine}
        # An engine may still be ending the earlier attempt, and does not always tell requests with one id apart.
        self._headers[ID_HEADER] = self.request_id + (f"-{self.attempts}" if self.attempts > 1 else "")

    def continue_at(self, route: str) -> None:
        """Further attempts go to this route, and add to the stream that the client has."""
        self._route, self._query, self.has_answered = route, "", False

    async def fetch(self, engine: EngineInstance, body: bytes, route: str | None = None) -> bytes:
        """Returns the engine's answer, which the client does not see."""
        headers = self._headers.copy()
        headers.popall("X-Data-Parallel-Rank", None)  # It names a rank of the engine that answers.
        async with engine.upstream_request(), await self._send(engine, body, headers, route) as answer:
            document = await answer.read()
        if replies.is_aborted(route or self._route, document):
            raise _aborted(engine)
        return document

    async def forward(self, engine: EngineInstance, body: bytes | None, usage: PrefillUsage = _as_reported) -> None:
        """Passes the engine's answer to the client. `usage` gives the cache figures that it is to have."""
        async with engine.upstream_request() as exchange, await self._send(engine, body, self._headers) as answer:
            if answer.content_type == "text/event-stream":
                await self._forward_stream(engine, exchange, answer, usage)
                return
            document = await answer.read()
        if self._may_be_cut and replies.is_cut_short(document):
            raise CutShort
        if not self.may_be_cancelled and replies.is_aborted(self._route, document):
            raise _aborted(engine)
        self.has_answered = True
        self.response = response = web.Response(status=answer.status, headers=self._reply_headers(answer.headers))
        if replies.needs_editing(document):
            document = replies.edit_document(document, await usage() if replies.reports_cache_use(document) else None)
        response.body = document
        self.answered_at = time.monotonic()

    async def fail(self, error: ErrorReply) -> web.StreamResponse:
        """Gives the client the error: as the response, or as a last event if its stream has begun."""
        if self._request.path.startswith(routes.MESSAGES):
            error = error.in_anthropic_form()
        if self.response is None or not self.response.prepared:
            return web.Response(status=error.status, body=error.body, headers=self._reply_headers(error.headers))
        await self._write(self.response, replies.error_event(self._request.path, error))
        return self.response

    @property
    def _may_be_cut(self) -> bool:
        return self._route in routes.WITH_CHOICES and not self.stops_at_recomputed

    def _reply_headers(self, headers: Mapping[str, str]) -> CIMultiDict[str]:
        forwarded = _forwarded(headers)
        forwarded[ID_HEADER] = self.request_id
        return forwarded

    async def _send(
        self, engine: EngineInstance, body: bytes | None, headers: CIMultiDict[str], route: str | None = None
    ) -> aiohttp.ClientResponse:
        url = engine.address + (route or self._route + self._query)
        answer = await self._session.request(
            self._request.method, url, data=body or None, headers=headers, allow_redirects=False
        )
        if answer.status >= 300:
            async with answer:
                raise ErrorReply(answer.status, await answer.read(), _forwarded(answer.headers))
        return answer

    async def _forward_stream(
        self, engine: EngineInstance, exchange: Exchange, answer: aiohttp.ClientResponse, usage: PrefillUsage
    ) -> None:
        held = bytearray()  # Events ahead of the first token. Until that comes, another engine can take over.
        async for events in replies.whole_events(answer.content):
            if b"data:" in events:  # Comments that keep the connection alive do not come from the scheduler.
                exchange.heard_at = time.monotonic()
            cut = abort = b""
            if self._may_be_cut:
                events, cut = replies.split_before_cut(events)
            if not self.may_be_cancelled:
                events, abort = replies.split_before_abort(self._route, events)
            if not self.has_answered and replies.starts_the_answer(events):
                self.has_answered = True
                events = bytes(held + events)
                if self.response is None:  # Otherwise this attempt continues a stream that was cut.
                    self.response = _EventStream(status=answer.status, headers=self._reply_headers(answer.headers))
                    self.answered_at = time.monotonic()
            if self.response is None or not self.has_answered:
                held += events
            elif events:
                if replies.needs_editing(events):
                    events = await self._edited(self.response, events, usage)
                await self._write_answer(self.response, events)
            if abort:
                raise _aborted(engine)
            if cut:
                raise CutShort  # Tokens that vLLM merged into the cut's event are dropped and generated again.
        if not self.has_answered:
            raise ErrorReply.saying(502, "The engine ended its stream without an answer.")

    async def _edited(self, response: web.StreamResponse, events: bytes, usage: PrefillUsage) -> bytes:
        """Sends the tokens ahead of a usage report at once, since the report may have to wait for P."""
        tokens, report = replies.split_before_cache_use(events)
        if not report:
            return replies.edit_events(tokens, None)
        if tokens:
            await self._write_answer(response, replies.edit_events(tokens, None))
        return replies.edit_events(report, await usage())

    async def _write_answer(self, response: web.StreamResponse, events: bytes) -> None:
        await self._write(response, self.transcript.record(events) if self.transcript else events)

    async def _write(self, response: web.StreamResponse, data: bytes) -> None:
        try:
            if not response.prepared:
                await response.prepare(self._request)
            await response.write(data)
        except ConnectionError as error:
            raise ClientLeft from error  # aiohttp raises the same types for the engine's connection.
