"""Continues a stream that vllm-ascend's recompute scheduler has cut short.

1. D is asked for token ids, and a `Transcript` notes them as the stream passes.
2. After a cut, the prompt's ids and the answer's so far become the prompt of a new completion, which P prefills.
3. That completion's events are rewritten to look like more of the first stream.

Text is never tokenised again, since that can give other tokens.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from vllm_ascend_kv.engine_info import EngineInfo
from vllm_ascend_kv.proxy.errors import EngineLost, ErrorReply
from vllm_ascend_kv.proxy.requests import ClientRequest
from vllm_ascend_kv.proxy.routes import CHAT, COMPLETIONS

DEFAULT_COMPLETION_TOKENS = 16
# At a cut, the answer's last tokens are detokenised and compared with the end of the text that the client has.
TAIL_TOKENS = 8
TAIL_CHARACTERS = 4096

# Request fields that treat the prompt's tokens and the answer's alike, so the continuation inherits them.
_INHERITED = {
    *("model", "stream", "stream_options", "user", "priority", "cache_salt", "temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "logit_bias", "allowed_token_ids", "ignore_eos", "stop_token_ids", "skip_special_tokens"),
    *("spaces_between_special_tokens", "include_stop_str_in_output", "return_tokens_as_token_ids"),
}
# Request fields that no longer matter once the prompt is token ids, or that the continuation works out anew.
_REPLACED = {
    *("prompt", "messages", "add_special_tokens", "add_generation_prompt", "continue_final_message", "chat_template"),
    *("chat_template_kwargs", "truncate_prompt_tokens", "request_id", "return_token_ids"),
    *("max_tokens", "max_completion_tokens", "min_tokens"),
}


# A server's own defaults for these would apply to the continuation as to a new answer.
_RESTARTING_DEFAULTS = {"presence_penalty", "frequency_penalty", "max_tokens"}


def can_continue(request: ClientRequest, engine: EngineInfo) -> bool:
    """Whether a continuation would give exactly the rest of this request's answer.

    A field in neither list above, such as a penalty, a stop string or a grammar, may depend on the answer so far.
    """
    if _RESTARTING_DEFAULTS.intersection(engine.sampling_defaults.split(",")) or not engine.max_model_len.isdecimal():
        return False
    if request.route == COMPLETIONS and request.has("max_tokens") and request.field("max_tokens") is None:
        return False  # vLLM's releases disagree about what a null `max_tokens` means.
    for name in set(request.names()) - _INHERITED - _REPLACED:
        value = request.field(name)
        is_off = name not in ("seed", "include_reasoning") and value in (0, "", [], {})
        is_unused = (name, value) == ("n", 1) or (name == "seed" and request.field("temperature") == 0)
        if not (is_off or is_unused or (name == "logprobs" and request.route == COMPLETIONS)):
            return False
    if request.route == CHAT:
        return _is_all_text(request.field("messages"))
    prompt = request.field("prompt")
    if isinstance(prompt, list):  # One prompt is a batch of one, or a list of token ids.
        return len(prompt) <= 1 or isinstance(prompt[0], int)
    return isinstance(prompt, str)


def _is_all_text(messages: Any) -> bool:
    """Token ids do not carry a prompt's media."""
    try:
        contents = [message.get("content") or "" for message in messages]
        return all(isinstance(parts, str) or all(part["type"] == "text" for part in parts) for parts in contents)
    except (AttributeError, KeyError, TypeError):
        return False


class Transcript:
    """The tokens of one stream, as far as the client has them."""

    def __init__(self, request: ClientRequest, engine: EngineInfo) -> None:
        self._request, self._max_model_len = request, int(engine.max_model_len)
        self._wants_ids = request.is_on("return_token_ids")
        self._prompt: list[int] = []
        self._answer: list[int] = []
        self._characters, self._tail = 0, ""
        self._heading: dict[str, Any] = {}  # The first stream's `id`, `object` and `created`.
        self._is_whole = True  # Every token is known.
        self._in_content = True  # False while a chat model reasons, which only the chat route can tell apart.
        self._resumed_at: tuple[int, int] | None = None  # In tokens and characters of the answer.

    @property
    def has_advanced(self) -> bool:
        """Whether the client has got a token since the last cut."""
        tokens_at_cut = self._resumed_at[0] if self._resumed_at else 0
        return len(self._answer) > tokens_at_cut

    def record(self, events: bytes) -> bytes:
        """Notes the events' tokens, and returns the events as the client should see them."""
        return b"\n".join(
            self._record_line(line) if line.startswith(b"data: {") else line for line in events.split(b"\n")
        )

    def _record_line(self, line: bytes) -> bytes:
        try:
            return b"data: " + msgspec.json.encode(self._record(msgspec.json.decode(line.removeprefix(b"data:"))))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            if self._resumed_at:  # It cannot be made to look like the rest of the stream.
                raise ErrorReply.saying(502, f"The engine sent a malformed event: {error!r}") from error
            self._is_whole = False
            return line

    def _record(self, event: dict[str, Any]) -> dict[str, Any]:
        if "choices" not in event:
            return event
        self._heading = self._heading or {name: event[name] for name in ("id", "object", "created") if name in event}
        for part in (event, *event["choices"]):
            self._prompt = self._prompt or msgspec.convert(part.get("prompt_token_ids") or [], list[int])
            if "prompt_token_ids" in part and (self._resumed_at or not self._wants_ids):
                del part["prompt_token_ids"]
        if self._resumed_at:
            self._rewrite_as_first_stream(event, *self._resumed_at)
        for choice in event["choices"]:
            delta, tokens = choice.get("delta") or {}, msgspec.convert(choice.get("token_ids") or [], list[int])
            text = choice.get("text") or delta.get("content") or ""
            self._is_whole &= bool(tokens) or not text
            if tokens and delta and (text or any(delta.values())):
                self._in_content = bool(text)
            self._answer += tokens
            self._characters += len(text)
            self._tail = (self._tail + text)[-TAIL_CHARACTERS:]
            if not self._wants_ids:
                choice.pop("token_ids", None)
        return event

    def _rewrite_as_first_stream(self, event: dict[str, Any], tokens: int, characters: int) -> None:
        """Edits an event of the continuation, which began after this many `tokens` and `characters` of the answer."""
        event.update(self._heading)
        for choice in event["choices"]:
            if self._request.route == CHAT:
                choice["delta"] = {"content": choice.pop("text")}
            elif choice.get("logprobs"):
                choice["logprobs"]["text_offset"] = [at + characters for at in choice["logprobs"]["text_offset"]]
        if usage := event.get("usage"):
            usage["prompt_tokens"] -= tokens
            usage["completion_tokens"] += tokens
            if details := usage.get("prompt_tokens_details"):
                details["cached_tokens"] = min(details.get("cached_tokens") or 0, usage["prompt_tokens"])

    async def continuation(self, ask: Callable[[bytes, str], Awaitable[bytes]]) -> ClientRequest | None:
        """The request for the rest of the answer, or None if it could differ. `ask` posts to a route of an engine."""
        if not (self._is_whole and self._prompt and self._characters and self._in_content):
            return None
        request, done = self._request, len(self._answer)
        try:
            tail = {"model": request.field("model"), "tokens": self._answer[-TAIL_TOKENS:]}
            text = msgspec.json.decode(await ask(msgspec.json.encode(tail), "/detokenize"))["prompt"]
        except (EngineLost, ErrorReply, ValueError, KeyError):
            return None
        # The engine may have been holding text back: part of a character, or what could have begun a tag.
        if text.endswith("\ufffd") or not self._tail.endswith(text.lstrip("\ufffd ")):
            return None
        names = request.names()
        body = {name: request.field(name) for name in names if name in _INHERITED}
        limit = request.field("max_completion_tokens") or request.field("max_tokens")
        if request.route == COMPLETIONS:
            body["logprobs"] = request.field("logprobs")
            limit = limit if request.has("max_tokens") else DEFAULT_COMPLETION_TOKENS
        answer_tokens = int(float(limit)) if limit else self._max_model_len - len(self._prompt)
        body["max_tokens"] = answer_tokens - done
        body["min_tokens"] = max(0, int(float(request.field("min_tokens") or 0)) - done)
        self._resumed_at = done, self._characters
        return ClientRequest(COMPLETIONS, msgspec.json.encode({**body, "prompt": self._prompt + self._answer}))
