"""Serves one client request: starts both legs of a hand-off, and starts again elsewhere when an engine fails."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from vllm_ascend_kv.handoff.tickets import decode_params, no_prefill_params, prefill_params
from vllm_ascend_kv.proxy.callback import Callback
from vllm_ascend_kv.proxy.engines import Engine, candidates, choose_decode, choose_prefill
from vllm_ascend_kv.proxy.errors import EngineLost, ErrorReply
from vllm_ascend_kv.proxy.pairing import Transfer
from vllm_ascend_kv.proxy.relay import Relay
from vllm_ascend_kv.proxy.replies import cached_tokens_of
from vllm_ascend_kv.proxy.requests import ClientRequest

logger = logging.getLogger(__name__)

PREFILL_REPLY_SECONDS = 5.0  # How long P's reply may trail D's.

T = TypeVar("T")


@dataclass(frozen=True)
class Fleet:
    prefill: Sequence[Engine]
    decode: Sequence[Engine]

    @property
    def engines(self) -> list[Engine]:
        return [*self.prefill, *self.decode]


class LegFailed(Exception):
    def __init__(self, engine: Engine, cause: EngineLost | ErrorReply) -> None:
        self.engine = engine
        self.cause = cause

    def __str__(self) -> str:
        return str(self.cause) if isinstance(self.cause, EngineLost) else f"{self.engine} answered {self.cause}"

    def reply(self) -> ErrorReply:
        return self.cause if isinstance(self.cause, ErrorReply) else ErrorReply.saying(502, f"The {self}")


async def ask_decode_engines(fleet: Fleet, relay: Relay, body: bytes | None) -> None:
    """Relays the first answer that is not a 404: only the engine that made a stored response has it."""
    error = _no_decode_engine(fleet)
    for engine in candidates(fleet.decode, ()):
        try:
            return await _start_leg(engine, 1, relay.forward(engine, body))
        except LegFailed as failure:
            error = failure.reply()
            if relay.response is not None or (isinstance(failure.cause, ErrorReply) and error.status != 404):
                break
    raise error


class Exchange:
    def __init__(self, fleet: Fleet, callback: Callback, relay: Relay, request: ClientRequest) -> None:
        self._fleet = fleet
        self._callback = callback
        self._relay = relay
        self._request = request
        self._failed: set[Engine] = set()
        self._hung_up_once: set[Engine] = set()
        self._prefill: Engine | None = None
        self._why_no_prefill = "; ".join(f"{engine}: {engine.trouble}" for engine in fleet.prefill if engine.trouble)
        self._may_retry_decode_error = True

    async def run(self) -> None:
        """Leaves the answer in the relay, or raises `ErrorReply`."""
        error = None
        while decoders := candidates(self._fleet.decode, self._failed):
            try:
                return await self._attempt(choose_decode(decoders))
            except LegFailed as failure:
                error = failure.reply()
                if error.status < 500:
                    break
                logger.warning("%s: %s", self._request.route, failure)
                if self._relay.response is not None or not self._plan_another_attempt(failure):
                    break
        raise error or _no_decode_engine(self._fleet)

    def _plan_another_attempt(self, failure: LegFailed) -> bool:
        engine, cause = failure.engine, failure.cause
        if engine.role == "decode" and isinstance(cause, ErrorReply):
            return self._avoid_pair(engine)
        if engine.role == "prefill":
            self._why_no_prefill = str(failure)
        if isinstance(cause, EngineLost) and cause.hung_up and engine not in self._hung_up_once:
            self._hung_up_once.add(engine)
        else:
            self._failed.add(engine)
        return True

    def _avoid_pair(self, decode: Engine) -> bool:
        """D's error can be P's fault, so replace whichever of the two we can. Once: it can be the request's too."""
        pools = ((decode, self._fleet.decode), (self._prefill, self._fleet.prefill))
        replaceable = [engine for engine, pool in pools if engine and candidates(pool, {engine, *self._failed})]
        retry, self._may_retry_decode_error = self._may_retry_decode_error, False
        self._failed.update(replaceable)
        return retry and bool(replaceable)

    async def _attempt(self, decode: Engine) -> None:
        params, self._prefill = None, None
        if self._request.suits_a_handoff:
            if prefillers := candidates(self._fleet.prefill, self._failed):
                prefill, tokens = choose_prefill(prefillers, self._request.prompt())
                if prefill.url != decode.url:
                    self._prefill = prefill
                    return await self._hand_off(prefill, tokens, decode)
            else:
                params = no_prefill_params(self._why_no_prefill or "every prefill engine is down")
        await _start_leg(decode, self._request.samples, self._relay.forward(decode, self._request.decode_body(params)))

    async def _hand_off(self, prefill: Engine, tokens: int, decode: Engine) -> None:
        for engine in (prefill, decode):
            try:
                await self._callback.listen_for(engine)
            except EngineLost as cause:
                raise LegFailed(engine, cause) from cause
        transfer = Transfer(prefill, decode, self._request.samples)
        prefill_body = self._request.prefill_body(prefill_params(self._callback.invitation(transfer, prefill)))

        async def run_decode_leg() -> None:
            await asyncio.sleep(0)  # P's request is written first, because the first token waits for the prefill.
            body = self._request.decode_body(decode_params(self._callback.invitation(transfer, decode)))
            await self._relay.forward(decode, body, cached_tokens)

        async def cached_tokens() -> int | None:
            """D counts what it received as cached, but the client should see P's hits."""
            if not transfer.paired:
                return None
            await asyncio.wait([prefill_leg], timeout=PREFILL_REPLY_SECONDS)
            return cached_tokens_of(prefill_leg.result()) if _succeeded(prefill_leg) else 0

        self._callback.open(transfer)
        prefill_leg = _start_leg(prefill, tokens, self._relay.fetch(prefill, prefill_body))
        decode_leg = _start_leg(decode, self._request.samples, run_decode_leg())
        try:
            await asyncio.wait([prefill_leg, decode_leg], return_when=asyncio.FIRST_COMPLETED)
            if prefill_leg.done():
                if self._relay.response is None:
                    await prefill_leg  # Once D has answered, P's failure no longer matters.
                transfer.prefill_ended()
            await decode_leg
        except LegFailed as failure:
            if isinstance(failure.cause, ErrorReply):  # vLLM's validation errors can quote the whole request.
                failure.cause.hide(transfer.id)
            raise
        finally:
            if not _succeeded(decode_leg):
                prefill_leg.cancel()
            elif not prefill_leg.done():  # Its reply is probably on the way, and cancelling costs the connection.
                asyncio.get_running_loop().call_later(PREFILL_REPLY_SECONDS, prefill_leg.cancel)
            decode_leg.cancel()
            self._callback.close(transfer)
        if not transfer.paired:
            _warn_of_no_pairing(transfer)


def _start_leg(engine: Engine, load: int, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """The load counts from now, so that a burst of requests spreads out, and until the leg ends in any way."""

    async def run() -> T:
        try:
            return await work
        except (EngineLost, ErrorReply) as cause:
            raise LegFailed(engine, cause) from cause

    def finished(task: asyncio.Task[T]) -> None:
        engine.load -= load
        work.close()
        _succeeded(task)  # Marks an error as seen, for the leg that nobody awaits any more.

    engine.load += load
    task = asyncio.create_task(run())
    task.add_done_callback(finished)
    return task


def _succeeded(task: asyncio.Task[Any]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


def _no_decode_engine(fleet: Fleet) -> ErrorReply:
    troubles = "; ".join(f"{engine.address}: {engine.trouble}" for engine in fleet.decode)
    return ErrorReply.saying(503, f"No decode engine is available ({troubles}).")


def _warn_of_no_pairing(transfer: Transfer) -> None:
    absent = [str(engine) for role, engine in transfer.engines.items() if not transfer.was_visited_by(role)]
    cause = "the engines made different prompts; compare their tokenizers, chat templates and, for media, model paths"
    if absent:
        cause = f"{' and '.join(absent)} never called back; check --kv-transfer-config there and --callback-host here"
    logger.warning("Transfer %s moved no KV: %s", transfer.id, cause)
