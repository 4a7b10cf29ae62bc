"""D's side of vLLM's scheduler: claims a request's KV, and orders its load once vLLM has given it blocks."""

from __future__ import annotations

import secrets
import time
from typing import TYPE_CHECKING

import msgspec
from vllm.v1.request import RequestStatus

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.connectors.admission.parking import WaitWhile
from vllm_ascend_kv.connectors.admission.review import MISS, WAIT, Match, blocks_between
from vllm_ascend_kv.connectors.handoff.context import SchedulerContext
from vllm_ascend_kv.connectors.handoff.metadata import HandoffMetadata
from vllm_ascend_kv.connectors.requests import api_request_id
from vllm_ascend_kv.handoff.claims import ClaimBook, ClaimStage, OpenClaim
from vllm_ascend_kv.handoff.load import LoadOrder
from vllm_ascend_kv.handoff.messages import OfferKey
from vllm_ascend_kv.identity.prompts import lacks_media, prompt_digest
from vllm_ascend_kv.metrics import Failure
from vllm_ascend_kv.rendezvous.params import TransferParams
from vllm_ascend_kv.rendezvous.tickets import Invitation, Pairing, Setback, Ticket

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.request import Request


# Our proxy watches P's health itself, so while it says to wait, P is only slow.
PROXY_PATIENCE_FACTOR = 30
MAX_SETBACK_CHARACTERS = 500
# What our proxy is told where the claim has no failure of its own.
_LOAD_FAILED = Failure("load_failed", "the log of D's workers says why")
_NOT_LOADED = {
    ClaimStage.MISSED: Failure("missed", "P had no offer for this prompt"),
    ClaimStage.DECLINED: Failure("declined", "D was full of KV for its own peers"),
}


class DecodeSide:
    """The requests for which this engine wants KV from a prefill engine.

    1. `add` opens a claim, and learns P's address from the request's ticket, from our proxy or through a metaserver.
    2. `match` makes the request wait, without blocks, until P offers the KV or the claim fails.
    3. `allocated` turns the offer into a `LoadOrder`, which `build` sends to the workers.
    4. `received` releases the claim when the workers have ended the load, so that P can free its blocks.
    5. `finished` cancels whatever is left.

    The scheduler's thread calls the public methods, under the context's lock. `_paired` runs on a callback thread, and
    takes the lock itself. The control channel's thread uses only `book`, under the lock.
    """

    def __init__(self, context: SchedulerContext, recompute_failures: bool, vllm_config: VllmConfig) -> None:
        self._context, self._recompute_failures = context, recompute_failures
        self.book = ClaimBook(context.protocol, context.fingerprint)
        self._local_hits: dict[str, int] = {}  # By request, from its match until its allocation.
        self._loads: dict[str, tuple[Request, int]] = {}  # Each unreported load's request and end token.
        self._invitations: dict[str, Invitation] = {}  # By request, until it ends or our proxy is told of a setback.
        self._step = HandoffMetadata()
        # With prefix caching and plain attention, a prompt that one of `n` samples loads is a local hit for the others.
        is_plain = not any(group.recurrent or group.reach is not None for group in context.groups)
        self._shares_prompts = vllm_config.cache_config.enable_prefix_caching and is_plain
        self._first_samples: dict[OfferKey, Request] = {}  # Each loads a prompt for its other samples too.
        self._first_sample_keys: dict[str, OfferKey] = {}

    @property
    def is_loading(self) -> bool:
        return bool(self._loads)

    def add(self, request: Request, params: TransferParams) -> None:
        context = self._context
        now = time.monotonic()
        digest = prompt_digest(request)
        wait = context.protocol.timing.offer
        # vLLM submits a stand-in, and aborts it at once, for a request that its API layer has rejected.
        is_stand_in = request.abort_immediately
        if params.prefill_failed:
            claim = self.book.add(request.request_id, OfferKey("none", digest), now, wait)
            self.book.not_found(claim, Failure("no_prefill", params.prefill_failed))
        elif params.tickets:
            ticket = params.tickets[0]
            claim = self.book.add(request.request_id, OfferKey(ticket.transfer, ticket.digest), now, wait)
            is_lacking = lacks_media(digest, ticket.digest)
            # A request that will never load still contacts P, so that its release frees P's blocks.
            contacts_p = is_stand_in or is_lacking or ticket.digest == digest
            self._take_ticket(claim, ticket if contacts_p else None)
            if is_lacking and not is_stand_in:  # The media's placeholders would be computed as text.
                reason = "P's prompt has images or other media that this request lacks"
                context.admission.refuse(request, "incompatible", reason, context.protocol.recorder)
                self.book.release(request.request_id)
        elif is_stand_in:
            return
        elif params.invitation:
            key = OfferKey(params.invitation.transfer, digest)
            claim = self.book.add(request.request_id, key, now, wait * PROXY_PATIENCE_FACTOR)
            self._invitations[request.request_id] = params.invitation
            context.callbacks.register(
                params.invitation.callback, "decode", context.ticket(key), lambda outcome: self._paired(claim, outcome)
            )
        elif params.metaserver:
            claim = self.book.add(
                request.request_id, OfferKey(secrets.token_hex(16), digest), now, wait, expects_hello=True
            )
            for_p = {
                "request_id": api_request_id(request),
                "do_remote_decode": True,
                "do_remote_prefill": False,
                "ticket": msgspec.to_builtins(context.ticket(claim.key)),
            }
            context.callbacks.ask_metaserver(
                params.metaserver, for_p, lambda why: self._paired(claim, why or Pairing())
            )

    def _paired(self, claim: OpenClaim, outcome: Pairing | Failure) -> None:
        """The proxy or the metaserver has replied, or the call to it has failed."""
        with self._context.lock:
            if isinstance(outcome, Failure):
                self.book.not_found(claim, outcome)
            else:
                self._take_ticket(claim, outcome.ticket)

    def _take_ticket(self, claim: OpenClaim, ticket: Ticket | None) -> None:
        if ticket is None:
            self.book.not_found(claim, None)
            return
        try:
            self.book.found(claim, self._context.params_parser.peer_of(ticket), time.monotonic())
        except ValueError as error:
            self.book.not_found(claim, Failure("bad_message", str(error)))

    def match(self, request: Request, local_hit: int) -> Match:
        # Never the last token: vLLM would step back one, perhaps into a window block that it never allocated.
        missing = self._context.admission.loadable(request.num_prompt_tokens - 1) - local_hit
        claim = self.book.get(request.request_id)
        if claim is None or missing <= 0 or compat.skips_external_kv(request):
            return MISS
        stage = claim.stage
        if stage in (ClaimStage.SEEKING, ClaimStage.WAITING):
            return WaitWhile(lambda: claim.stage is stage)
        if stage is ClaimStage.OFFERED and self._is_worth_sharing(missing):
            first = self._first_samples.get(claim.key)
            if first is not None and first.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                return WAIT
        if stage is ClaimStage.OFFERED or (stage is ClaimStage.FAILED and not self._recompute_failures):
            self._local_hits[request.request_id] = local_hit
            # vLLM can fail a request only through a load, so a failed claim loads one token and reports an error.
            return Match(missing if stage is ClaimStage.OFFERED else 1, True)
        return MISS

    def _is_worth_sharing(self, tokens: int) -> bool:
        """Whether other samples gain by waiting. Their local hit lacks the partial block, and with drafts one more."""
        return self._shares_prompts and tokens >= 2 * max(group.block_size for group in self._context.groups)

    def allocated(self, request: Request, blocks: KVCacheBlocks, external_tokens: int) -> None:
        request_id = request.request_id
        start = self._local_hits.pop(request_id, None)
        claim = self.book.get(request_id)
        self._report_setback(request_id)
        if not external_tokens or start is None or claim is None:
            self.book.release(request_id)
            return
        tables = blocks.get_block_ids()
        stop = start + external_tokens
        self._loads[request_id] = request, stop
        targets = blocks_between(self._context.groups, tables, start, stop)
        # P has recurrent state for one position only, so a load that vLLM has shortened must fail. An offer that P has
        # withdrawn (WAITING) can still be loaded: the workers wait for its return.
        is_cut_short = stop < request.num_prompt_tokens - 1 and any(group.recurrent for group in self._context.groups)
        if is_cut_short or claim.producer is None or claim.stage not in (ClaimStage.OFFERED, ClaimStage.WAITING):
            self._step.failed_requests[request_id] = targets
            self.book.release(request_id)
            return
        self.book.begin_load(claim, targets)
        if self._is_worth_sharing(external_tokens):
            self._first_samples[claim.key] = request
            self._first_sample_keys[request_id] = claim.key
        self._step.orders.append(
            LoadOrder(
                request_id,
                claim.key,
                claim.id,
                claim.producer,
                claim.offer,
                claim.attempt,
                start,
                stop,
                tables,
                targets,
            )
        )

    def build(self) -> HandoffMetadata:
        step, self._step = self._step, HandoffMetadata()
        return step

    def received(self, request_ids: set[str]) -> None:
        for request_id in request_ids:
            if load := self._loads.pop(request_id, None):
                request, stop = load
                self._report_setback(request_id, load_failed=request.num_computed_tokens < stop)
                compat.restart_if_load_failed(request, stop)
            if (claim := self.book.get(request_id)) and claim.stage is ClaimStage.LOADING:
                self.book.release(request_id)

    def _report_setback(self, request_id: str, load_failed: bool = False) -> None:
        """If the hand-off has failed, tell our proxy why, once. vLLM gives it no reason, or recomputes in silence."""
        claim = self.book.get(request_id)
        failure = claim and (claim.failure or _NOT_LOADED.get(claim.stage))
        failure = failure or (_LOAD_FAILED if load_failed else None)
        if failure and (invitation := self._invitations.pop(request_id, None)):
            setback = Setback(invitation.transfer, failure.cause, failure.detail[:MAX_SETBACK_CHARACTERS])
            self._context.callbacks.report(invitation.callback, setback.signed(self._context.trust))

    def finished(self, request: Request) -> None:
        is_error = request.status == RequestStatus.FINISHED_ERROR
        self._report_setback(request.request_id, load_failed=is_error and request.request_id in self._loads)
        self._invitations.pop(request.request_id, None)
        if (claim := self.book.get(request.request_id)) and claim.blocks:
            self._step.cancelled_claims.append(claim.id)
        self.book.release(request.request_id)
        self._local_hits.pop(request.request_id, None)
        self._loads.pop(request.request_id, None)
        if (key := self._first_sample_keys.pop(request.request_id, None)) and self._first_samples.get(key) is request:
            del self._first_samples[key]
