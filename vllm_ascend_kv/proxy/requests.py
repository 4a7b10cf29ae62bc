"""A client's request, and the bodies that the two engines get for it."""

import codecs
import itertools
import re
from typing import Any

import msgspec

from vllm_ascend_kv.proxy.errors import ErrorReply
from vllm_ascend_kv.proxy.routes import CHAT, COMPLETIONS, COMPUTED_ALONE, HANDED_OFF, MESSAGES, RESPONSES
from vllm_ascend_kv.rendezvous.tickets import MAX_CLAIMS, SEALED

PARAMS = "kv_transfer_params"

# A decoded field or value takes many times its bytes in time and memory, so their number is limited as well.
MAX_FIELDS = 1024
MAX_VALUES = 1 << 20

_ONE_TOKEN: dict[str, dict[str, Any]] = {
    COMPLETIONS: {"max_tokens": 1},
    CHAT: {"max_completion_tokens": 1},
    RESPONSES: {"max_output_tokens": 1, "store": False},
    MESSAGES: {"max_tokens": 1},
}
_DECODE_ONLY = {"stream", "stream_options", "n", "best_of", "max_tokens", "min_tokens", "structured_outputs"}
_DECODE_ONLY |= {"logprobs", "top_logprobs"}  # Those of P's unused token can be NaN, which fails its reply.
_ANSWER_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_PROMPT_PARTS = ("model", "cache_salt", "tools", "documents", "system", "instructions", "prompt", "messages", "input")
_PROMPTS = ("prompt", "prompt_embeds", "messages", "input")
_MEDIA = re.compile(rb'"(?:\w+_url|\w+_embeds|input_audio|source|file_id)"\s*:')


class TooMany(ValueError):
    """A JSON document is over `MAX_FIELDS` or `MAX_VALUES`."""


class _Name(str):
    """A JSON key. msgspec calls a hook for each key of a type that it does not know, which lets us count them."""


def decode_fields(document: bytes | msgspec.Raw) -> dict[str, msgspec.Raw]:
    """A JSON object's fields. Values stay as the bytes that were sent: faster, and nothing is lost in a round trip."""
    count = itertools.count(1)

    def counted(_: type, name: str) -> _Name:
        if next(count) > MAX_FIELDS:
            raise OverflowError  # msgspec would turn a ValueError into its own.
        return _Name(name)

    try:
        fields = msgspec.json.decode(document, type=dict[_Name, msgspec.Raw], dec_hook=counted)
    except OverflowError:
        raise TooMany(f"an object with over {MAX_FIELDS} fields") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return {str(name): value for name, value in fields.items()}


def _has_too_many_values(document: bytes) -> bool:
    """Counted without parsing, so commas and brackets in strings count too."""
    return len(document) > MAX_VALUES and sum(map(document.count, b",[{")) > MAX_VALUES


class ClientRequest:
    """A request's body, decoded no further than routing needs. One that is not meant to be JSON passes unread."""

    def __init__(self, route: str, body: bytes, *, is_json: bool = True) -> None:
        self.route = route
        self._unread = None if is_json else body
        try:
            self._fields = decode_fields(body.removeprefix(codecs.BOM_UTF8)) if is_json else {}
            self._fields.pop(PARAMS, None)
            if self._raw("vllm_xargs").startswith(b"{"):  # vLLM merges these with the transfer parameters.
                extras = decode_fields(self._fields["vllm_xargs"])
                extras.pop(PARAMS, None)
                self._fields["vllm_xargs"] = msgspec.Raw(msgspec.json.encode(extras))
            if _has_too_many_values(b"".join(raw for name, raw in self._fields.items() if name not in _PROMPTS)):
                raise TooMany(f"over {MAX_VALUES} values beside its prompt")
        except TooMany as error:
            raise ErrorReply.saying(413, f"The request's body has {error}.") from None
        except ValueError as error:
            raise ErrorReply.saying(400, f"The request's body must be a JSON object: {error}") from error
        samples = self._samples()
        self.samples = samples or 1
        self.continues_a_response = route == RESPONSES and self._is_given("previous_response_id")
        self.runs_the_model = route in HANDED_OFF or route in COMPUTED_ALONE
        self.suits_a_handoff = route in HANDED_OFF and samples is not None and not self._needs_one_engine()

    def field(self, name: str) -> Any:
        """The decoded value, or None. It is also None if it is nested too deeply, or is a prompt too big to decode."""
        try:
            return None if _has_too_many_values(raw := self._raw(name)) else msgspec.json.decode(raw)
        except (ValueError, RecursionError):
            return None

    def has(self, name: str) -> bool:
        """Also true for a null."""
        return name in self._fields

    def names(self) -> list[str]:
        """The fields that are present and not null."""
        return [name for name in self._fields if self._is_given(name)]

    def prompt(self) -> memoryview:
        """Bytes that begin alike when the prompts' tokens do. A next turn lacks the closing quote or bracket."""
        names = _PROMPT_PARTS if self.route in HANDED_OFF else ()
        return memoryview(b"".join(self._fields.get(name, b"") for name in names))[:-1]

    def has_media(self, part: memoryview) -> bool:
        """Whether this part of `prompt` may stand for many more tokens than its length suggests."""
        return self._is_given("prompt_embeds") or _MEDIA.search(part) is not None

    def prefill_body(self, params: dict[str, Any] | None) -> bytes:
        """The request for P: one sample of one token, not streamed."""
        fields: dict[str, Any] = {name: raw for name, raw in self._fields.items() if name not in _DECODE_ONLY}
        fields = {**fields, **_ONE_TOKEN[self.route], "stream": False, PARAMS: params}
        # vLLM 0.23 truncates the prompt to what fits beside the answer, so P needs the same token limit as D to make
        # the same prompt. And vLLM refuses a thinking budget above the limit, unless it sees that this is a prefill.
        # P's connector still stops the request after one token.
        if self._is_cut_to_fit() or (SEALED in (params or ()) and self._is_given("thinking")):
            fields = {name: value for name, value in fields.items() if name not in _ANSWER_LIMITS}
            fields |= {name: self._fields[name] for name in _ANSWER_LIMITS if self.has(name)}
        return msgspec.json.encode(fields)

    def decode_body(self, params: dict[str, Any] | None, **more: Any) -> bytes:
        if self._unread is not None:
            return self._unread
        return msgspec.json.encode({**self._fields, **more, **({PARAMS: params} if params else {})})

    def _is_cut_to_fit(self) -> bool:
        """Whether the engine decides how much of a long prompt to keep."""
        if self.route == RESPONSES:
            return self.has("truncation") and self.field("truncation") != "disabled"
        return self._raw("truncate_prompt_tokens").lstrip(b'" ').startswith(b"-")

    def _needs_one_engine(self) -> bool:
        return (
            self.is_on("use_beam_search")  # Every step is a new engine request.
            or self.is_on("echo")  # Log-probabilities of the prompt come only from computing it.
            or self._is_given("prompt_logprobs")
            or self.is_on("background")
            or self.continues_a_response
            or (self.route == RESPONSES and self._has_server_tools())
        )

    def _has_server_tools(self) -> bool:
        """An engine that runs tools itself makes further prompts, which P never sees."""
        try:
            tools = msgspec.json.decode(self._raw("tools"), type=list[dict[str, msgspec.Raw]] | None)
        except (ValueError, RecursionError):
            return True
        return any(bytes(tool.get("type", b"")) != b'"function"' for tool in tools or ())

    def _samples(self) -> int | None:
        """The request's `n`. None if it is invalid, in which case one engine gets the request and says why."""
        if self.route not in (COMPLETIONS, CHAT) or not self._is_given("n"):
            return 1
        try:
            samples = msgspec.json.decode(self._raw("n"), type=int, strict=False)
        except ValueError:
            return None
        return samples if 1 <= samples <= MAX_CLAIMS else None

    def _raw(self, name: str) -> bytes:
        return bytes(self._fields.get(name, b"null"))

    def _is_given(self, name: str) -> bool:
        return self._raw(name) != b"null"

    def is_on(self, name: str) -> bool:
        """vLLM also takes 1, "yes" and more for true, so whatever is not plainly off counts as on."""
        return self._raw(name) not in (b"null", b"false", b"0")
