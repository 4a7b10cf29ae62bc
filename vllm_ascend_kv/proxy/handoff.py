"""One attempt at a hand-off: the request goes to P and D at once, and D's answer to the client."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any, Literal

from vllm_ascend_kv.proxy import replies
from vllm_ascend_kv.proxy.callback import CallbackServer
from vllm_ascend_kv.proxy.engines import EngineInstance
from vllm_ascend_kv.proxy.errors import EngineLost, ErrorReply
from vllm_ascend_kv.proxy.pairing import Transfer
from vllm_ascend_kv.proxy.relay import Relay
from vllm_ascend_kv.proxy.requests import ClientRequest
from vllm_ascend_kv.proxy.upstream import UpstreamFailed, start_upstream, succeeded
from vllm_ascend_kv.proxy.usage import PromptUsage
from vllm_ascend_kv.rendezvous.tickets import REQUEST_ID, decode_params, prefill_params

logger = logging.getLogger(__name__)

PREFILL_REPLY_SECONDS = 5.0  # How long P's reply may trail D's.
SETBACK_SECONDS = 1.0  # How long D's word on why it failed may trail its error, as it comes from another process.


class Handoff:
    """Sends each engine an `Invitation` to register at the callback. P's answer serves only for its usage figures."""

    def __init__(
        self,
        callback: CallbackServer,
        relay: Relay,
        request: ClientRequest,
        prefill: EngineInstance,
        decode: EngineInstance,
    ) -> None:
        self._callback, self._relay, self._request = callback, relay, request
        self._prefill, self._decode = prefill, decode
        self._transfer = Transfer(prefill, decode, request.samples)
        self._prefill_request: asyncio.Task[bytes]

    async def run(
        self, tokens: int, decode_body: Callable[[dict[str, Any]], bytes]
    ) -> Literal["paired", "unpaired", "recomputed"]:
        """Returns the outcome, or raises `UpstreamFailed`. `tokens` is P's work."""
        transfer, prefill, decode = self._transfer, self._prefill, self._decode
        for engine in (prefill, decode):
            try:
                await self._callback.listen_for(engine)
            except EngineLost as cause:
                raise UpstreamFailed(engine, cause) from cause
        request_id = {REQUEST_ID: self._relay.request_id}
        params = prefill_params(self._callback.invitation(transfer, prefill)) | request_id
        prefill_body = self._request.prefill_body(prefill.sealed_if_needed(params))

        async def forward_to_decode() -> None:
            await asyncio.sleep(0)  # P's request is written first, because the first token waits for the prefill.
            body = decode_body(decode_params(self._callback.invitation(transfer, decode)) | request_id)
            await self._relay.forward(decode, body, self._usage_for_the_client)

        self._callback.open(transfer)
        self._prefill_request = prefill_request = start_upstream(
            prefill, tokens, self._relay.fetch(prefill, prefill_body)
        )
        decode_request = start_upstream(decode, self._request.samples, forward_to_decode())
        try:
            await asyncio.wait([prefill_request, decode_request], return_when=asyncio.FIRST_COMPLETED)
            if prefill_request.done():
                if not self._relay.has_answered:
                    await prefill_request  # Once D has answered, P's failure no longer matters.
                transfer.prefill_ended()
            await decode_request
        except UpstreamFailed as failure:
            await self._explain(failure)
            raise
        finally:
            if not succeeded(decode_request):
                prefill_request.cancel()
            elif not prefill_request.done():  # Its reply is probably on the way, and cancelling costs the connection.
                asyncio.get_running_loop().call_later(PREFILL_REPLY_SECONDS, prefill_request.cancel)
            decode_request.cancel()
            self._callback.close(transfer)
        if not transfer.paired:
            logger.warning("Request %r moved no KV: %s", self._relay.request_id, self._why_unpaired())
            return "unpaired"
        if transfer.setback:
            logger.warning(
                "Request %r was computed by the %s: %r", self._relay.request_id, decode, str(transfer.setback)
            )
            return "recomputed"
        return "paired"

    def prefill_usage(self) -> PromptUsage:
        """What P has reported, if it has answered yet."""
        return replies.usage_of(self._prefill_request.result()) if succeeded(self._prefill_request) else PromptUsage()

    async def _usage_for_the_client(self) -> PromptUsage | None:
        if not self._transfer.paired:
            return None
        if not self._prefill_request.done():
            await asyncio.wait([self._prefill_request], timeout=PREFILL_REPLY_SECONDS)
        return self.prefill_usage()

    async def _explain(self, failure: UpstreamFailed) -> None:
        """vLLM gives no reason for a failed load, so D's connector sends it to the callback."""
        transfer, decode = self._transfer, self._decode
        if isinstance(failure.cause, ErrorReply):
            failure.cause.hide(transfer.id)  # vLLM's validation errors can quote the whole request.
        if failure.may_be_a_failed_load and transfer.has_registered("decode") and not self._relay.has_answered:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(transfer.has_setback.wait(), SETBACK_SECONDS)
            if transfer.setback:
                reason = f"The {decode} got no KV from the {self._prefill} ({transfer.setback})."
                failure.cause = ErrorReply.saying(503, reason.replace(transfer.id, "hidden"))
                failure.accomplice = self._prefill

    def _why_unpaired(self) -> str:
        transfer = self._transfer
        if absent := [str(engine) for role, engine in transfer.engines.items() if not transfer.has_registered(role)]:
            remedy = "check --kv-transfer-config there, --callback-host here, and that ASCEND_KV_SECRET is the same"
            return f"{' and '.join(absent)} never called back; {remedy}"
        return (
            "the engines made different prompts; compare their tokenizers, chat templates and, for media, model paths"
        )
