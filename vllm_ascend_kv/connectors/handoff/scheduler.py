"""The scheduler half of the hand-off connectors. Its threads answer peers while vLLM's loop is busy or idle."""

from __future__ import annotations

import contextlib
import math
import time
from typing import TYPE_CHECKING, Any

import msgspec

from vllm_ascend_kv.connectors import engine
from vllm_ascend_kv.connectors.admission.review import MISS, Admission, Match
from vllm_ascend_kv.connectors.handoff.context import SchedulerContext
from vllm_ascend_kv.connectors.handoff.decode import DecodeSide
from vllm_ascend_kv.connectors.handoff.metadata import HandoffHandshake, HandoffMetadata
from vllm_ascend_kv.connectors.handoff.prefill import PrefillSide
from vllm_ascend_kv.connectors.identity.fingerprint import handoff_fingerprint
from vllm_ascend_kv.connectors.store.scheduler import StoreScheduler
from vllm_ascend_kv.control.channel import IDLE_PEER_SECONDS, MAX_PEERS, Channel, OtherVersion, Peer
from vllm_ascend_kv.control.directory import listed
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.handoff import messages
from vllm_ascend_kv.handoff.context import ProtocolContext, Timing, logger
from vllm_ascend_kv.metrics import Failure, Recorder
from vllm_ascend_kv.options.connectors import HandoffOptions, StoreOptions
from vllm_ascend_kv.options.parsing import log_once
from vllm_ascend_kv.rendezvous.callbacks import CallbackClient
from vllm_ascend_kv.rendezvous.params import TransferParamsParser
from vllm_ascend_kv.threads import ErrorLatch

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request


MAX_STATUS_TRANSFERS = 1000
STALL_LEASES = 15  # The default of `stall_seconds`. It must exceed the longest step.
GRIDLOCK_HEARTBEATS = 2  # How long an engine with both roles stands still before it declines offers.


class HandoffScheduler:
    """The prefill side and the decode side of one scheduler, and the control channel on which they talk to peers.

    1. The constructor opens the channel. `on_handshake` then learns every rank's address and layout, and adds a
       host tier for preempted requests if the workers have made one.
    2. `add` gives a request to `PrefillSide` or `DecodeSide`, as its `kv_transfer_params` say.
    3. The calls of `SchedulerHalf` go to both sides, or for a preempted request to the host tier.

    The scheduler's thread calls the public methods and `_on_change`. The channel's thread calls `_receive` and `_tick`.
    Both take the context's lock. An error in `_tick` is raised by the next `build`.
    """

    def __init__(
        self,
        vllm_config: VllmConfig,
        kv_cache_config: KVCacheConfig,
        admission: Admission,
        options: HandoffOptions,
        recorder: Recorder,
    ) -> None:
        config = vllm_config.kv_transfer_config
        trust = Trust.from_environment()
        if not trust.enabled:
            log_once("ASCEND_KV_SECRET is not set, so KV control messages and tickets are not authenticated.")
        identity = handoff_fingerprint(vllm_config, options)
        timing = Timing(options.lease_seconds, options.offer_seconds)
        self._role = config.kv_role
        self._produces, self._consumes = config.is_kv_producer, config.is_kv_consumer
        self._name = f"{vllm_config.model_config.served_model_name} ({config.kv_role})"
        self._channel = Channel(messages.HandoffMessage, engine.host_address(options), options.port_range(), trust)
        self._context = SchedulerContext(
            me=self._channel.me,
            protocol=ProtocolContext(self._channel.send, timing, recorder),
            trust=trust,
            params_parser=TransferParamsParser(trust, options.metaservers),
            callbacks=CallbackClient(timing.lease, timing.patience),
            fingerprint=identity,
            admission=admission,
        )
        self._prefill = PrefillSide(self._context)
        self._decode = DecodeSide(self._context, config.kv_load_failure_policy == "recompute", vllm_config)
        self._in_flight = admission.in_flight
        self._errors = ErrorLatch()
        self._stall_seconds = options.stall_seconds or STALL_LEASES * options.lease_seconds
        self._stepped_at = time.monotonic()
        self._moved_at = self._stepped_at  # When the engine last could not be in a gridlock: see `_break_gridlock`.
        self._is_named = options.weights_id is not None
        self._swap: StoreScheduler | None = None
        self._new_swap = lambda: StoreScheduler(
            vllm_config, kv_cache_config, admission, StoreOptions(), recorder, keyed=False
        )
        self._description: messages.Description | None = None
        self._peers: dict[tuple[str, str], float] = {}  # When each peer last spoke, by role and address.
        self._empty_steps = 0
        parallel = vllm_config.parallel_config
        # After this many empty steps no batch is in flight: vLLM queues one for each pipeline stage, and one more.
        # Data-parallel ranks step together, so none of them ever counts as idle.
        self._idle_after = parallel.pipeline_parallel_size + 1 if parallel.data_parallel_size == 1 else math.inf
        self._resources = contextlib.ExitStack()
        self._resources.callback(self._channel.close)
        self._resources.callback(self._context.callbacks.close)
        self._resources.enter_context(listed(self._channel.me.address))
        self._channel.start(self._receive, self._tick)
        logger.info("KV hand-off is listening on %s", self._channel.me.address)

    @property
    def has_work(self) -> bool:
        """True while blocks are held for D, since only a step can unpin them."""
        return self._prefill.holds_finished_blocks or (self._swap is not None and self._swap.has_work)

    @property
    def will_free_blocks(self) -> bool:
        """Whether a load or a peer is about to let go of blocks."""
        return self._prefill.expects_release() or self._context.admission.has_work

    def on_handshake(self, workers: list[HandoffHandshake]) -> None:
        ranks = tuple(msgspec.msgpack.decode(worker.rank, type=messages.RankDescription) for worker in workers)
        self._description = messages.Description(ranks)
        self._context.admission.identity.subscribe(
            self._context.fingerprint["weights"], self._is_named, self._on_change
        )
        if tiers := [worker.swap for worker in workers if worker.swap]:
            self._swap = self._new_swap()
            self._swap.on_handshake(tiers)

    def _on_change(self, weights: str | None) -> None:
        """The weights have changed and `weights` is their new name, or else an adapter has been replaced."""
        with self._context.lock:
            if weights:
                self._prefill.book.give_up_all("P's weights have changed")
                self._decode.book.fail_all(Failure("incompatible", "D's weights have changed"))
                self._context.fingerprint["weights"] = weights
            self._prefill.give_up_outdated()

    def add(self, request: Request) -> None:
        self._add_to_its_side(request)
        admission = self._context.admission
        if admission.why_no_decode and not self._prefill.offers(request):
            admission.refuse(request, "cannot_prefill", admission.why_only_prefills, self._context.protocol.recorder)

    def _add_to_its_side(self, request: Request) -> None:
        try:
            if (params := self._context.params_parser.read(request.kv_transfer_params)) is None:
                return
            if not (self._produces if params.is_prefill else self._consumes):
                raise ValueError(f"they are the other role's, and this engine is a {self._role}")
            with self._context.lock:
                # This call shows that the engine's loop is alive, so the idle time before it is no stall.
                self._stepped_at = time.monotonic()
                side = self._prefill if params.is_prefill else self._decode
                side.add(request, params)
            if params.invitation and params.proxy_request_id:  # Later lines name only the transfer.
                logger.info("KV hand-off: id=%r transfer=%r", params.proxy_request_id, params.invitation.transfer)
        except ValueError as error:
            self._context.protocol.recorder.record("failures_total", label="bad_params")
            logger.warning("Ignoring the kv_transfer_params of %r: %.300r", request.request_id, str(error))

    def match(self, request: Request, local_hit: int) -> Match:
        if self._swap and request.num_preemptions:
            return self._swap.match(request, local_hit)
        if self._in_flight.must_not_wait(request):
            return MISS
        with self._context.lock:
            return self._decode.match(request, local_hit)

    def allocated(self, request: Request, blocks: KVCacheBlocks, external_tokens: int) -> None:
        if self._swap and request.num_preemptions:
            return self._swap.allocated(request, blocks, external_tokens)
        with self._context.lock:
            self._decode.allocated(request, blocks, external_tokens)
            self._prefill.allocated(request)

    def swap_out(self, request: Request, tables: tuple[list[int], ...], tokens: int) -> bool:
        return self._swap is not None and self._swap.swap_out(request, tables, tokens)

    def has_swapped_out(self, request_id: str) -> bool:
        return self._swap is not None and self._swap.has_swapped_out(request_id)

    def reset(self) -> None:
        if self._swap:
            self._swap.reset()

    def build(self, output: SchedulerOutput) -> HandoffMetadata:
        self._errors.check()
        with self._context.lock:
            self._stepped_at = now = time.monotonic()
            step = self._decode.build()
            self._prefill.build(output, step)
            self._break_gridlock(output, now)
        self._empty_steps = 0 if output.total_num_scheduled_tokens else self._empty_steps + 1
        step.idle = self._empty_steps > self._idle_after
        step.swap = self._swap.build(output) if self._swap else None
        return step

    def _break_gridlock(self, output: SchedulerOutput, now: float) -> None:
        """Decline old offers if the engine stands still while it holds blocks for a peer.

        Two engines with both roles can each hold blocks for the other, and so lack the blocks to load what it offers.
        """
        if output.total_num_scheduled_tokens or self._decode.is_loading or not self._prefill.holds_finished_blocks:
            self._moved_at = now
            return
        long_ago = now - GRIDLOCK_HEARTBEATS * self._context.protocol.timing.heartbeat
        if self._consumes and self._moved_at < long_ago:
            for claim in self._decode.book.offered():
                if claim.offered_at < long_ago:
                    self._decode.book.decline(claim)

    def receive(self, output: KVConnectorOutput) -> None:
        if self._swap:
            self._swap.receive(output)
        if output.finished_recving:
            with self._context.lock:
                self._decode.received(output.finished_recving)

    def finished(self, request: Request, tables: tuple[list[int], ...]) -> dict[str, Any] | None:
        if self._swap:
            self._swap.finished(request, tables)
        with self._context.lock:
            self._decode.finished(request)
            return self._prefill.finished(request)

    def _receive(self, sender: Peer, message: messages.HandoffMessage | OtherVersion) -> None:
        with self._context.lock:
            now = time.monotonic()
            if isinstance(message, messages.Claim | messages.Check | messages.Release):
                self._prefill.book.receive(sender, message, now)
            elif isinstance(message, messages.Hello | messages.Offer | OtherVersion):
                self._decode.book.receive(sender, message, now)
            elif isinstance(message, messages.Describe) and self._description:
                self._channel.send(sender, self._description)
            elif isinstance(message, messages.AskStatus):
                self._channel.send(sender, self._status(now))
            self._note_peer(sender, message, now)

    def _note_peer(self, sender: Peer, message: messages.HandoffMessage | OtherVersion, now: float) -> None:
        """Note a peer's scheduler as alive. D's workers send claims too, but never the first, and do not count."""
        if isinstance(message, messages.Offer):
            peer = "prefill", sender.address
        elif isinstance(message, messages.Claim) and self._prefill.book.claimant(message) == sender:
            peer = "decode", sender.address
        else:
            return
        if peer in self._peers:
            self._peers[peer] = now
        elif len(self._peers) < MAX_PEERS:
            self._peers[peer] = now
            self._count_peers()

    def _count_peers(self) -> None:
        for role in ("prefill", "decode"):
            self._context.protocol.recorder.record("live_peers", sum(peer[0] == role for peer in self._peers), role)

    def _tick(self) -> None:
        with self._context.lock, self._errors.guard():
            now = time.monotonic()
            # If the engine's loop hangs, this thread must not keep its peers waiting by renewing their leases.
            if now > self._stepped_at + self._stall_seconds:
                reason = f"{self._context.me.address} has taken no step for {self._stall_seconds:g} s"
                self._prefill.book.give_up_unfinished(reason)
                self._decode.book.fail_all(Failure("stalled", reason))
            self._prefill.book.tick(now)
            self._decode.book.tick(now)
            self._peers = {peer: seen_at for peer, seen_at in self._peers.items() if seen_at > now - IDLE_PEER_SECONDS}
            self._count_peers()

    def _status(self, now: float) -> messages.Status:
        peers = [messages.PeerStatus(role, address, now - seen_at) for (role, address), seen_at in self._peers.items()]
        transfers = self._prefill.book.status(now) + self._decode.book.status(now)
        return messages.Status(self._name, peers, transfers[:MAX_STATUS_TRANSFERS])

    def close(self) -> None:
        self._resources.close()
