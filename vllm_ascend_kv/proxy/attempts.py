"""Serves one client request, and tries again on other engines when one fails.

1. Choose a D, and a P whose KV it can use. A request that does not suit a hand-off goes to one engine alone. With no
   P left, D is told so and its `kv_load_failure_policy` decides, unless it cannot prefill at all.
2. Run the `Handoff`, or send the request to the one engine.

    An attempt ends with                                    Then
    D's whole answer                                        done; the engines that failed the request get the blame
    a 4xx from either engine                                the client gets it
    a 5xx, an abort or a lost engine, before D's answer     step 1 without that engine (`_plan_another_attempt`)
    D's failure, after its answer has begun                 the client gets the error
    a cut by vllm-ascend's recompute scheduler              step 1, for all or the rest of the answer (`_resubmit`)
"""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

from vllm_ascend_kv.proxy import routes
from vllm_ascend_kv.proxy.callback import CallbackServer
from vllm_ascend_kv.proxy.continuation import Transcript, can_continue
from vllm_ascend_kv.proxy.engines import EngineInstance, Health
from vllm_ascend_kv.proxy.errors import Aborted, CutShort, EngineLost, ErrorReply
from vllm_ascend_kv.proxy.fleet import Fleet
from vllm_ascend_kv.proxy.handoff import Handoff
from vllm_ascend_kv.proxy.metrics import ProxyMetrics
from vllm_ascend_kv.proxy.prefixes import Conversations, Prompt
from vllm_ascend_kv.proxy.relay import Relay
from vllm_ascend_kv.proxy.requests import ClientRequest
from vllm_ascend_kv.proxy.routing import choose_decode, choose_prefill, preferring
from vllm_ascend_kv.proxy.upstream import UpstreamFailed, start_upstream
from vllm_ascend_kv.rendezvous.tickets import RESUBMITS, no_prefill_params

logger = logging.getLogger(__name__)

# The request itself may be what fails or crashes an engine, so it is not tried everywhere.
MAX_DECODE_ERRORS = 3
MAX_CRASHES = 3  # In each role.
MAX_FRUITLESS_CUTS = 8  # How often D may cut an answer short without the client getting any further.


@dataclass(frozen=True)
class Shared:
    """What all requests share."""

    fleet: Fleet
    callback: CallbackServer
    metrics: ProxyMetrics
    conversations: Conversations | None  # None if D is chosen by its load alone.
    local_prefill_tokens: int


async def ask_for_stored_response(fleet: Fleet, relay: Relay, body: bytes | None) -> None:
    """Relays the first answer that is not a 404: only the engine that made a response has it, draining or not."""
    await fleet.recheck("decode")
    engines = [e for e in fleet.engines if e.health is Health.UP and (e.role == "decode" or fleet.has_pure_decoders)]
    error = None
    for engine in sorted(engines, key=lambda engine: engine.role):
        if engine not in fleet.engines:  # It has left meanwhile.
            continue
        relay.begin_attempt(engine)
        try:
            with fleet.using(engine):
                return await start_upstream(engine, 1, relay.forward(engine, body))
        except UpstreamFailed as failure:
            error = failure.reply()
            if relay.response is not None or (isinstance(failure.cause, ErrorReply) and error.status != 404):
                break
    raise error or _no_decode_engine(fleet)


class RequestAttempts:
    """The attempts at one client request, and the engines that have failed it so far."""

    def __init__(self, shared: Shared, relay: Relay, request: ClientRequest) -> None:
        self._shared, self._fleet = shared, shared.fleet
        self._relay = relay
        self._request = request
        self._prompt = Prompt(request.prompt())
        conversations = shared.conversations if len(self._fleet.members("decode")) > 1 else None
        self._conversation = conversations.name(self._prompt) if conversations else None
        self._excluded: set[EngineInstance] = set()  # Never tried again.
        self._suspects: dict[EngineInstance, str] = {}  # Tried again only for lack of others. Each has its failure.
        self._hung_up_once: set[EngineInstance] = set()
        self._harmed: set[EngineInstance] = set()  # Those that this request may have crashed.
        self._why_no_prefill = ""
        self._decode_errors = 0
        self._fruitless_cuts = 0
        self._begun_by: EngineInstance | None = None  # The D whose stream is being continued.
        stop = request.field("stop")
        relay.stops_at_recomputed = stop == "recomputed" or (isinstance(stop, list) and "recomputed" in stop)

    async def run(self) -> None:
        """Leaves the answer in the relay, or raises `ErrorReply`."""
        error = None
        while decode := await self._choose_decode():
            with self._fleet.using(decode):
                try:
                    return await self._attempt(decode)
                except CutShort:
                    await self._resubmit(decode)
                except UpstreamFailed as failure:
                    error = failure.reply()
                    if error.status < 500:
                        break
                    logger.warning("Request %r: %r", self._relay.request_id, str(failure))
                    if not self._plan_another_attempt(failure) or self._relay.has_answered:
                        break
        raise error or _no_decode_engine(self._fleet)

    # Choosing engines.

    async def _choose_decode(self) -> EngineInstance | None:
        """The engine that is to write the answer."""
        fleet, request, excluded = self._fleet, self._request, self._excluded
        await fleet.recheck("decode", excluded)
        if request.suits_a_handoff or fleet.has_pure_decoders:
            await fleet.recheck("prefill", excluded)
        engines = fleet.up("decode", excluded)
        if self._begun_by:  # Other weights must not finish an answer.
            engines = [engine for engine in engines if not engine.mismatch(self._begun_by)]
        if request.suits_a_handoff:
            engines = preferring(engines, partial(fleet.partners, excluded=excluded))
        elif request.runs_the_model and fleet.has_pure_decoders:
            engines = [engine for engine in engines if not engine.why_no_prefill] or fleet.up("prefill", excluded)
        engines = self._soundest(engines)
        if request.suits_a_handoff:
            engines = preferring(engines, lambda d: any(not p.is_doubtful for p in fleet.partners(d, excluded)))
        return choose_decode(engines, self._prompt, self._conversation) if engines else None

    def _soundest(self, engines: list[EngineInstance]) -> list[EngineInstance]:
        return preferring(engines, lambda engine: engine not in self._suspects, lambda engine: not engine.is_doubtful)

    def _is_cheap_for(self, decode: EngineInstance) -> bool:
        """Whether so little of the prompt is new to D that it had better compute that itself."""
        limit = self._shared.local_prefill_tokens
        if not limit or decode.why_no_prefill or self._begun_by:
            return False
        known = decode.prompts.known_bytes(self._prompt, decode.cache_tokens)
        return self._prompt.tokens_after(known) <= limit and not self._request.has_media(self._prompt.data[known:])

    # One attempt.

    async def _attempt(self, decode: EngineInstance) -> None:
        prefill, work, prompt_tokens, why_no_prefill = None, 0, 0, ""
        if self._request.suits_a_handoff and not self._is_cheap_for(decode):
            if partners := self._soundest(self._fleet.partners(decode, self._excluded)):
                prefill, work = choose_prefill(partners, self._prompt)
            else:
                why_no_prefill = self._why_no_prefill or self._fleet.why_no_partner(decode)
        if prefill and prefill.url == decode.url:
            prefill = None
        self._relay.begin_attempt(decode, prefill)
        outcome = "cancelled"
        try:
            if prefill:
                handoff = Handoff(self._shared.callback, self._relay, self._request, prefill, decode)
                with self._fleet.using(prefill):  # To the end, since D may read P's KV long after P has answered.
                    outcome = await handoff.run(work, partial(self._decode_body, decode))
                prompt_tokens = handoff.prefill_usage().total
            elif why_no_prefill:
                outcome = "no_prefill"
                await self._forward_without_prefill(decode, why_no_prefill)
            else:
                await self._forward(decode, None)
                outcome = "local"
        except (UpstreamFailed, CutShort, ErrorReply) as failure:
            is_refusal = isinstance(failure, UpstreamFailed) and failure.reply().status < 500
            outcome = "refused" if is_refusal else "no_prefill" if why_no_prefill else "failed"
            raise
        finally:
            if self._request.route in routes.HANDED_OFF:
                self._relay.outcome = outcome
                self._shared.metrics.handoffs.labels(outcome).inc()
        if outcome != "local":
            self._shared.metrics.count_prompt(prompt_tokens or self._prompt.tokens_after(0), outcome != "paired")
        decode.prompts.add(self._prompt)
        self._settle_blame(decode, prefill)

    async def _forward(self, decode: EngineInstance, params: dict[str, Any] | None) -> None:
        body = self._decode_body(decode, params)
        await start_upstream(decode, self._request.samples, self._relay.forward(decode, body))

    async def _forward_without_prefill(self, decode: EngineInstance, why: str) -> None:
        error = ErrorReply.saying(503, f"No prefill engine is available ({why}).")
        if decode.why_no_prefill:
            raise error
        try:
            await self._forward(decode, no_prefill_params(why))
        except UpstreamFailed as failure:
            if failure.may_be_a_failed_load and not self._relay.has_answered:
                failure.cause = error  # D's policy is to fail.
            raise

    def _decode_body(self, decode: EngineInstance, params: dict[str, Any] | None) -> bytes:
        """Tells D whether a cut answer would be completed, and asks for the token ids that a stream needs for that."""
        request, relay = self._request, self._relay
        more = {}
        can_detect_a_cut = request.route in routes.WITH_CHOICES and not relay.stops_at_recomputed
        if params and decode.info and decode.info.scheduler == "recompute" and can_detect_a_cut:
            if request.is_on("stream") and relay.response is None:
                relay.transcript = Transcript(request, decode.info) if can_continue(request, decode.info) else None
            if relay.transcript or not request.is_on("stream"):
                params = {**params, RESUBMITS: True}
        if relay.transcript:
            more["return_token_ids"] = True
        return request.decode_body(decode.sealed_if_needed(params), **more)

    # After an attempt.

    def _plan_another_attempt(self, failure: UpstreamFailed) -> bool:
        """Notes which engines to avoid, and returns whether to try again."""
        engine, cause = failure.engine, failure.cause
        if isinstance(cause, Aborted):
            engine.note_fault("it aborts requests", conclusive=True)
        if failure.may_be_a_crash:
            self._harmed.add(engine)
            if sum(each.role == engine.role for each in self._harmed) >= MAX_CRASHES:
                return False
        if isinstance(cause, EngineLost) and cause.hung_up and engine not in self._hung_up_once:
            self._hung_up_once.add(engine)  # It may only have closed an idle connection.
            self._suspects[engine] = failure.summary
            return True
        self._suspects |= {suspect: failure.summary for suspect in (engine, failure.accomplice) if suspect}
        if engine.role == "prefill":
            self._why_no_prefill = str(failure)
        if engine.role == "prefill" or isinstance(cause, EngineLost):
            self._excluded.add(engine)
            return True
        self._decode_errors += 1
        others = self._fleet.up("decode", self._excluded)
        if failure.accomplice:
            others += self._fleet.partners(engine, self._excluded)
        return self._decode_errors < MAX_DECODE_ERRORS and any(other not in self._suspects for other in others)

    def _settle_blame(self, decode: EngineInstance, prefill: EngineInstance | None) -> None:
        """Only a request that others could serve counts against an engine, so no client can have engines ejected."""
        for engine, failure in self._suspects.items():
            if engine not in (decode, prefill) and (prefill or engine.role == "decode"):
                engine.note_fault(failure)
        for served in (decode, prefill):
            if served and self._request.runs_the_model:
                served.ejection.note_success()

    async def _resubmit(self, decode: EngineInstance) -> None:
        """Prepare the attempt after a cut: from the start if the client has seen nothing, else from its last token."""
        transcript = self._relay.transcript
        seen = self._relay.response is not None
        if seen and transcript and transcript.has_advanced:
            self._fruitless_cuts = 0
        else:
            self._fruitless_cuts += 1
        logger.warning("Request %r: %s ran out of blocks and of host memory", self._relay.request_id, decode)
        why = "the decode engine ran out of KV cache blocks, and had no room for this request in host memory"
        if self._fruitless_cuts > MAX_FRUITLESS_CUTS:
            raise ErrorReply.saying(503, f"The answer is incomplete: {why}, {self._fruitless_cuts} times.")
        self._conversation = None  # Its D is full.
        if not seen:
            self._relay.transcript = None
        elif transcript and (request := await transcript.continuation(partial(self._relay.fetch, decode))):
            self._request, self._prompt, self._begun_by = request, Prompt(request.prompt()), decode
            self._relay.continue_at(request.route)
        else:
            raise ErrorReply.saying(503, f"The answer is incomplete: {why}.")


def _no_decode_engine(fleet: Fleet) -> ErrorReply:
    engines = fleet.members("decode")
    troubles = "; ".join(f"{engine.address}: {engine.trouble or engine.why_no_prefill}" for engine in engines)
    status = 502 if any(engine.health is Health.CLOSED for engine in engines) else 503
    return ErrorReply.saying(status, f"No decode engine can serve this request ({troubles or 'none is listed'}).")
