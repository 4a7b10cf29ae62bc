"""A client's request, and the bodies that the two engines get for it."""

import codecs
from typing import Any

import msgspec

from vllm_ascend_kv.handoff.tickets import MAX_CLAIMS
from vllm_ascend_kv.proxy.errors import ErrorReply

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
PARAMS = "kv_transfer_params"

# Values stay as the bytes that the client sent: faster, and nothing is lost in a round trip.
decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

_ONE_TOKEN: dict[str, dict[str, Any]] = {
    COMPLETIONS: {"max_tokens": 1},
    CHAT: {"max_completion_tokens": 1},
    RESPONSES: {"max_output_tokens": 1, "store": False},
}
_DECODE_ONLY = {"stream", "stream_options", "n", "best_of", "max_tokens", "min_tokens", "structured_outputs"}
_PROMPT_PARTS = ("model", "cache_salt", "tools", "instructions", "prompt", "messages", "input")


class ClientRequest:
    def __init__(self, route: str, body: bytes) -> None:
        self.route = route
        try:
            self._fields = decode_fields(body.removeprefix(codecs.BOM_UTF8))
            self._fields.pop(PARAMS, None)
            if self._raw("vllm_xargs").startswith(b"{"):  # vLLM merges these with the transfer parameters.
                extras = decode_fields(self._fields["vllm_xargs"])
                extras.pop(PARAMS, None)
                self._fields["vllm_xargs"] = msgspec.Raw(msgspec.json.encode(extras))
        except (ValueError, RecursionError) as error:
            raise ErrorReply.saying(400, f"The request's body must be a JSON object: {error}") from error
        samples = self._samples()
        self.samples = samples or 1
        self.continues_a_response = route == RESPONSES and self._is_given("previous_response_id")
        self.suits_a_handoff = samples is not None and not self._needs_one_engine()

    def field(self, name: str) -> Any:
        """The decoded value, or None. It is also None if it is nested too deeply to decode."""
        try:
            return msgspec.json.decode(self._raw(name))
        except (ValueError, RecursionError):
            return None

    def has(self, name: str) -> bool:
        """Also true for a null."""
        return name in self._fields

    def names(self) -> list[str]:
        return [name for name in self._fields if self._is_given(name)]

    def prompt(self) -> bytes:
        """Bytes that begin alike when the prompts' tokens do."""
        return b"".join(self._fields.get(name, b"") for name in _PROMPT_PARTS)

    def prefill_body(self, params: dict[str, Any]) -> bytes:
        fields = {name: value for name, value in self._fields.items() if name not in _DECODE_ONLY}
        return msgspec.json.encode({**fields, **_ONE_TOKEN[self.route], "stream": False, PARAMS: params})

    def decode_body(self, params: dict[str, Any] | None, **more: Any) -> bytes:
        return msgspec.json.encode({**self._fields, **more, **({PARAMS: params} if params else {})})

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
        """None if it makes no sense to us; the engine will say why."""
        if self.route == RESPONSES or not self._is_given("n"):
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
