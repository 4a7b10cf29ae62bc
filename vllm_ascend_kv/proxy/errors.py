"""How a request can go wrong, and the OpenAI-style error that the client then gets."""

from collections.abc import Mapping

import msgspec
from aiohttp import web


class ErrorReply(Exception):
    """Ends the request with this status and body."""

    def __init__(self, status: int, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        self.status = status
        self.body = body
        self.headers = headers or {"Content-Type": "application/json"}

    def __str__(self) -> str:
        return f"HTTP {self.status}: {self.body[:300].decode(errors='replace')}"

    @classmethod
    def saying(cls, status: int, message: str) -> "ErrorReply":
        kind = "BadRequestError" if status < 500 else "InternalServerError"
        error = {"message": message, "type": kind, "param": None, "code": status}
        return cls(status, msgspec.json.encode({"error": error}))

    def hide(self, secret: str) -> None:
        self.body = self.body.replace(secret.encode(), b"hidden")

    def response(self) -> web.Response:
        return web.Response(status=self.status, body=self.body, headers=self.headers)


class CutShort(Exception):
    """vllm-ascend's recompute scheduler ended the request for lack of blocks, and reported that as a normal stop."""


class EngineLost(Exception):
    """An engine's connection failed, or its health check did."""

    def __init__(self, message: str, *, hung_up: bool = False) -> None:
        super().__init__(message)
        self.hung_up = hung_up  # Also happens to a healthy engine, as it closes an idle connection.
