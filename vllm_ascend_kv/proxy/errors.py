"""How a request can go wrong, and the error that the client then gets."""

from collections.abc import Mapping

import msgspec
from aiohttp import web

# The `type` of an error in Anthropic's Messages API. Any other status is an "api_error".
ANTHROPIC_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ErrorReply(Exception):
    """Ends the request with this status and body."""

    def __init__(self, status: int, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        self.status = status
        self.body = body
        self.headers = headers or {"Content-Type": "application/json"}
        self._message: str | None = None  # Set if the error is the proxy's own.

    def __str__(self) -> str:
        return f"HTTP {self.status}: {self.body[:300].decode(errors='replace')}"

    @classmethod
    def saying(cls, status: int, message: str, headers: Mapping[str, str] | None = None) -> "ErrorReply":
        """An error of the proxy's own, in OpenAI's form."""
        kind = "BadRequestError" if status < 500 else "InternalServerError"
        error = {"message": message, "type": kind, "param": None, "code": status}
        reply = cls(
            status, msgspec.json.encode({"error": error}), {"Content-Type": "application/json", **(headers or {})}
        )
        reply._message = message
        return reply

    def in_anthropic_form(self) -> "ErrorReply":
        """An engine's error has the route's form already."""
        if self._message is None:
            return self
        error = {"type": ANTHROPIC_ERRORS.get(self.status, "api_error"), "message": self._message}
        return ErrorReply(self.status, msgspec.json.encode({"type": "error", "error": error}), self.headers)

    def hide(self, secret: str) -> None:
        self.body = self.body.replace(secret.encode(), b"hidden")

    def response(self) -> web.Response:
        return web.Response(status=self.status, body=self.body, headers=self.headers)


class CutShort(Exception):
    """vllm-ascend's recompute scheduler ended the request for lack of blocks, and reported that as a normal stop."""


class EngineLost(Exception):
    """An engine's connection failed, or its health check did."""

    status = 502

    def __init__(self, message: str, *, hung_up: bool = False) -> None:
        super().__init__(message)
        self.hung_up = hung_up  # Also happens to a healthy engine, as it closes an idle connection.


class Aborted(EngineLost):
    """The engine answered 200, but had aborted the request. So does a vLLM that is shutting down."""

    status = 503
