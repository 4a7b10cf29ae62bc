"""The scheduler half of the hand-off connectors. Its threads answer peers while vLLM's loop is busy or idle."""

import contextlib
import math
import time
from typing import Any

import msgspec

from vllm_ascend_kv.connectors import compat, engine
from vllm_ascend_kv.connectors.admission.review import MISS, Admission, Match
from vllm_ascend_kv.connectors.handoff.context import SchedulerContext
from vllm_ascend_kv.connectors.handoff.decode import DecodeSide
from vllm_ascend_kv.connectors.handoff.metadata import HandoffHandshake, HandoffMetadata
from vllm_ascend_kv.connectors.handoff.prefill import PrefillSide
from vllm_ascend_kv.connectors.identity.fingerprint import fingerprint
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

MAX_STATUS_TRANSFERS = 1000
STALL_LEASES = 15  # The default of `stall_seconds`. It must exceed the longest step.
GRIDLOCK_HEARTBEATS = 2


class HandoffScheduler:
    """Both sides of one scheduler, and a host tier for preempted requests if the workers have made one."""

    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, admission: Admission, options: HandoffOptions, recorder: Recorder
    ) -> None:
        config, trust, groups = vllm_config.kv_transfer_config, Trust.from_environment(), admission.groups
        if config.is_kv_consumer:
            compat.require_load_errors(groups)
        if not trust.enabled:
            log_once("ASCEND_KV_SECRET is not set, so KV control messages and tickets are not authenticated.")
        identity, timing = fingerprint(vllm_config, options), Timing(options.lease_seconds, options.offer_seconds)
        self._role, self._produces, self._consumes = config.kv_role, config.is_kv_producer, config.is_kv_consumer
        self._name = f"{vllm_config.model_config.served_model_name} ({config.kv_role})"
        self._channel = Channel(messages.HandoffMessage, engine.host_address(options), options.port_range(), trust)
        protocol, parser = (
            ProtocolContext(self._channel.send, timing, recorder),
            TransferParamsParser(trust, options.metaservers),
        )
        self._context = SchedulerContext(
            self._channel.me,
            protocol,
            trust,
            parser,
            CallbackClient(timing.lease, timing.patience),
            identity,
            admission,
        )
        self._prefill = PrefillSide(self._context)
        self._decode = DecodeSide(self._context, config.kv_load_failure_policy == "recompute", vllm_config)
        self._in_flight, self._alarm = admission.in_flight, ErrorLatch()
        self._stall_seconds = options.stall_seconds or STALL_LEASES * options.lease_seconds
        self._stepped_at = self._moved_at = time.monotonic()
        self._is_named = options.weights_id is not None
        self._swap: StoreScheduler | None = None
        self._new_swap = lambda: StoreScheduler(
            vllm_config, kv_cache_config, admission, StoreOptions(), recorder, False
        )
        self._description: messages.Description | None = None
        self._heard: dict[tuple[str, str], float] = {}  # By the peer's role and address.
        parallel, self._empty_steps = vllm_config.parallel_config, 0
        # vLLM queues a batch for each stage and one more. Data-parallel ranks step together, so none may wait.
        self._idle_after = parallel.pipeline_parallel_size + 1 if parallel.data_parallel_size == 1 else math.inf
        self._resources = contextlib.ExitStack()
        self._resources.callback(self._channel.close)
        self._resources.callback(self._context.callbacks.close)
        self._resources.enter_context(listed(self._channel.me.address))
        self._channel.start(self._receive, self._tick)
        logger.info("KV hand-off is listening on %s", self._channel.me.address)

    @property
    def has_work(self) -> bool:
        """Blocks are pinned until a step unpins them."""
        return self._prefill.holds_blocks or (self._swap is not None and self._swap.has_work)

    def describe_workers(self, workers: list[HandoffHandshake]) -> None:
        ranks = tuple(msgspec.msgpack.decode(worker.rank, type=messages.RankDescription) for worker in workers)
        self._description = messages.Description(ranks)
        self._context.admission.identity.follow(self._context.fingerprint["weights"], self._is_named, self._on_change)
        if tiers := [worker.swap for worker in workers if worker.swap]:
            self._swap = self._new_swap()
            self._swap.describe_workers(tiers)

    def _on_change(self, weights: str | None) -> None:
        """An adapter has been replaced, or the weights have, which then have this name."""
        with self._context.lock:
            if weights:
                self._prefill.book.give_up_all("P's weights have changed")
                self._decode.book.fail_all(Failure("incompatible", "D's weights have changed"))
                self._context.fingerprint["weights"] = weights
            self._prefill.give_up_outdated()

    def add(self, request: Any) -> None:
        try:
            if (params := self._context.params_parser.read(request.kv_transfer_params)) is None:
                return
            if not (self._produces if params.is_prefill else self._consumes):
                raise ValueError(f"they are the other role's, and this engine is a {self._role}")
            with self._context.lock:
                self._stepped_at = time.monotonic()  # The engine may have been idle, and this is its own thread.
                (self._prefill if params.is_prefill else self._decode).add(request, params)
        except ValueError as error:
            self._context.protocol.recorder.record("failures_total", label="bad_params")
            logger.warning("Ignoring the kv_transfer_params of %r: %.300r", request.request_id, str(error))

    def match(self, request: Any, local_hit: int) -> Match:
        if self._swap and request.num_preemptions:
            return self._swap.match(request, local_hit)
        if self._in_flight.must_not_wait(request):
            return MISS
        with self._context.lock:
            return self._decode.match(request, local_hit)

    def allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        if self._swap and request.num_preemptions:
            return self._swap.allocated(request, blocks, external_tokens)
        with self._context.lock:
            self._decode.allocated(request, blocks, external_tokens)
            self._prefill.allocated(request)

    def swap_out(self, request: Any, tables: tuple[list[int], ...], tokens: int) -> bool:
        return self._swap is not None and self._swap.swap_out(request, tables, tokens)

    def has_swapped_out(self, request_id: str) -> bool:
        return self._swap is not None and self._swap.has_swapped_out(request_id)

    def reset(self) -> None:
        if self._swap:
            self._swap.reset()

    def build(self, output: Any) -> HandoffMetadata:
        self._alarm.check()
        with self._context.lock:
            self._stepped_at = now = time.monotonic()
            step = self._decode.build()
            self._prefill.build(output, step)
            # With both roles, the blocks that a load lacks may be held for a peer which lacks blocks in the same way.
            if output.total_num_scheduled_tokens or self._decode.is_loading or not self._prefill.holds_blocks:
                self._moved_at = now
            elif self._consumes:
                long_ago = now - GRIDLOCK_HEARTBEATS * self._context.protocol.timing.heartbeat
                for claim in self._decode.book.offered() if self._moved_at < long_ago else ():
                    if claim.offered_at < long_ago:
                        self._decode.book.decline(claim)
        self._empty_steps = 0 if output.total_num_scheduled_tokens else self._empty_steps + 1
        step.idle = self._empty_steps > self._idle_after
        step.swap = self._swap.build(output) if self._swap else None
        return step

    def receive(self, output: Any) -> None:
        """`output` is what the workers' connectors report."""
        if self._swap:
            self._swap.receive(output)
        if output.finished_recving:
            with self._context.lock:
                self._decode.received(output.finished_recving)

    def finished(self, request: Any, tables: Any) -> dict[str, Any] | None:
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
        """Counts schedulers only. D's workers send claims too, but never the first one."""
        if isinstance(message, messages.Offer):
            peer = "prefill", sender.address
        elif isinstance(message, messages.Claim) and self._prefill.book.claimant(message) == sender:
            peer = "decode", sender.address
        else:
            return
        if peer in self._heard:
            self._heard[peer] = now
        elif len(self._heard) < MAX_PEERS:
            self._heard[peer] = now
            self._count_peers()

    def _count_peers(self) -> None:
        for role in ("prefill", "decode"):
            self._context.protocol.recorder.record("live_peers", sum(peer[0] == role for peer in self._heard), role)

    def _tick(self) -> None:
        with self._context.lock, self._alarm.guard():
            now = time.monotonic()
            if now > self._stepped_at + self._stall_seconds:  # These threads would keep its peers waiting.
                reason = f"{self._context.me.address} has taken no step for {self._stall_seconds:g} s"
                self._prefill.book.give_up_unfinished(reason)
                self._decode.book.fail_all(Failure("stalled", reason))
            self._prefill.book.tick(now)
            self._decode.book.tick(now)
            self._heard = {peer: heard for peer, heard in self._heard.items() if heard > now - IDLE_PEER_SECONDS}
            self._count_peers()

    def _status(self, now: float) -> messages.Status:
        peers = [messages.PeerStatus(role, address, now - heard) for (role, address), heard in self._heard.items()]
        transfers = self._prefill.book.status(now) + self._decode.book.status(now)
        return messages.Status(self._name, peers, transfers[:MAX_STATUS_TRANSFERS])

    def close(self) -> None:
        self._resources.close()
