"""How a request can go wrong, and the OpenAI-style error that the client then gets."""

import msgspec
from aiohttp import web


class ErrorReply(Exception):
    """Ends the request with this status and body."""

    def __init__(self, status: int, body: bytes, content_type: str = "application/json") -> None:
        super().__init__(f"HTTP {status}: {body[:300].decode(errors='replace')}")
        self.status = status
        self.body = body
        self.content_type = content_type

    @classmethod
    def saying(cls, status: int, message: str) -> "ErrorReply":
        kind = "BadRequestError" if status < 500 else "InternalServerError"
        error = {"message": message, "type": kind, "param": None, "code": status}
        return cls(status, msgspec.json.encode({"error": error}))

    def response(self) -> web.Response:
        return web.Response(status=self.status, body=self.body, content_type=self.content_type)


class EngineLost(Exception):
    """An engine's connection failed, or its health check did."""

    def __init__(self, message: str, *, hung_up: bool = False) -> None:
        super().__init__(message)
        self.hung_up = hung_up  # Also happens to a healthy engine, as it closes an idle connection.
