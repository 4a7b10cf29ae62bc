"""Reads and edits what engines answer. Everything that needs no edit passes as the bytes it came in."""

import re
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec

from vllm_ascend_kv.proxy import routes, usage
from vllm_ascend_kv.proxy.errors import ANTHROPIC_ERRORS, ErrorReply
from vllm_ascend_kv.proxy.requests import PARAMS, decode_fields
from vllm_ascend_kv.proxy.usage import PromptUsage

EVENT_END = b"\n\n"
MAX_EVENT_BYTES = 256 << 20
_MAX_OPENING_CHOICES_BYTES = 4096  # Longer `choices` hold more than a role.

# Quotes inside a JSON string are escaped, so generated text cannot look like these.
_RECOMPUTED = re.compile(rb'"stop_reason":"recomputed"')
_ABORTED = re.compile(rb'"finish_reason":"abort"')
_PARAMS = f'"{PARAMS}":'.encode()
# The events that may show an abort on the other routes, where tools' arguments and metadata can look like anything.
_ENDINGS = {
    routes.RESPONSES: re.compile(rb'"status":"cancelled"'),
    routes.MESSAGES: re.compile(rb'"type":"message_delta"'),
}
_TOKENLESS_EVENTS: tuple[str, ...] = ("response.created", "response.queued", "response.in_progress")
_TOKENLESS_EVENTS += ("message_start", "ping", "message_stop")
_ANTHROPIC_STATUSES = {kind: status for status, kind in ANTHROPIC_ERRORS.items()}


async def whole_events(stream: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Yields all the server-sent events that have fully arrived, however the network cut them."""
    partial = bytearray()
    async for chunk in stream.iter_any():
        searched = max(0, len(partial) - len(EVENT_END) + 1)
        partial += chunk
        if (end := partial.rfind(EVENT_END, searched)) >= 0:
            cut = end + len(EVENT_END)
            events, partial = bytes(memoryview(partial)[:cut]), partial[cut:]
            yield events
        if len(partial) > MAX_EVENT_BYTES:
            raise ErrorReply.saying(502, f"The engine sent an event of over {MAX_EVENT_BYTES >> 20} MiB.")
    if partial:
        yield bytes(partial)


def starts_the_answer(events: bytes) -> bool:
    """False for what an engine sends ahead of any token. Raises the error that it sends in the place of one."""
    for line in events.split(b"\n"):
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":  # vLLM 0.23 sends only this, and the usage, for a request whose load has failed.
            continue
        fields = _fields_of(data)
        if len(fields.get("choices", b"")) > _MAX_OPENING_CHOICES_BYTES:
            return True
        match {name: _parsed(fields[name]) for name in ("error", "type", "choices", "usage") if name in fields}:
            case {"error": {"code": int(status)}} if 400 <= status < 600:
                raise ErrorReply(status, data)
            case {"type": "error", "error": {"type": str(kind)}}:
                raise ErrorReply(_ANTHROPIC_STATUSES.get(kind, 500), data)
            case {"type": kind} if kind in _TOKENLESS_EVENTS:
                continue
            case {"choices": []} | {"type": "message_delta", "usage": {"output_tokens": 0}}:
                continue
            case {"choices": [{"delta": {"role": _, "content": "", **more}} as choice]}:
                if more or choice.get("finish_reason"):
                    return True
            case _:
                return True
    return False


def error_event(route: str, error: ErrorReply) -> bytes:
    """How a stream that has begun reports an error."""
    match _parsed(error.body):
        case {"error": dict()} as document:
            pass
        case _:
            document = {"error": {"message": str(error), "code": error.status}}
    if route == routes.MESSAGES:
        event = {"type": "error", "error": {"type": "api_error", **document["error"]}}
        return b"event: error\ndata: " + msgspec.json.encode(event) + EVENT_END
    if route == routes.RESPONSES:
        event = {"type": "error", "message": document["error"].get("message"), **document}
        return b"event: error\ndata: " + msgspec.json.encode(event) + EVENT_END
    return b"data: " + msgspec.json.encode(document) + EVENT_END + b"data: [DONE]" + EVENT_END


def split_before_cut(events: bytes) -> tuple[bytes, bytes]:
    """Splits ahead of the event with which the recompute scheduler ends a request."""
    return _split_before(events, _RECOMPUTED)


def is_cut_short(document: bytes) -> bool:
    return _RECOMPUTED.search(document) is not None


def is_aborted(route: str, document: bytes) -> bool:
    """Whether an answer that came with HTTP 200 says, in its route's way, that the engine aborted the request."""
    if route == routes.MESSAGES:
        fields = _fields_of(document)
        return "content" in fields and _parsed(fields.get("stop_reason", b"")) is None
    if route == routes.RESPONSES:
        return (
            bool(_ENDINGS[route].search(document)) and _parsed(_fields_of(document).get("status", b"")) == "cancelled"
        )
    return route in routes.WITH_CHOICES and _ABORTED.search(document) is not None


def split_before_abort(route: str, events: bytes) -> tuple[bytes, bytes]:
    """Splits ahead of the event that ends an aborted request."""
    if route in routes.WITH_CHOICES:
        return _split_before(events, _ABORTED)
    earlier, rest = _split_before(events, _ENDINGS[route]) if route in _ENDINGS else (events, b"")
    for line in rest.split(b"\n"):
        fields = _fields_of(line.removeprefix(b"data:")) if line.startswith(b"data:") else {}
        if "response" in fields and is_aborted(route, bytes(fields["response"])):
            return earlier, rest
        if _parsed(fields.get("type", b"")) == "message_delta":
            match _parsed(fields.get("delta", b"")):
                case {"stop_reason": None}:
                    return earlier, rest
    return events, b""


def reports_cache_use(data: bytes) -> bool:
    return usage.MARKER.search(data) is not None


def split_before_cache_use(events: bytes) -> tuple[bytes, bytes]:
    """Splits ahead of the first event that reports cached tokens."""
    return _split_before(events, usage.MARKER)


def _split_before(events: bytes, marker: re.Pattern[bytes]) -> tuple[bytes, bytes]:
    if not (found := marker.search(events)):
        return events, b""
    earlier, end, _ = events[: found.start()].rpartition(EVENT_END)
    return earlier + end, events[len(earlier + end) :]


def needs_editing(data: bytes) -> bool:
    return _PARAMS in data or reports_cache_use(data)


def usage_of(reply: bytes) -> PromptUsage:
    return PromptUsage.of(_parsed(_fields_of(reply).get("usage", b"")))


def edit_document(document: bytes, on_prefill: PromptUsage | None) -> bytes:
    """Removes the transfer parameters and, unless that is None, puts P's cache figures in the usage."""
    if not (fields := _fields_of(document)):
        return document
    for name in ("response", "message"):  # Events of the Responses and Messages APIs wrap the answer.
        if wrapped := _fields_of(fields.get(name, b"")):
            fields[name] = _edited(wrapped, on_prefill)
    return msgspec.json.encode(_edited(fields, on_prefill))


def _edited(fields: dict[str, Any], on_prefill: PromptUsage | None) -> dict[str, Any]:
    fields.pop(PARAMS, None)
    if on_prefill is not None and isinstance(figures := _parsed(fields.get("usage", b"")), dict):
        on_prefill.put_into(figures)
        fields["usage"] = figures
    return fields


def edit_events(events: bytes, on_prefill: PromptUsage | None) -> bytes:
    return b"\n".join(
        b"data: " + edit_document(line.removeprefix(b"data:"), on_prefill)
        if line.startswith(b"data:") and needs_editing(line)
        else line
        for line in events.split(b"\n")
    )


def _fields_of(document: bytes) -> dict[str, Any]:
    """A JSON object's fields, still encoded, since log-probabilities and echoed tools can be huge. Else empty."""
    try:
        return decode_fields(document)
    except ValueError:
        return {}


def _parsed(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        return None
