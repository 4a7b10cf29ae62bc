"""Serves one client request, and tries again on other engines when one fails.

1. Choose a D, and a P whose KV it can use. A request that does not suit a hand-off goes to one engine alone. With no
   P left, D is told so and its `kv_load_failure_policy` decides, unless it cannot prefill at all.
2. Send the request to both at once, each with an `Invitation` to register at the proxy's callback.
3. Relay D's answer to the client. P's answer serves only for its count of cached tokens.

    An attempt ends with                                    Then
    D's whole answer                                        done
    a 4xx from either engine                                the client gets it
    a 5xx or a lost engine, before D's answer has begun     step 1 without that engine (`_plan_another_attempt`)
    D's failure, after its answer has begun                 the client gets the error
    a cut by vllm-ascend's recompute scheduler              step 1, for all or the rest of the answer (`_resubmit`)
"""

import asyncio
import logging
from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeVar

from vllm_ascend_kv.proxy.callback import CallbackServer
from vllm_ascend_kv.proxy.continuation import Transcript, can_continue
from vllm_ascend_kv.proxy.engines import EngineInstance, Health
from vllm_ascend_kv.proxy.errors import CutShort, EngineLost, ErrorReply
from vllm_ascend_kv.proxy.fleet import Fleet
from vllm_ascend_kv.proxy.pairing import Transfer
from vllm_ascend_kv.proxy.relay import Relay
from vllm_ascend_kv.proxy.replies import cached_tokens_of
from vllm_ascend_kv.proxy.requests import RESPONSES, ClientRequest
from vllm_ascend_kv.proxy.routing import candidates, choose_decode, choose_prefill
from vllm_ascend_kv.rendezvous.tickets import RESUBMITS, SEALED, decode_params, no_prefill_params, prefill_params

logger = logging.getLogger(__name__)

PREFILL_REPLY_SECONDS = 5.0  # How long P's reply may trail D's.
MAX_FRUITLESS_CUTS = 8  # How often D may cut an answer short without the client getting any further.

T = TypeVar("T")


class UpstreamFailed(Exception):
    """The request to one engine failed: the engine was lost, or it answered with an error."""

    def __init__(self, engine: EngineInstance, cause: EngineLost | ErrorReply) -> None:
        self.engine = engine
        self.cause = cause

    def __str__(self) -> str:
        return str(self.cause) if isinstance(self.cause, EngineLost) else f"{self.engine} answered {self.cause}"

    def reply(self) -> ErrorReply:
        return self.cause if isinstance(self.cause, ErrorReply) else ErrorReply.saying(502, f"The {self}")


async def ask_decode_engines(fleet: Fleet, relay: Relay, body: bytes | None) -> None:
    """Relays the first answer that is not a 404: only the engine that made a stored response has it."""
    error = None
    for engine in await fleet.answering():
        try:
            return await _start_upstream(engine, 1, relay.forward(engine, body))
        except UpstreamFailed as failure:
            error = failure.reply()
            if relay.response is not None or (isinstance(failure.cause, ErrorReply) and error.status != 404):
                break
    raise error or _no_decode_engine(fleet)


class RequestAttempts:
    """The attempts at one client request, and the engines that have failed it so far."""

    def __init__(self, fleet: Fleet, callback: CallbackServer, relay: Relay, request: ClientRequest) -> None:
        self._fleet = fleet
        self._callback = callback
        self._relay = relay
        self._request = request
        self._failed: set[EngineInstance] = set()
        self._hung_up_once: set[EngineInstance] = set()
        self._prefill: EngineInstance | None = None  # The P of the latest attempt.
        self._why_no_prefill = ""
        self._may_retry_decode_error = True
        self._fruitless_cuts = 0
        stop = request.field("stop")
        relay.stops_at_recomputed = stop == "recomputed" or (isinstance(stop, list) and "recomputed" in stop)

    async def run(self) -> None:
        """Leaves the answer in the relay, or raises `ErrorReply`."""
        error = None
        while decoders := await self._decoders():
            decode = choose_decode(decoders)
            try:
                return await self._attempt(decode)
            except CutShort:
                await self._resubmit(decode)
            except UpstreamFailed as failure:
                error = failure.reply()
                if error.status < 500:
                    break
                logger.warning("%s: %s", self._request.route, failure)
                if self._relay.has_answered or not self._plan_another_attempt(failure):
                    break
        raise error or _no_decode_engine(self._fleet)

    async def _decoders(self) -> list[EngineInstance]:
        """The engines that may write the answer."""
        if not self._request.suits_a_handoff:
            return await self._fleet.self_sufficient(self._failed)
        decoders = await self._fleet.usable(self._fleet.decode, self._failed)
        return [engine for engine in decoders if self._fleet.partners(engine, self._failed)] or decoders

    async def _resubmit(self, decode: EngineInstance) -> None:
        """Prepare the attempt after a cut: from the start if the client has seen nothing, else from its last token."""
        transcript = self._relay.transcript
        seen = self._relay.response is not None
        if seen and transcript and transcript.has_advanced:
            self._fruitless_cuts = 0
        else:
            self._fruitless_cuts += 1
        logger.warning("%s: %s ran out of blocks and of host memory, and ended a request", self._request.route, decode)
        why = "the decode engine ran out of KV cache blocks, and had no room for this request in host memory"
        if self._fruitless_cuts > MAX_FRUITLESS_CUTS:
            raise ErrorReply.saying(503, f"The answer is incomplete: {why}, {self._fruitless_cuts} times.")
        if not seen:
            self._relay.transcript = None
        elif transcript and (request := await transcript.continuation(partial(self._relay.fetch, decode))):
            self._request = request
            self._relay.path = request.route
            self._relay.has_answered = False
        else:
            raise ErrorReply.saying(503, f"The answer is incomplete: {why}.")

    def _plan_another_attempt(self, failure: UpstreamFailed) -> bool:
        """Exclude the engine that failed, and return whether to try again.

        An engine that hung up gets a second chance, since it may only have closed an idle connection.
        """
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

    def _avoid_pair(self, decode: EngineInstance) -> bool:
        """After an error from D, which can be P's fault, exclude each of the two that has a replacement.

        It allows only one retry, because the request itself may be the cause.
        """
        pools = ((decode, self._fleet.decode), (self._prefill, self._fleet.prefill))
        replaceable = [engine for engine, pool in pools if engine and candidates(pool, {engine, *self._failed})]
        retry, self._may_retry_decode_error = self._may_retry_decode_error, False
        self._failed.update(replaceable)
        return retry and bool(replaceable)

    async def _attempt(self, decode: EngineInstance) -> None:
        params, self._prefill = None, None
        if self._request.suits_a_handoff:
            await self._fleet.usable(self._fleet.prefill, self._failed)
            if prefillers := self._fleet.partners(decode, self._failed):
                prefill, tokens = choose_prefill(prefillers, self._request.prompt())
                if prefill.url != decode.url:
                    self._prefill = prefill
                    return await self._hand_off(prefill, tokens, decode)
            else:
                why = self._why_no_prefill or self._fleet.why_no_partner(decode)
                if decode.why_no_prefill:
                    raise ErrorReply.saying(503, f"No prefill engine is available ({why}).")
                params = no_prefill_params(why)
        await _start_upstream(
            decode, self._request.samples, self._relay.forward(decode, self._decode_body(decode, params))
        )

    def _decode_body(self, decode: EngineInstance, params: dict[str, Any] | None) -> bytes:
        """Tells D whether a cut answer would be completed, and asks for the token ids that a stream needs for that."""
        request, relay = self._request, self._relay
        more = {}
        can_detect_a_cut = request.route != RESPONSES and not relay.stops_at_recomputed
        if params and decode.info and decode.info.scheduler == "recompute" and can_detect_a_cut:
            if request.is_on("stream") and relay.response is None:
                relay.transcript = Transcript(request, decode.info) if can_continue(request, decode.info) else None
            if relay.transcript or not request.is_on("stream"):
                params = {**params, RESUBMITS: True}
        if relay.transcript:
            more["return_token_ids"] = True
        return request.decode_body(_seal_if_needed(decode, params), **more)

    async def _hand_off(self, prefill: EngineInstance, tokens: int, decode: EngineInstance) -> None:
        for engine in (prefill, decode):
            try:
                await self._callback.listen_for(engine)
            except EngineLost as cause:
                raise UpstreamFailed(engine, cause) from cause
        transfer = Transfer(prefill, decode, self._request.samples)
        invitation = self._callback.invitation(transfer, prefill)
        prefill_body = self._request.prefill_body(_seal_if_needed(prefill, prefill_params(invitation)))

        async def forward_to_decode() -> None:
            await asyncio.sleep(0)  # P's request is written first, because the first token waits for the prefill.
            body = self._decode_body(decode, decode_params(self._callback.invitation(transfer, decode)))
            await self._relay.forward(decode, body, cached_tokens)

        async def cached_tokens() -> int | None:
            """D counts what it received as cached, but the client should see P's hits."""
            if not transfer.paired:
                return None
            await asyncio.wait([prefill_request], timeout=PREFILL_REPLY_SECONDS)
            return cached_tokens_of(prefill_request.result()) if _succeeded(prefill_request) else 0

        self._callback.open(transfer)
        prefill_request = _start_upstream(prefill, tokens, self._relay.fetch(prefill, prefill_body))
        decode_request = _start_upstream(decode, self._request.samples, forward_to_decode())
        try:
            await asyncio.wait([prefill_request, decode_request], return_when=asyncio.FIRST_COMPLETED)
            if prefill_request.done():
                if not self._relay.has_answered:
                    await prefill_request  # Once D has answered, P's failure no longer matters.
                transfer.prefill_ended()
            await decode_request
        except UpstreamFailed as failure:
            if isinstance(failure.cause, ErrorReply):  # vLLM's validation errors can quote the whole request.
                failure.cause.hide(transfer.id)
            raise
        finally:
            if not _succeeded(decode_request):
                prefill_request.cancel()
            elif not prefill_request.done():  # Its reply is probably on the way, and cancelling costs the connection.
                asyncio.get_running_loop().call_later(PREFILL_REPLY_SECONDS, prefill_request.cancel)
            decode_request.cancel()
            self._callback.close(transfer)
        if not transfer.paired:
            _warn_of_no_pairing(transfer)


def _seal_if_needed(engine: EngineInstance, params: dict[str, Any] | None) -> dict[str, Any] | None:
    """Nests the parameters where only our connector looks, if the engine may be running another."""
    return {SEALED: params} if params and engine.hides_connector else params


def _start_upstream(engine: EngineInstance, load: int, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Runs `work`, a request to `engine`, as a task whose failure names that engine.

    `load` counts against the engine from now, so that a burst of requests spreads out, until the task ends in any way.
    """

    async def run() -> T:
        try:
            return await work
        except (EngineLost, ErrorReply) as cause:
            raise UpstreamFailed(engine, cause) from cause

    def finished(task: asyncio.Task[T]) -> None:
        engine.load -= load
        work.close()  # A task that is cancelled before it starts never awaits it.
        _succeeded(task)  # Retrieves the exception, or asyncio would log it for a task that nobody awaits.

    engine.load += load
    task = asyncio.create_task(run())
    task.add_done_callback(finished)
    return task


def _succeeded(task: asyncio.Task[Any]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


def _no_decode_engine(fleet: Fleet) -> ErrorReply:
    troubles = "; ".join(f"{engine.address}: {engine.trouble or engine.why_no_prefill}" for engine in fleet.decode)
    was_tried = any(engine.health is Health.CLOSED for engine in fleet.decode)
    return ErrorReply.saying(502 if was_tried else 503, f"No decode engine can serve this request ({troubles}).")


def _warn_of_no_pairing(transfer: Transfer) -> None:
    absent = [str(engine) for role, engine in transfer.engines.items() if not transfer.has_registered(role)]
    cause = "the engines made different prompts; compare their tokenizers, chat templates and, for media, model paths"
    if absent:
        remedy = "check --kv-transfer-config there, --callback-host here, and that ASCEND_KV_SECRET is the same"
        cause = f"{' and '.join(absent)} never called back; {remedy}"
    logger.warning("Transfer %s moved no KV: %s", transfer.id, cause)
