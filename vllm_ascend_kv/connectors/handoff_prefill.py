"""P's side of vLLM's scheduler: turns its steps into offers and chunks, and holds the blocks."""

import secrets
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
from vllm.v1.request import RequestStatus

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.connectors.handoff_step import Step
from vllm_ascend_kv.connectors.prompts import prompt_digest
from vllm_ascend_kv.handoff.announcer import Chunk
from vllm_ascend_kv.handoff.context import Failure
from vllm_ascend_kv.handoff.doors import Leg
from vllm_ascend_kv.handoff.messages import Key, Table
from vllm_ascend_kv.handoff.offers import OfferBook, OpenOffer
from vllm_ascend_kv.handoff.tickets import Pairing
from vllm_ascend_kv.memory.layout import NULL_BLOCK

if TYPE_CHECKING:
    from vllm_ascend_kv.connectors.handoff_scheduler import Station


@dataclass
class _Prefill:
    request: Any
    offer: OpenOffer
    tokens: int  # What D can claim: the prompt less its last token.
    returns_ticket: bool
    blocks: list[list[int]] = field(default_factory=list)
    scheduled: int = 0
    cached_tokens: int | None = None
    pins: list[Any] = field(default_factory=list)


class PrefillSide:
    """Every method runs under the station's lock."""

    def __init__(self, station: "Station") -> None:
        self._station = station
        self.book = OfferBook(station.context, station.fingerprint)
        self._prefills: dict[str, _Prefill] = {}  # By request, until the offer closes.
        self._running: dict[str, _Prefill] = {}  # Scheduled but not to the end, in the order of admission.
        self._held_blocks = 0

    def add(self, request: Any, leg: Leg) -> None:
        station, digest, tokens = self._station, prompt_digest(request), request.num_prompt_tokens - 1
        claims, greet, recurrent = 1, None, any(group.recurrent for group in station.groups)
        if recurrent and compat.ends_in_media(request):
            raise ValueError("recurrent state cannot be handed off for a prompt that ends in an image or other media")
        if recurrent and compat.skips_external_kv(request):
            raise ValueError("recurrent state cannot be handed off for a request that scores its prompt")
        if leg.invitation:
            key, claims = Key(leg.invitation.transfer, digest), leg.invitation.claims
        elif leg.tickets:
            ours = (t for t in leg.tickets if t.digest == digest and not self.book.has(Key(t.transfer, digest)))
            if (ticket := next(ours, None)) is None:
                return
            key, greet = Key(ticket.transfer, digest), station.doors.peer_of(ticket)
        else:
            key = Key(secrets.token_hex(16), digest)
        offer = self.book.add(request.request_id, key, claims, time.monotonic(), greet)
        if offer is None:
            raise ValueError("too many offers are open")
        self._prefills[request.request_id] = _Prefill(request, offer, tokens, not leg.invitation and not leg.tickets)
        if tokens and recurrent:
            compat.drop_last_prompt_token(request)
        if leg.invitation:
            self._visit(leg.invitation.callback, offer)

    def _visit(self, url: str, offer: OpenOffer) -> None:
        def expect(claims: int | None = None) -> None:
            with self._station.lock:
                if self.book.get(offer.request_id) is offer:
                    self.book.expect(offer.request_id, time.monotonic(), claims)

        def answered(outcome: Pairing | Failure) -> None:
            # After a failure D may have our address all the same, so claims that have come are kept.
            expect(outcome.claims if isinstance(outcome, Pairing) else 0)

        self._station.callbacks.visit(url, "prefill", self._station.ticket(offer.key), answered, expect)

    def build(self, output: Any, step: Step) -> None:
        for offer in self.book.take_closed():
            step.closed_offers.append(offer.id)
            if (prefill := self._prefills.get(offer.request_id)) and prefill.offer is offer:
                self._forget(prefill)
            if offer.held is not None:
                step.released_requests.append(offer.request_id)
                self._count_held(-len(offer.held))
        if not self._prefills:
            return
        for request_id, prefill in self._prefills.items():
            # Not `preempted_req_ids`: on vLLM 0.23 it leaves out the requests that a cache reset preempts.
            while prefill.offer.attempt < prefill.request.num_preemptions and self.book.get(request_id):
                self.book.withdraw(request_id)
                self._unschedule(prefill)
        for scheduled in compat.scheduled_requests(output):
            prefill = self._prefills.get(scheduled.request_id)
            if prefill and (scheduled.admitted or prefill.scheduled < prefill.tokens):
                step.chunks.append(self._chunk(prefill, scheduled))
        self._admit_what_will_finish()

    def _chunk(self, prefill: _Prefill, scheduled: compat.ScheduledRequest) -> Chunk:
        if scheduled.admitted:
            prefill.blocks = [[] for _ in self._station.groups]
            self._running[scheduled.request_id] = prefill
            if prefill.cached_tokens is None:
                prefill.cached_tokens = scheduled.start
        for group, table, new in zip(self._station.groups, prefill.blocks, scheduled.blocks or (), strict=False):
            needed = group.needed_blocks(prefill.tokens)
            kept = [block if position in needed else NULL_BLOCK for position, block in enumerate(new, len(table))]
            table += kept
            if group.reach is not None:  # vLLM frees a window's blocks unannounced as it moves on.
                pins = [self._station.block_pool.blocks[block] for block in kept if block != NULL_BLOCK]
                self._station.block_pool.touch(pins)
                prefill.pins += pins
        # The last block is announced only after its last write, or `verify` could see it change.
        is_last_chunk = scheduled.stop >= prefill.request.num_prompt_tokens
        prefill.scheduled = prefill.tokens if is_last_chunk else min(scheduled.stop, prefill.tokens - 1)
        offer, table_now = prefill.offer, Table(prefill.scheduled, [list(table) for table in prefill.blocks])
        return Chunk(offer.key.transfer, offer.id, offer.attempt, table_now)

    def _admit_what_will_finish(self) -> None:
        """D takes blocks once it hears. If P then stalled on blocks held for D's queue, both would wait for ever."""
        free = self._station.block_pool.get_num_free_blocks()
        for request_id, prefill in list(self._running.items()):
            if complete := prefill.scheduled >= prefill.tokens:
                del self._running[request_id]
            else:
                for group, table in zip(self._station.groups, prefill.blocks, strict=True):
                    free -= 1 if group.recurrent else max(0, prefill.tokens // group.block_size + 1 - len(table))
            if complete or free >= 0:
                self.book.admit(request_id)

    def finished(self, request: Any) -> tuple[bool, dict[str, Any] | None]:
        if not (prefill := self._prefills.get(request.request_id)):
            return False, None
        cut_short = request.status in (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)
        complete = not cut_short and prefill.scheduled >= prefill.tokens
        blocks = [block for table in prefill.blocks for block in table if block != NULL_BLOCK] if complete else None
        if not self.book.finish(request.request_id, blocks, time.monotonic()):
            self._forget(prefill)
            return False, None
        self._count_held(len(blocks or ()))
        if not prefill.returns_ticket:
            return True, None
        return True, {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "ticket": msgspec.to_builtins(self._station.ticket(prefill.offer.key)),
            "remote_prefill_cached_tokens": prefill.cached_tokens,  # vLLM 0.35 shows this in D's usage.
        }

    def _unschedule(self, prefill: _Prefill) -> None:
        self._running.pop(prefill.offer.request_id, None)
        self._station.block_pool.free_blocks(prefill.pins[::-1])
        prefill.pins, prefill.blocks, prefill.scheduled = [], [], 0

    def _forget(self, prefill: _Prefill) -> None:
        self._unschedule(prefill)
        del self._prefills[prefill.offer.request_id]

    def _count_held(self, change: int) -> None:
        self._held_blocks += change
        self._station.context.recorder.record("held_blocks", self._held_blocks)
