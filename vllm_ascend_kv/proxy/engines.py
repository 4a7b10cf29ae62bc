"""What the proxy knows of each engine: its health, its load and the prompts that it has seen."""

import asyncio
import enum
import json
import logging
import math
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal

import aiohttp
from yarl import URL

from vllm_ascend_kv.engine_info import CHANGING_WEIGHTS, EngineInfo, fingerprint_differences
from vllm_ascend_kv.proxy.ejection import Ejection
from vllm_ascend_kv.proxy.errors import EngineLost
from vllm_ascend_kv.proxy.prefixes import SentPrompts
from vllm_ascend_kv.rendezvous.tickets import SEALED

logger = logging.getLogger(__name__)

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = ("prefill", "decode")


class Health(enum.Enum):
    """What the latest health check found. Only an engine that is UP gets requests."""

    UP = enum.auto()
    CLOSED = enum.auto()  # Starting, stopped or shutting down.
    STUCK = enum.auto()  # Its open requests might never end.
    MISCONFIGURED = enum.auto()  # It serves, but a hand-off would fail on it or kill it.


def parse_engine_url(text: str) -> URL:
    """Also accepts `host:port`, and the `/v1` that OpenAI clients have at the end of their base URL."""
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
        (url.raw_host or "").encode("idna")  # As the resolver will, which raises no OSError for a bad name.
    except ValueError as error:
        raise ValueError(f"{text!r} is not a URL: {error}") from error
    has_address = re.fullmatch(r"[\w.:%-]+", url.host or "") and url.port
    if url.scheme not in ("http", "https") or not has_address or url.user or url.password or url.query_string:
        raise ValueError(f"{text!r} is not an engine's URL, such as http://10.0.0.5:8000")
    url = url.with_port(None) if url.is_default_port() else url  # One engine has one name.
    return url.with_path(url.path.rstrip("/").removesuffix("/v1"))


@dataclass(eq=False)
class Exchange:
    """One open request to an engine."""

    interrupter: asyncio.Timeout
    heard_at: float = -math.inf  # When the engine last sent an event of its answer.


class EngineInstance:
    """One `vllm serve`, in one role."""

    def __init__(self, role: Role, url: URL) -> None:
        self.role = role
        self.url = url
        self.address = str(url).rstrip("/")
        self.sources: set[str] = set()  # What lists it in the `Fleet`. Empty while it drains.
        self.health = Health.CLOSED
        self.trouble = "not checked yet"
        self.info: EngineInfo | None = None  # What its hand-off connector reports on /metrics, if anything.
        self.hides_connector = False  # It is a vLLM whose statistics are off, so it may run any connector.
        self.cache_tokens = math.inf  # What its prefix cache holds, if it says.
        self.callback_origin = ""  # Where it reaches the proxy's callback.
        self.ejection = Ejection()
        self.probe_due_at = math.inf  # When the health probe that is under way should have been answered.
        self.load = 0  # Queued tokens on a prefill engine, open sequences on a decode engine.
        self.open_requests = 0  # The clients' requests that need it.
        self.requests_sent = 0
        self.last_turn = 0  # When it was last chosen, so that equally loaded engines take turns.
        # The control addresses in its tickets, and whether each has ever answered a health probe.
        self.schedulers: dict[str, bool] = {}
        self.prompts = SentPrompts()
        self._exchanges: set[Exchange] = set()

    def __str__(self) -> str:
        return f"{self.role} engine {self.address}"

    @property
    def why_no_prefill(self) -> str:
        return self.info.cannot_prefill if self.info else ""

    @property
    def is_doubtful(self) -> bool:
        """Whether it should get a request only for lack of other engines, though it is up."""
        return self.ejection.is_active or time.monotonic() > self.probe_due_at

    def sealed_if_needed(self, params: dict[str, Any] | None) -> dict[str, Any] | None:
        """Nests transfer parameters where only our connector looks, if the engine may be running another."""
        return {SEALED: params} if params and self.hides_connector else params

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
            self.ejection = Ejection()  # Its faults were those of an engine that was down.
        elif health is not Health.UP and trouble != self.trouble:
            state = "gets no requests" if health is Health.MISCONFIGURED else "is down"
            logger.warning("%s %s: %s", self, state, trouble)
        self.health, self.trouble = health, trouble
        if health is Health.CLOSED:
            self.prompts.clear()

    def note_fault(self, reason: str, *, conclusive: bool = False) -> None:
        if seconds := self.ejection.note_fault(reason, conclusive=conclusive):
            logger.warning("%s is ejected for %g s: %r", self, seconds, reason)

    def give_up_requests(self, silent_since: float) -> None:
        """Interrupts the open requests, except those whose answer is still arriving."""
        for exchange in [each for each in self._exchanges if each.heard_at < silent_since]:
            self._exchanges.remove(exchange)
            exchange.interrupter.reschedule(0)

    @asynccontextmanager
    async def upstream_request(self) -> AsyncIterator[Exchange]:
        """Wraps one request to this engine. Raises `EngineLost` if the connection or the health check fails."""
        self.requests_sent += 1
        try:
            async with asyncio.timeout(None) as interrupter:
                self._exchanges.add(exchange := Exchange(interrupter))
                try:
                    yield exchange
                finally:
                    self._exchanges.discard(exchange)
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = self.trouble if interrupter.expired() else f"{type(error).__name__}: {error}"
            unreachable = isinstance(error, aiohttp.ClientConnectorError | TimeoutError)
            hung_up = isinstance(error, aiohttp.ClientConnectionError) and not unreachable
            raise EngineLost(f"{self} failed: {cause}", hung_up=hung_up) from error
