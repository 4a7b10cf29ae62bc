"""One request's load on one of D's workers: read what is ready, then have P confirm that it held the blocks.

1. The load waits for `begin`, which names the ranks of P that this worker reads from, and sends each a `Watch`.
2. Each `Ready` says how many tokens each layer holds. The load reads whatever it has not yet read.
3. After the last read has ended, it sends `Check` to P's scheduler.
4. P's `Confirm` says that the blocks were held throughout. Only then has the load succeeded.

If P preempts the request, its messages carry a higher attempt number. The load then cancels its reads, waits for them
to end, and returns to step 2 with nothing read. It can fail at any step. Either way it has `ended` only when no read
is outstanding, because a late read would write to blocks that vLLM has given to another request.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.handoff.context import ProtocolContext
from vllm_ascend_kv.handoff.messages import (
    BlockTable,
    Check,
    Claim,
    Confirm,
    Describe,
    Offer,
    OfferKey,
    OfferState,
    RankDescription,
    Ready,
    Release,
    Watch,
)
from vllm_ascend_kv.memory.plan import Plan
from vllm_ascend_kv.memory.planner import Planner
from vllm_ascend_kv.memory.routes import Route
from vllm_ascend_kv.metrics import Failure
from vllm_ascend_kv.transport.messages import Endpoint

# With two, the next read is queued while one runs. Layers that become ready meanwhile merge into a third.
READS_PER_RANK = 2
ABORTED = Failure("aborted", "the request ended during its load")
RELEASED = Failure("released", "this engine's scheduler or another of its ranks has given the claim up")


class LoadOrder(NamedTuple):
    """D's scheduler to its workers: fill `blocks` from token `start` up to token `stop`."""

    request_id: str
    key: OfferKey
    claim: str
    producer: Peer
    offer: str
    attempt: int
    start: int
    stop: int
    blocks: Sequence[Sequence[int]]
    targets: list[int]  # Those of `blocks` that the load writes.


class SourceRank(NamedTuple):
    """One of P's ranks, and the routes from each of its layers that this worker reads."""

    rank: RankDescription
    routes: dict[int, list[Route]]


class Cancellable(Protocol):
    """A handle on a read that has started."""

    def cancel(self) -> None: ...


@dataclass(eq=False)
class LayerRead:
    """One read of some layers from one of P's ranks."""

    load: "Load"
    source: SourceRank
    endpoint: Endpoint
    attempt: int
    layers: dict[int, int]  # P's layer to the number of tokens that this read completes.
    plans: list[Plan]
    handle: Cancellable | None = None


# Starts a read without blocking. `Load.read_ended` follows once no byte of it can land any more.
StartRead = Callable[[LayerRead], Cancellable]


@dataclass
class _RankProgress:
    """What one of P's ranks has announced in the current attempt, and how much of that has been requested."""

    source: SourceRank
    endpoint: Endpoint
    requested: dict[int, int]  # By P's layer: the token up to which reads have been started.
    ready: list[int]  # By P's layer: the tokens that it holds.
    table: BlockTable = field(default_factory=lambda: BlockTable(0, []))
    planner: Planner = field(default_factory=lambda: Planner([], [], 0))


class Load:
    """The state of one `LoadOrder` on one worker. Only its `Loader` calls it, so the worker's lock covers it."""

    def __init__(self, context: ProtocolContext, order: LoadOrder, start_read: StartRead, now: float) -> None:
        self.order = order
        self.failure: Failure | None = None
        self._context, self._start_read = context, start_read
        self._attempt = order.attempt
        self._promised_attempt = -1  # P may have withdrawn the order's attempt while vLLM allocated.
        self._ranks: dict[Peer, _RankProgress] | None = None  # None until `begin`.
        self._reads: list[LayerRead] = []
        self._heard = {order.producer: now}  # When P's scheduler and each source rank last sent a message.
        self._started = now
        self._resume_by = float("inf")  # The deadline for P to resume a request that it has preempted.
        self._checking = False
        self._confirmed = False
        self._nbytes = 0
        self._first_read_at: float | None = None
        self._all_ready_at: float | None = None

    @property
    def ended(self) -> bool:
        """The outcome is known, and no read can still write to the blocks."""
        return (self._confirmed or self.failure is not None) and not self._reads

    @property
    def needs_sources(self) -> bool:
        return self._ranks is None and self.failure is None

    def begin(self, sources: Sequence[SourceRank], now: float) -> None:
        self._ranks = {source.rank.peer: self._new_progress(source) for source in sources}
        self._heard.update(dict.fromkeys(self._ranks, now))
        for peer, message in self.heartbeat():
            self._context.send(peer, message)
        self._advance(now)  # A pipeline stage without KV has nothing to wait for.

    def _new_progress(self, source: SourceRank) -> _RankProgress:
        start = self.order.start
        requested = {layer: 0 if routes[0].geometry.replayed else start for layer, routes in source.routes.items()}
        return _RankProgress(source, source.rank.endpoint, requested, ready=[0] * len(source.rank.layout.layers))

    def fail(self, failure: Failure) -> None:
        if self.failure is None and not self._confirmed:
            self.failure = failure
            if failure not in (ABORTED, RELEASED):  # An abort is no fault, and whoever released has reported why.
                self._context.report(self.order.key, self.order.producer, failure)
                # D's other ranks may be waiting for layers that will never come. The release fails their loads too.
                self._context.send(self.order.producer, Release(self.order.key, self.order.claim, self.order.offer))
            self._cancel_reads()

    def _cancel_reads(self) -> None:
        for read in self._reads:
            if read.handle:
                read.handle.cancel()

    def receive(self, sender: Peer, message: Offer | Ready | Confirm, now: float) -> None:
        if sender not in self._heard or self.failure or self._confirmed:
            return
        self._heard[sender] = now
        if isinstance(message, Ready):
            if self._ranks and sender in self._ranks and message.tokens:
                self._on_ready(sender, message, now)
        elif sender != self.order.producer:
            return
        elif isinstance(message, Offer):
            self._on_offer(message, now)
        elif self._checking and message.attempt == self._attempt:
            self._confirmed = True
            self._record_success(now)

    def _on_offer(self, offer: Offer, now: float) -> None:
        if offer.state in (OfferState.UNKNOWN, OfferState.GONE) or offer.offer != self.order.offer:
            self.fail(RELEASED if offer.state is OfferState.UNKNOWN else Failure("offer_gone", offer.reason))
            return
        self._restart_if_newer(offer.attempt)
        if offer.state is OfferState.PROMISED and offer.attempt == self._attempt:
            self._promised_attempt, self._resume_by = offer.attempt, float("inf")
        elif self._promised_attempt < self._attempt:
            self._resume_by = min(self._resume_by, now + self._context.timing.resume)
        self._advance(now)

    def _restart_if_newer(self, attempt: int) -> None:
        """Nothing read in an earlier attempt counts: its blocks may have been reused at any moment."""
        if attempt > self._attempt:
            self._attempt, self._checking, self._all_ready_at = attempt, False, None
            self._cancel_reads()
            if self._ranks:
                self._ranks = {peer: self._new_progress(progress.source) for peer, progress in self._ranks.items()}

    def _on_ready(self, sender: Peer, ready: Ready, now: float) -> None:
        self._restart_if_newer(ready.attempt)
        assert self._ranks
        progress = self._ranks[sender]
        if ready.attempt < self._attempt:
            return
        new_table = ready.table if ready.table and ready.table.tokens > progress.table.tokens else None
        highest_block = 0
        if new_table:
            highest_block = max((max(blocks, default=0) for blocks in new_table.blocks), default=0)
        if len(ready.tokens) != len(progress.ready) or highest_block >= progress.source.rank.layout.num_blocks:
            self.fail(Failure("bad_message", "P announced layers or blocks that its layout does not have"))
            return
        progress.ready = list(map(max, progress.ready, ready.tokens))
        if new_table:
            progress.table, progress.endpoint = new_table, ready.endpoint or progress.endpoint
            progress.planner = Planner(new_table.blocks, self.order.blocks, self.order.stop)
        if self._all_ready_at is None and all(min(other.ready) >= self.order.stop for other in self._ranks.values()):
            self._all_ready_at = now
        self._advance(now)

    def read_ended(self, read: LayerRead, failure: Failure | None, now: float) -> bool:
        """Returns whether the read's bytes are valid: it belongs to the current attempt, and nothing has failed."""
        self._reads.remove(read)
        if read.attempt == self._attempt and failure:
            self.fail(failure)
        counts = read.attempt == self._attempt and self.failure is None
        if counts:
            self._nbytes += sum(plan.nbytes for plan in read.plans)
        self._advance(now)
        return counts

    def _advance(self, now: float) -> None:
        """Start the reads that are possible now, or send `Check` if everything has been read."""
        # Reads of an earlier attempt must end first, or their bytes could overwrite this attempt's.
        if self._ranks is None or self._checking or any(read.attempt != self._attempt for read in self._reads):
            return
        for progress in self._ranks.values():
            outstanding = sum(read.source is progress.source for read in self._reads)
            if self.failure is None and outstanding < READS_PER_RANK:
                self._read_what_is_ready(progress, now)
        if self.failure is None and not self._reads:
            self._checking = all(
                min(progress.requested.values()) >= self.order.stop for progress in self._ranks.values()
            )
            if self._checking:
                self._context.send(self.order.producer, self._check())

    def _read_what_is_ready(self, progress: _RankProgress, now: float) -> None:
        limit = min(progress.table.tokens, self.order.stop)
        layers = {
            layer: min(progress.ready[layer], limit)
            for layer, requested in progress.requested.items()
            if requested < limit and requested < progress.ready[layer]
        }
        if not layers:
            return
        routes: dict[tuple[int, int], list[Route]] = {}  # By the tokens to read, which most layers share.
        for layer, stop in layers.items():
            routes.setdefault((progress.requested[layer], stop), []).extend(progress.source.routes[layer])
        try:
            plans = [plan for tokens, some in routes.items() for plan in progress.planner.plans(some, *tokens)]
        except ValueError as error:
            self.fail(Failure("bad_message", str(error)))
            return
        progress.requested.update(layers)
        if plans:
            self._first_read_at = self._first_read_at or now
            read = LayerRead(self, progress.source, progress.endpoint, self._attempt, layers, plans)
            read.handle = self._start_read(read)
            self._reads.append(read)

    def _check(self) -> Check:
        return Check(self.order.key, self.order.claim, self.order.offer, self._attempt)

    def heartbeat(self) -> Iterator[tuple[Peer, Claim | Check | Describe | Watch]]:
        """The messages to repeat at every heartbeat, each with its recipient."""
        if self.failure or self._confirmed:
            return
        order = self.order
        yield order.producer, self._check() if self._checking else Claim(order.key, order.claim, order.offer)
        if self._ranks is None:
            yield order.producer, Describe()
        for peer in self._ranks or ():
            yield peer, Watch(order.offer)

    def expire(self, now: float) -> None:
        """Fail the load if one of its deadlines has passed."""
        timing = self._context.timing
        peer, heard = min(self._heard.items(), key=lambda item: item[1])
        if now > heard + timing.lease:
            self.fail(Failure("peer_silent", f"nothing from {peer.address} for {timing.lease:g} s"))
        elif self._ranks is None and now > self._started + timing.lease:
            self.fail(Failure("peer_silent", f"P has not described its workers in {timing.lease:g} s"))
        elif now > self._resume_by:
            self.fail(Failure("preempted", f"P preempted the request and did not resume it in {timing.resume:g} s"))
        elif now > self._started + timing.patience:
            self.fail(Failure("timeout", f"P is alive but has not finished in {timing.patience:g} s"))

    def _record_success(self, now: float) -> None:
        record = self._context.recorder.record
        record("bytes_total", self._nbytes, "handoff")
        record("transfer_seconds", now - (self._first_read_at or now), "handoff")
        record("exposed_seconds", now - (self._all_ready_at or now))
