"""P's side of vLLM's scheduler: turns its steps into offers and chunks, and holds the blocks."""

from __future__ import annotations

import secrets
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
from vllm.v1.request import RequestStatus

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.connectors.admission.block_ledger import Pins
from vllm_ascend_kv.connectors.handoff.context import SchedulerContext
from vllm_ascend_kv.connectors.handoff.metadata import HandoffMetadata
from vllm_ascend_kv.handoff.announcer import PrefillChunk
from vllm_ascend_kv.handoff.messages import BlockTable, OfferKey
from vllm_ascend_kv.handoff.offers import OfferBook, OpenOffer
from vllm_ascend_kv.identity.prompts import prompt_digest, scope_of
from vllm_ascend_kv.memory.layout import NULL_BLOCK
from vllm_ascend_kv.metrics import Failure
from vllm_ascend_kv.rendezvous.params import TransferParams
from vllm_ascend_kv.rendezvous.tickets import Pairing

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


@dataclass
class _Prefill:
    """One request on offer. Its blocks stay pinned until the offer closes, which may be after the request ends."""

    request: Request
    offer: OpenOffer
    tokens: int  # What D can claim: the prompt less its last token.
    blocks: list[list[int]] = field(default_factory=list)
    scheduled: int = 0  # How many of `tokens` the chunks so far cover.
    cached_tokens: int | None = None  # P's own cache hit, when the request first ran.
    pins: Pins = field(default_factory=list)
    is_pinned: bool = False  # The last chunk is scheduled, and a preemption can no longer take the blocks.


class PrefillSide:
    """The requests whose KV this engine offers to a decode engine.

    1. `add` opens an offer, and sends its ticket to our proxy or greets D, if the request names either.
    2. `build` turns each step into chunks for the workers to announce. D hears of the offer once the ledger is sure
       that the prefill can finish. A preemption before the last chunk withdraws it until the request runs again.
    3. The blocks are pinned with the last chunk, or else when the request ends.
    4. `finished` holds the pins for D, and returns the ticket if D is to get it through the reply.
    5. The offer closes when D releases it or its lease ends, and the next `build` unpins the blocks.

    The scheduler's thread calls the public methods, under the context's lock. The callbacks of `_register` run on a
    callback thread, and take the lock themselves. The control channel's thread uses only `book`, under the lock.
    """

    def __init__(self, context: SchedulerContext) -> None:
        self._context, self._ledger = context, context.admission.ledger
        self.book = OfferBook(context.protocol, context.fingerprint)
        self._prefills: dict[str, _Prefill] = {}  # By request, until that ends or the offer closes.
        self._running: dict[str, _Prefill] = {}  # Scheduled but not to the end.
        # The pins of finished requests. By offer, since a client may use the request's id again.
        self._held: dict[str, Pins] = {}
        self._by_offer: dict[str, _Prefill] = {}  # The values of `_prefills`, by offer.
        self._held_blocks = 0
        self._held_at = 0.0  # When a finished request last joined `_held`.

    @property
    def holds_finished_blocks(self) -> bool:
        return bool(self._held)

    def offers(self, request: Request) -> bool:
        return request.request_id in self._prefills

    def expects_release(self) -> bool:
        """D normally releases an offer within moments. After a heartbeat, waiting for it is worse than preempting."""
        return bool(self._held) and time.monotonic() < self._held_at + self._context.protocol.timing.heartbeat

    def add(self, request: Request, params: TransferParams) -> None:
        context = self._context
        digest = prompt_digest(request)
        tokens = request.num_prompt_tokens - 1
        recurrent = any(group.recurrent for group in context.groups)
        if recurrent and compat.ends_in_media(request):
            raise ValueError("recurrent state cannot be handed off for a prompt that ends in an image or other media")
        if recurrent and compat.skips_external_kv(request):
            raise ValueError("recurrent state cannot be handed off for a request that scores its prompt")
        claims = 1
        hello_to = None  # The decode engine to send HELLO to.
        if params.invitation:
            key = OfferKey(params.invitation.transfer, digest)
            claims = params.invitation.claims
        elif params.tickets:
            ours = (t for t in params.tickets if t.digest == digest and not self.book.has(OfferKey(t.transfer, digest)))
            if (ticket := next(ours, None)) is None:
                return
            key = OfferKey(ticket.transfer, digest)
            hello_to = context.params_parser.peer_of(ticket)
        else:
            key = OfferKey(secrets.token_hex(16), digest)
        is_reused = self.book.get(request.request_id) is not None  # By a client that chooses its ids.
        name = f"{request.request_id}-{secrets.token_hex(4)}" if is_reused else request.request_id
        offer = self.book.add(name, key, claims, time.monotonic(), hello_to)
        if offer is None:
            raise ValueError("too many offers are open")
        offer.is_shared = not params.invitation and not params.tickets  # Its ticket goes back with P's reply.
        prefill = _Prefill(request, offer, tokens)
        self._prefills[request.request_id] = self._by_offer[offer.id] = prefill
        if tokens and recurrent:
            compat.drop_last_prompt_token(request)
        if params.invitation:
            # Our proxy leaves the client's limit in the request where that limit decides how the prompt is truncated.
            request.max_tokens = 1
            self._register(params.invitation.callback, offer)

    def _register(self, url: str, offer: OpenOffer) -> None:
        """Send the offer's ticket to our proxy, which replies how many claims to expect."""

        def expect(claims: int | None = None) -> None:
            with self._context.lock:
                if self.book.get(offer.name) is offer:
                    self.book.expect(offer.name, time.monotonic(), claims)

        def paired(outcome: Pairing | Failure) -> None:
            # After a failure D may have our address all the same, so claims that have come are kept.
            expect(outcome.claims if isinstance(outcome, Pairing) else 0)

        self._context.callbacks.register(url, "prefill", self._context.ticket(offer.key), paired, expect)

    def give_up_outdated(self) -> None:
        """End the offers whose remaining tokens would be computed with another adapter than their digest names."""
        for prefill in self._prefills.values():
            if scope_of(prefill.request).is_outdated:
                self.book.finish(prefill.offer.name, None, time.monotonic())

    def allocated(self, request: Request) -> None:
        if (prefill := self._prefills.get(request.request_id)) and not prefill.is_pinned:
            self._ledger.begin_prefill(request)

    def build(self, output: SchedulerOutput, step: HandoffMetadata) -> None:
        for offer in self.book.take_closed():
            step.closed_offers.append(offer.id)
            if offer.id in self._held:
                self._ledger.unpin(self._held.pop(offer.id))
                self._count_held(-len(offer.held or ()))
            elif prefill := self._by_offer.get(offer.id):
                self._forget(prefill)
        if not self._prefills:
            return
        for prefill in self._prefills.values():
            # Not `preempted_req_ids`: on vLLM 0.23 it leaves out the requests that a cache reset preempts.
            while prefill.offer.attempt < prefill.request.num_preemptions and not prefill.is_pinned:
                self.book.withdraw(prefill.offer.name)
                self._unschedule(prefill)
        for request_id in self._context.admission.spoiled:
            if prefill := self._prefills.get(request_id):
                self.book.finish(prefill.offer.name, None, time.monotonic())
                self._forget(prefill)
        for scheduled in compat.scheduled_requests(output):
            prefill = self._prefills.get(scheduled.request_id)
            if prefill and not prefill.is_pinned and (scheduled.admitted or prefill.scheduled < prefill.tokens):
                step.chunks.append(self._chunk(prefill, scheduled))
        self._promise_what_will_finish(output)

    def _chunk(self, prefill: _Prefill, scheduled: compat.ScheduledRequest) -> PrefillChunk:
        """Add the step's new blocks to the prefill's table, and describe what D can read once the step has run."""
        if scheduled.admitted:
            prefill.blocks = [[] for _ in self._context.groups]
            self._running[scheduled.request_id] = prefill
            self._ledger.begin_prefill(prefill.request)
            if prefill.cached_tokens is None:
                prefill.cached_tokens = scheduled.start
        groups = self._context.groups
        may_step_back = any(group.loses_a_block_at(prefill.tokens) for group in groups)  # See `Admission.loadable`.
        for group, table, new in zip(groups, prefill.blocks, scheduled.blocks or (), strict=False):
            needed = group.needed_blocks(prefill.tokens)
            if may_step_back and group.reach is not None:
                needed = range(group.needed_blocks(prefill.tokens - 1).start, needed.stop)
            kept = [block if position in needed else NULL_BLOCK for position, block in enumerate(new, len(table))]
            table += kept
            if group.reach is not None:  # vLLM frees a window's blocks unannounced as it moves on.
                prefill.pins += self._ledger.pin(kept)
        # The last block is announced only after its last write, or the option `verify` could see it change.
        is_last_chunk = scheduled.stop >= prefill.request.num_prompt_tokens
        prefill.scheduled = prefill.tokens if is_last_chunk else min(scheduled.stop, prefill.tokens - 1)
        if is_last_chunk and prefill.request.max_tokens == 1:  # A longer request needs its blocks back if preempted.
            self._pin(prefill)
        offer = prefill.offer
        table_now = BlockTable(prefill.scheduled, [list(table) for table in prefill.blocks])
        return PrefillChunk(offer.key.transfer, offer.id, offer.attempt, table_now)

    def _pin(self, prefill: _Prefill) -> None:
        if not prefill.is_pinned:
            window_pins = prefill.pins
            prefill.pins = self._ledger.pin(block for table in prefill.blocks for block in table)
            prefill.is_pinned = True
            self._ledger.unpin(window_pins)

    def _promise_what_will_finish(self, output: SchedulerOutput) -> None:
        """D takes blocks once it gets an offer, so it gets offers only for prefills that cannot run out of blocks."""
        for request_id, prefill in list(self._running.items()):
            if prefill.is_pinned:
                del self._running[request_id]
                self._ledger.end_prefill(request_id)
                self.book.promise(prefill.offer.name)
        if self._running and self._ledger.promise(self._running, output):
            for prefill in self._running.values():
                self.book.promise(prefill.offer.name)

    def finished(self, request: Request) -> dict[str, Any] | None:
        if not (prefill := self._prefills.get(request.request_id)):
            return None
        cut_short = request.status in (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)
        was_withdrawn = not prefill.is_pinned and prefill.offer.attempt < request.num_preemptions
        blocks = None
        if not cut_short and not was_withdrawn and prefill.blocks and prefill.scheduled >= prefill.tokens:
            self._pin(prefill)
            self.book.promise(prefill.offer.name)
            blocks = [pin.block_id for pin in prefill.pins]
        if is_held := self.book.finish(prefill.offer.name, blocks, time.monotonic()):
            self._held[prefill.offer.id] = prefill.pins
            self._held_at = time.monotonic()
            prefill.pins = []
            self._count_held(len(blocks or ()))
        self._forget(prefill)
        if not is_held or not prefill.offer.is_shared:
            return None
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "ticket": msgspec.to_builtins(self._context.ticket(prefill.offer.key)),
            "remote_prefill_cached_tokens": prefill.cached_tokens,  # vLLM 0.35 shows this in D's usage.
        }

    def _unschedule(self, prefill: _Prefill) -> None:
        self._running.pop(prefill.request.request_id, None)
        self._ledger.end_prefill(prefill.request.request_id)
        self._ledger.unpin(prefill.pins)
        prefill.pins, prefill.blocks = [], []
        prefill.scheduled = 0

    def _forget(self, prefill: _Prefill) -> None:
        self._unschedule(prefill)
        del self._prefills[prefill.request.request_id], self._by_offer[prefill.offer.id]

    def _count_held(self, change: int) -> None:
        self._held_blocks += change
        self._context.protocol.recorder.record("held_blocks", self._held_blocks)
