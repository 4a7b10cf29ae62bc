"""The engines behind the proxy, as they join and leave, and which of them can serve what."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import aiohttp
from yarl import URL

from vllm_ascend_kv.proxy import health
from vllm_ascend_kv.proxy.engines import EngineInstance, Health, Role

logger = logging.getLogger(__name__)

BY_ADDRESS = ""  # The source of an engine that a flag or the admin port has named. Other sources are DNS names.


class Fleet:
    """The prefill and the decode engines.

    An engine belongs to it while some source lists it. It then drains: it gets no new requests, and is forgotten when
    its last one ends.
    """

    def __init__(self, listed: Iterable[tuple[Role, URL]], session: aiohttp.ClientSession) -> None:
        self._session = session
        self._engines = {key: EngineInstance(*key) for key in listed}
        for engine in self.engines:
            engine.sources.add(BY_ADDRESS)
        self._watchers: dict[EngineInstance, asyncio.Task[None]] = {}
        self._reported: dict[EngineInstance, str] = {}

    @property
    def engines(self) -> list[EngineInstance]:
        """All of them, draining or not."""
        return list(self._engines.values())

    def members(self, role: Role) -> list[EngineInstance]:
        """Those of one role that are not draining."""
        return [engine for engine in self._engines.values() if engine.role == role and engine.sources]

    def find(self, role: Role, url: URL) -> EngineInstance | None:
        return self._engines.get((role, url))

    # Joining and leaving.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Checks the engines' health while the block runs."""
        for engine in self.engines:
            self._watch(engine)
        try:
            yield
        finally:
            for watcher in self._watchers.values():
                watcher.cancel()

    def _watch(self, engine: EngineInstance) -> None:
        self._watchers[engine] = asyncio.create_task(health.watch(engine, self._session, self._report_mismatches))

    def add(self, role: Role, url: URL, source: str = BY_ADDRESS) -> None:
        if (engine := self.find(role, url)) is None:
            engine = self._engines[role, url] = EngineInstance(role, url)
            self._watch(engine)
        if not engine.sources:
            logger.info("%s has joined", engine)
        engine.sources.add(source)

    def remove(self, engine: EngineInstance, source: str = BY_ADDRESS) -> None:
        if engine.sources == {source}:
            logger.info("%s is draining, with %d open requests", engine, engine.open_requests)
        engine.sources.discard(source)
        self._forget_if_drained(engine)

    @contextlib.contextmanager
    def using(self, *engines: EngineInstance) -> Iterator[None]:
        """Keeps the engines in the fleet while the block runs. Nothing may be awaited between their choice and this."""
        for engine in engines:
            engine.open_requests += 1
        try:
            yield
        finally:
            for engine in engines:
                engine.open_requests -= 1
                self._forget_if_drained(engine)

    def _forget_if_drained(self, engine: EngineInstance) -> None:
        if not engine.sources and not engine.open_requests:
            del self._engines[engine.role, engine.url]
            self._watchers.pop(engine).cancel()
            self._reported.pop(engine, None)
            logger.info("%s has left", engine)

    # Who can serve.

    def up(self, role: Role, excluded: Collection[EngineInstance] = ()) -> list[EngineInstance]:
        return [engine for engine in self.members(role) if engine.health is Health.UP and engine not in excluded]

    async def recheck(self, role: Role, excluded: Collection[EngineInstance] = ()) -> None:
        """If no engine of the role is up, one may have come back since its last health check, so they are asked now."""
        if not self.up(role, excluded):
            closed = [e for e in self.members(role) if e.health is Health.CLOSED and e not in excluded]
            await asyncio.gather(*(health.check_set_up(engine, self._session) for engine in closed))

    @property
    def has_pure_decoders(self) -> bool:
        """Whether prefill engines may have to serve the requests that need one engine."""
        return any(engine.why_no_prefill for engine in self.members("decode"))

    def partners(self, decode: EngineInstance, excluded: Collection[EngineInstance] = ()) -> list[EngineInstance]:
        """The prefill engines whose KV this decode engine can use."""
        return [engine for engine in self.up("prefill", excluded) if not decode.mismatch(engine)]

    # Reports.

    def why_no_partner(self, decode: EngineInstance) -> str:
        reasons = (f"{engine}: {engine.trouble or decode.mismatch(engine)}" for engine in self.members("prefill"))
        return "; ".join(reasons) or "none is listed"

    def state(self, engine: EngineInstance) -> tuple[str, str]:
        """One word for the engine's state, and why it gets no hand-offs, if that is so."""
        if not engine.sources:
            return "draining", "it is draining"
        if engine.health is not Health.UP:
            return "misconfigured" if engine.health is Health.MISCONFIGURED else "down", engine.trouble
        if engine.ejection.is_active:
            return "ejected", f"it is ejected: {engine.ejection.reason}"
        return "up", self._lack_of_partners(engine)

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "type": engine.role,
                "url": engine.address,
                **dict(zip(("state", "detail"), self.state(engine), strict=True)),
                "open_requests": engine.open_requests,
                "fingerprint": json.loads(engine.info.fingerprint) if engine.info else {},
                "schedulers": list(engine.schedulers),
            }
            for engine in self.engines
        ]

    def _lack_of_partners(self, engine: EngineInstance) -> str:
        if engine.role == "prefill":
            others = self.up("decode")
            mismatches = [decode.mismatch(engine) for decode in others]
        else:
            others = self.up("prefill")
            mismatches = [engine.mismatch(prefill) for prefill in others]
        if mismatches and all(mismatches):
            return f"it gets no hand-offs, since it matches no {others[0].role} engine: {mismatches[0]}"
        return ""

    def _report_mismatches(self) -> None:
        """Logs each engine that is up and has no partner, once."""
        for engine in self.up("prefill") + self.up("decode"):
            if (lack := self._lack_of_partners(engine)) and lack != self._reported.get(engine):
                logger.warning("%s: %s", engine, lack)
            self._reported[engine] = lack
