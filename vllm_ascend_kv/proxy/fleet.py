"""The engines behind the proxy, and which of them can serve what."""

import asyncio
import logging
from collections.abc import Collection, Sequence

import aiohttp

from vllm_ascend_kv.proxy.engines import EngineInstance, Health
from vllm_ascend_kv.proxy.health import check_set_up
from vllm_ascend_kv.proxy.routing import candidates

logger = logging.getLogger(__name__)


class Fleet:
    """The prefill and the decode engines."""

    def __init__(
        self, prefill: Sequence[EngineInstance], decode: Sequence[EngineInstance], session: aiohttp.ClientSession
    ) -> None:
        self.prefill, self.decode = prefill, decode
        self._session = session
        self._reported: dict[EngineInstance, str] = {}

    @property
    def engines(self) -> list[EngineInstance]:
        return [*self.prefill, *self.decode]

    async def usable(
        self, engines: Sequence[EngineInstance], excluded: Collection[EngineInstance]
    ) -> list[EngineInstance]:
        """Those that are up. If none is, one may have come back since its last health check, so they are asked now."""
        if closed := [engine for engine in candidates(engines, excluded) if engine.health is not Health.UP]:
            await asyncio.gather(*(check_set_up(engine, self._session) for engine in closed))
        return _up(engines, excluded)

    async def self_sufficient(self, excluded: Collection[EngineInstance]) -> list[EngineInstance]:
        """For a request that one engine must serve alone: decode engines if they can prefill, else prefill engines."""
        decoders = await self.usable(self.decode, excluded)
        able = [engine for engine in decoders if not engine.why_no_prefill]
        return able or (await self.usable(self.prefill, excluded) if self._has_pure_decoders() else [])

    async def answering(self) -> list[EngineInstance]:
        """Every engine that may have written an answer."""
        pools = (self.decode, self.prefill) if self._has_pure_decoders() else (self.decode,)
        return [engine for pool in pools for engine in await self.usable(pool, ())]

    def _has_pure_decoders(self) -> bool:
        return any(engine.why_no_prefill for engine in self.decode)

    def partners(self, decode: EngineInstance, excluded: Collection[EngineInstance] = ()) -> list[EngineInstance]:
        """The prefill engines whose KV this decode engine can use."""
        return [engine for engine in _up(self.prefill, excluded) if not decode.mismatch(engine)]

    def why_no_partner(self, decode: EngineInstance) -> str:
        return "; ".join(f"{engine}: {engine.trouble or decode.mismatch(engine)}" for engine in self.prefill)

    def state(self, engine: EngineInstance) -> str:
        """Either "up" or why the engine gets no hand-offs, for /health."""
        if engine.trouble:
            return engine.trouble
        if engine.role == "prefill":
            others = _up(self.decode, ())
            mismatches = [decode.mismatch(engine) for decode in others]
        else:
            others = _up(self.prefill, ())
            mismatches = [engine.mismatch(prefill) for prefill in others]
        if mismatches and all(mismatches):
            return f"it gets no hand-offs, since it matches no {others[0].role} engine: {mismatches[0]}"
        return "up"

    def report_mismatches(self) -> None:
        """Logs each engine that is up and has no partner, once."""
        for engine in _up(self.engines, ()):
            if (state := self.state(engine)) != self._reported.get(engine, "up") and state != "up":
                logger.warning("%s: %s", engine, state)
            self._reported[engine] = state


def _up(engines: Sequence[EngineInstance], excluded: Collection[EngineInstance]) -> list[EngineInstance]:
    return [engine for engine in engines if engine.health is Health.UP and engine not in excluded]
