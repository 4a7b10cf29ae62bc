"""What the proxy knows of each engine: its health, its load and the prompts that it has seen."""

import asyncio
import enum
import json
import logging
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Literal

import aiohttp
from yarl import URL

from vllm_ascend_kv.engine_info import CHANGING_WEIGHTS, EngineInfo, fingerprint_differences
from vllm_ascend_kv.proxy.errors import EngineLost

logger = logging.getLogger(__name__)

Role = Literal["prefill", "decode"]

REMEMBERED_PREFIXES = 65536


class Health(enum.Enum):
    """What the latest health check found. Only an engine that is UP gets requests."""

    UP = enum.auto()
    CLOSED = enum.auto()  # Starting, stopped or draining. Its open requests end by themselves.
    STUCK = enum.auto()  # Its open requests might never end.
    MISCONFIGURED = enum.auto()  # It serves, but a hand-off would fail on it or kill it.


def parse_engine_url(text: str) -> URL:
    """Also accepts `host:port`, and the `/v1` that OpenAI clients have at the end of their base URL."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError as error:
        raise ValueError(f"{text!r} is not a URL: {error}") from error
    if url.scheme not in ("http", "https") or not url.host or url.user or url.password or url.query_string:
        raise ValueError(f"{text!r} is not an engine's URL, such as http://10.0.0.5:8000")
    return url.with_path(url.path.rstrip("/").removesuffix("/v1"))


class EngineInstance:
    """One `vllm serve`, in one role."""

    def __init__(self, role: Role, url: URL) -> None:
        self.role = role
        self.url = url
        self.address = str(url).rstrip("/")
        self.health = Health.CLOSED
        self.trouble = "not checked yet"
        self.info: EngineInfo | None = None  # What its hand-off connector reports on /metrics, if anything.
        self.hides_connector = False  # It is a vLLM whose statistics are off, so it may run any connector.
        self.load = 0  # Queued tokens on a prefill engine, open sequences on a decode engine.
        self.requests_sent = 0
        self.last_turn = 0  # When it was last chosen, so that equally loaded engines take turns.
        # The control addresses in its tickets, and whether each has ever answered a health probe.
        self.schedulers: dict[str, bool] = {}
        self._prefixes: OrderedDict[int, None] = OrderedDict()  # Hashes of the prefixes that it may have cached.
        self._open_requests: set[asyncio.Timeout] = set()  # Expiring one interrupts its request.

    def __str__(self) -> str:
        return f"{self.role} engine {self.address}"

    @property
    def why_no_prefill(self) -> str:
        return self.info.cannot_prefill if self.info else ""

    def mismatch(self, prefill: "EngineInstance") -> str:
        """Why this decode engine could not use the other's KV. Empty if it can, or if either does not say."""
        if not self.info or not prefill.info or self.info.fingerprint == prefill.info.fingerprint:
            return ""
        theirs, ours = json.loads(prefill.info.fingerprint), json.loads(self.info.fingerprint)
        if theirs and ours and CHANGING_WEIGHTS in (theirs.get("weights"), ours.get("weights")):
            theirs["weights"] = ours["weights"] = CHANGING_WEIGHTS
        return fingerprint_differences(theirs, ours) if theirs and ours else ""

    def set_health(self, health: Health, trouble: str = "") -> None:
        if health is Health.UP and self.health is not Health.UP:
            logger.info("%s is up", self)
        elif health is not Health.UP and trouble != self.trouble:
            state = "gets no requests" if health is Health.MISCONFIGURED else "is down"
            logger.warning("%s %s: %s", self, state, trouble)
        self.health, self.trouble = health, trouble
        if health is Health.CLOSED:
            self._prefixes.clear()
        if health is Health.STUCK:
            while self._open_requests:
                self._open_requests.pop().reschedule(0)

    @asynccontextmanager
    async def upstream_request(self) -> AsyncIterator[None]:
        """Wraps one request to this engine. Raises `EngineLost` if the connection or the health check fails."""
        self.requests_sent += 1
        try:
            async with asyncio.timeout(None) as interrupter:
                self._open_requests.add(interrupter)
                try:
                    yield
                finally:
                    self._open_requests.discard(interrupter)
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = self.trouble if interrupter.expired() else f"{type(error).__name__}: {error}"
            unreachable = isinstance(error, aiohttp.ClientConnectorError | TimeoutError)
            hung_up = isinstance(error, aiohttp.ClientConnectionError) and not unreachable
            raise EngineLost(f"{self} failed: {cause}", hung_up=hung_up) from error

    def known_bytes(self, prefixes: Sequence[tuple[int, int]]) -> int:
        """The length of the longest of these prefixes that this engine has been sent lately."""
        return next((length for length, key in reversed(prefixes) if key in self._prefixes), 0)

    def remember(self, prefixes: Sequence[tuple[int, int]]) -> None:
        for _, key in reversed(prefixes):
            self._prefixes[key] = None
            self._prefixes.move_to_end(key)
        while len(self._prefixes) > REMEMBERED_PREFIXES:
            self._prefixes.popitem(last=False)
