"""Reads and edits what engines answer. Everything that needs no edit passes as the bytes it came in."""

from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec

from vllm_ascend_kv.proxy.errors import ErrorReply
from vllm_ascend_kv.proxy.requests import PARAMS, RESPONSES, decode_fields

EVENT_END = b"\n\n"
MAX_EVENT_BYTES = 256 << 20
_MAX_OPENING_CHOICES_BYTES = 4096  # Longer `choices` hold more than a role.

# Quotes inside a JSON string are escaped, so generated text cannot look like these.
_CACHED_TOKENS = b'"cached_tokens":'
_RECOMPUTED = b'"stop_reason":"recomputed"'
_PARAMS = f'"{PARAMS}":'.encode()
_USAGE_DETAILS = ("prompt_tokens_details", "input_tokens_details")
_OPENING_EVENTS = ("response.created", "response.queued", "response.in_progress")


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
        match {name: _parsed(fields[name]) for name in ("error", "type", "choices") if name in fields}:
            case {"error": {"code": int(status)}} if 400 <= status < 600:
                raise ErrorReply(status, data)
            case {"type": kind} if kind in _OPENING_EVENTS:
                continue
            case {"choices": []}:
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
    if route == RESPONSES:
        event = {"type": "error", "message": document["error"].get("message"), **document}
        return b"event: error\ndata: " + msgspec.json.encode(event) + EVENT_END
    return b"data: " + msgspec.json.encode(document) + EVENT_END + b"data: [DONE]" + EVENT_END


def split_before_cut(events: bytes) -> tuple[bytes, bytes]:
    """Splits ahead of the event with which the recompute scheduler ends a request."""
    return _split_before(events, _RECOMPUTED)


def is_cut_short(document: bytes) -> bool:
    return _RECOMPUTED in document


def reports_cached_tokens(data: bytes) -> bool:
    return _CACHED_TOKENS in data


def split_before_cached_tokens(events: bytes) -> tuple[bytes, bytes]:
    """Splits ahead of the first event that reports cached tokens."""
    return _split_before(events, _CACHED_TOKENS)


def _split_before(events: bytes, marker: bytes) -> tuple[bytes, bytes]:
    if marker not in events:
        return events, b""
    earlier, end, _ = events[: events.index(marker)].rpartition(EVENT_END)
    return earlier + end, events[len(earlier + end) :]


def needs_editing(data: bytes) -> bool:
    return _CACHED_TOKENS in data or _PARAMS in data


def cached_tokens_of(reply: bytes) -> int:
    if isinstance(usage := _parsed(_fields_of(reply).get("usage", b"")), dict):
        for name in _USAGE_DETAILS:
            match usage.get(name):
                case {"cached_tokens": int(count)}:
                    return count
    return 0


def edit_document(document: bytes, cached_tokens: int | None) -> bytes:
    """Removes the transfer parameters and, unless it is None, puts `cached_tokens` in the usage."""
    if not (fields := _fields_of(document)):
        return document
    if response := _fields_of(fields.get("response", b"")):  # An event of the Responses API.
        fields["response"] = _edited(response, cached_tokens)
    return msgspec.json.encode(_edited(fields, cached_tokens))


def _edited(fields: dict[str, Any], cached_tokens: int | None) -> dict[str, Any]:
    fields.pop(PARAMS, None)
    if cached_tokens is not None and isinstance(usage := _parsed(fields.get("usage", b"")), dict):
        for details in map(usage.get, _USAGE_DETAILS):
            if isinstance(details, dict) and "cached_tokens" in details:
                details["cached_tokens"] = cached_tokens
                if details.get("cached_tokens_per_turn"):
                    details["cached_tokens_per_turn"][0] = cached_tokens
        fields["usage"] = usage
    return fields


def edit_events(events: bytes, cached_tokens: int | None) -> bytes:
    return b"\n".join(
        b"data: " + edit_document(line.removeprefix(b"data:"), cached_tokens)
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
