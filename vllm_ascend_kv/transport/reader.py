"""The reading side: one thread for each peer, so that a stalled peer holds up nobody else."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from queue import Empty, Queue

from vllm_ascend_kv.memory.cutting import RunBatch, cut, joined
from vllm_ascend_kv.memory.plan import Plan
from vllm_ascend_kv.threads import DaemonExecutor
from vllm_ascend_kv.transport.base import Link, Poll, ReadError, Transport, WorkerResources
from vllm_ascend_kv.transport.messages import (
    MAX_CHUNK_ENTRIES,
    MAX_CHUNK_RUNS,
    Endpoint,
    Fetch,
    Free,
    Freed,
    Packed,
    Probe,
    ProbeReply,
    ReaderMessage,
    Refused,
    ServerMessage,
)
from vllm_ascend_kv.transport.staging import SLOTS_PER_PEER, Staging

logger = logging.getLogger("vllm.ascend_kv")

REPEAT_SECONDS = 0.25
CONNECT_SECONDS = 20.0
LAST_CONNECT_SECONDS = 3.0
MIN_CHUNK_BYTES = 2 << 20
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 100e-6, 5e-3

_chunk_numbers = itertools.count()


class PendingRead:
    """One call of `Mover.read`.

    1. The peer's reader queues it, and connects if it has no link yet.
    2. Its plans are cut into pieces, which start in turn with other reads' pieces. A piece is read directly from cache
       to cache, or is a `_StagedChunk`.
    3. It ends when every direct transfer has ended and the peer has confirmed every chunk. After a failure or `cancel`,
       only the direct transfers are waited for.
    4. `report` calls `done`, once.

    Any thread may call `cancel`. Once the read is posted, everything else belongs to the reader's thread.
    """

    def __init__(self, plans: Sequence[Plan], done: Callable[[ReadError | None], None]) -> None:
        self.plans, self.done = list(plans), done
        self.reader: PeerReader | None = None
        self.pieces: Iterator[RunBatch | Plan] = iter(())  # A batch is read directly, a plan through staging.
        self.next_piece: RunBatch | Plan | None = None
        self.chunks = 0  # Staged chunks that have started and not yet ended.
        self.direct_transfers = 0  # Those under way. They write straight into the targets.
        self.error: ReadError | None = None

    def cancel(self) -> None:
        """End the read early. `done` is still called, with the cause "cancelled" unless the read has ended already."""
        if reader := self.reader:
            reader.post(partial(reader.fail, self, ReadError("cancelled")))

    def report(self) -> None:
        done, self.done, self.reader = self.done, lambda _: None, None
        try:
            done(self.error)
        except Exception:
            logger.exception("The end of a KV read could not be handled")


@dataclass(slots=True, eq=False)
class _StagedChunk:
    """A piece of a read that passes through a staging slot of ours, and if its sources are short one of the peer's.

    1. Fetching: `request` is a `Fetch`, repeated until step 4 so that the peer's lease lasts.
    2. Packed: the peer has answered with `packed`. The chunk waits for a slot of ours and for room on the link.
    3. In transfer: the link reads the peer's slot into `slot`.
    4. Freeing: `request` is a `Free`. The chunk is unpacked into the cache, and `slot` is given back.
    5. Confirmed: `Freed` names the same lease, so the peer's slot held this chunk throughout. Any other lease fails the
       read.

    Whole blocks that only our side must spread out, as from a higher TP, are read into `slot` from the peer's cache.
    Such a chunk starts at step 2 and ends when it is unpacked, and the peer takes no part.
    """

    read: PendingRead
    plan: Plan
    runs: Plan | None = None  # From the peer's cache to a slot at address 0, if the peer need not pack.
    request: Fetch | Free | None = None  # The latest message about this chunk, repeated until the next step.
    sent: float = 0.0
    packed: Packed | None = None
    slot: int = 0
    transfers: int = 0  # Into `slot`, that have not ended.


class PeerReader:
    """Runs all reads from one peer, on a thread of its own. They take turns, a piece at a time.

    1. It sends `Probe` until the peer replies, and then has the transport connect on a short-lived thread.
    2. It starts pieces and finishes transfers, and repeats the messages that are unanswered.
    3. A failed transfer, a silent peer, idleness or shutdown makes it `stop`. Its thread ends when its transfers have,
       and the link is closed.

    Other threads may only read `has_posted_calls`, and `post` a call for the reader's thread to make.
    """

    def __init__(
        self,
        peer: Endpoint,
        worker: WorkerResources,
        transport: Transport,
        staging: Staging,
        send: Callable[[ReaderMessage], None],
        retire: Callable[["PeerReader", bool], bool],
    ) -> None:
        self.peer, self._worker, self._transport, self._staging = peer, worker, transport, staging
        self._send, self._retire = send, retire
        # Not a SimpleQueue: in Python 3.11 its `get` can block for good when a short timeout passes too soon.
        self._inbox: Queue[Callable[[], None]] = Queue()
        self.post = self._inbox.put
        self._connecting: Future[Link] | None = None
        self._link: Link | None = None
        self._failure: ReadError | None = None
        self._reads: set[PendingRead] = set()
        self._awaiting_turn: deque[PendingRead] = deque()  # Reads that wait for their turn to start a piece.
        self._awaiting_fetch: deque[PendingRead] = deque()  # Reads whose next piece is a chunk.
        self._chunks: dict[int, _StagedChunk] = {}
        self._fetching = 0  # Chunks that have started and have not landed in a slot of ours.
        self._packed: deque[_StagedChunk] = deque()  # Ready on the peer, and waiting for a slot of ours.
        self._slot_batches: deque[tuple[RunBatch, _StagedChunk]] = deque()  # Waiting for room on the link.
        self._transfers: deque[tuple[Poll, list[PendingRead] | _StagedChunk]] = deque()
        self._unanswered_rounds = 0
        self._repeat_seconds = min(REPEAT_SECONDS, worker.options.lease_seconds / 4)
        self._next_round = self._progressed = time.monotonic()

    def run(self) -> None:
        self.post(self._worker.device.enter_thread)
        while self._failure is None or self._transfers or self.has_posted_calls:
            try:
                self._step()
            except Exception as error:
                self.stop(error if isinstance(error, ReadError) else ReadError("transport", repr(error)))
        if self._connecting is not None:
            self._connecting.add_done_callback(_close_link)
            if self._transport.closing:  # A connect should not go on using a transport that is about to close.
                wait([self._connecting], LAST_CONNECT_SECONDS)

    @property
    def has_posted_calls(self) -> bool:
        return not self._inbox.empty()

    def add(self, read: PendingRead) -> None:
        self._reads.add(read)
        if self._failure is not None:
            self.fail(read, self._failure)
        else:
            read.pieces = self._pieces(read.plans)
            self._awaiting_turn.append(read)

    def fail(self, read: PendingRead, error: ReadError) -> None:
        if read not in self._reads or read.error is not None:
            return
        read.error = error
        for queue in (self._awaiting_turn, self._awaiting_fetch):
            if read in queue:
                queue.remove(read)
        for number, chunk in list(self._chunks.items()):
            if chunk.read is read:
                del self._chunks[number]
                if chunk.packed is None:
                    self._fetching -= 1
                self._send(Free(number, 0))
        for chunk in [chunk for chunk in self._packed if chunk.read is read]:
            self._packed.remove(chunk)
            self._fetching -= 1
        abandoned = [chunk for _, chunk in self._slot_batches if chunk.read is read]
        self._slot_batches = deque(queued for queued in self._slot_batches if queued[1].read is not read)
        for chunk in abandoned:
            self._slot_transfer_ended(chunk)
        self._report_if_ended(read)

    def stop(self, error: ReadError) -> None:
        """Fail every read. Later ones get a new reader and a new link, while this one waits for its transfers."""
        self._retire(self, False)
        self._failure = self._failure or error
        for read in list(self._reads):
            self.fail(read, error)

    def receive(self, answer: ServerMessage) -> None:
        if isinstance(answer, ProbeReply):
            return self._connect(answer)
        self._unanswered_rounds = 0
        chunk = self._chunks.get(answer.chunk)
        if chunk is None:
            return
        if isinstance(answer, Packed) and chunk.packed is None:
            chunk.packed = answer
            self._packed.append(chunk)
        elif isinstance(answer, Refused):
            self.fail(chunk.read, ReadError("bad_plan", f"the peer refused to pack: {answer.reason}"))
        elif isinstance(answer, Freed):
            if not isinstance(chunk.request, Free) or answer.lease != chunk.request.lease:
                return self.fail(chunk.read, ReadError("expired", "the peer reclaimed its staging slot"))
            del self._chunks[answer.chunk]
            chunk.read.chunks -= 1
            self._report_if_ended(chunk.read)

    def _step(self) -> None:
        try:
            call = self._inbox.get(timeout=self._inbox_timeout())
            call()
            for _ in range(self._inbox.qsize()):
                call = self._inbox.get()
                call()
        except Empty:
            if not self._reads and not self._transfers and self._retire(self, True):
                self.stop(ReadError("cancelled", "the link was idle"))
        self._start_pieces()
        while self._transfers and self._finish_transfer():
            self._start_pieces()
        if self._reads and (now := time.monotonic()) >= self._next_round:
            self._next_round = now + self._repeat_seconds
            self._repeat_unanswered(now)

    def _inbox_timeout(self) -> float:
        """How long to sleep if nothing is posted.

        Neither a free slot nor a link without `wakes` posts anything. They are polled, less often the longer nothing
        moves.
        """
        if self._packed or (self._transfers and self._link is not None and not self._link.wakes):
            return min(max((time.monotonic() - self._progressed) / 4, MIN_POLL_SECONDS), MAX_POLL_SECONDS)
        return self._repeat_seconds if self._reads or self._transfers else self._transport.idle_seconds

    def _repeat_unanswered(self, now: float) -> None:
        """Send overdue messages again, or raise if the peer has been silent for too long.

        Silence is counted in rounds and not by the clock, so that a pause of this process is not held against the peer.
        """
        overdue: list[ReaderMessage] = [
            chunk.request
            for chunk in self._chunks.values()
            if chunk.request and chunk.sent <= now - self._repeat_seconds
        ]
        limit = self._worker.options.lease_seconds
        if self._connecting is None:
            overdue.append(Probe())
        elif self._link is None:
            limit = CONNECT_SECONDS
        elif not overdue:
            return
        if self._unanswered_rounds * self._repeat_seconds >= limit:
            raise ReadError("peer_silent", f"{self.peer.control.address} has not answered for {limit:g} s")
        self._unanswered_rounds += 1
        for request in overdue:
            self._send(request)

    def _connect(self, reply: ProbeReply) -> None:
        if not reply.serves:
            raise ReadError("incompatible", f"{self.peer.control.address} does not serve KV")
        if self._connecting is None and self._failure is None:
            self._unanswered_rounds = 0
            executor = DaemonExecutor("connect", enter=self._worker.device.enter_thread, quiet=True)
            self._connecting = executor.submit(lambda: self._transport.connect(self.peer, lambda: self.post(_nothing)))
            self._connecting.add_done_callback(lambda link: self.post(partial(self._connected, link)))
            executor.close(wait_seconds=0)

    def _connected(self, link: "Future[Link]") -> None:
        self._link, self._unanswered_rounds = link.result(), 0

    def _pieces(self, plans: list[Plan]) -> Iterator[RunBatch | Plan]:
        """Check that all targets lie in our cache, and then yield direct batches and chunks to stage."""
        assert self._link is not None
        plans = joined(plans)
        read_bytes = sum(plan.nbytes for plan in plans)
        for plan in plans:
            self._staging.check_sources(plan.quantised().reversed())
        for plan in plans:
            # Only staged chunks can be quantised, or have checksums.
            if not plan.repeats and not plan.quantiser and not self._worker.options.verify:
                direct = self._link.reads_directly(plan)
                if direct.any():
                    yield from self._link.batches(plan[direct])
                    plan = plan[~direct]
            if len(plan):
                yield from cut(plan, self._chunk_bytes(plan, read_bytes), MAX_CHUNK_ENTRIES)

    def _chunk_bytes(self, plan: Plan, read_bytes: int) -> int:
        """Large chunks cost least, but a lone read needs several, so that one is packed while another moves."""
        wanted = plan.nbytes if len(self._reads) > 1 else max(read_bytes // SLOTS_PER_PEER, MIN_CHUNK_BYTES)
        wanted = min(wanted, MAX_CHUNK_RUNS * int(plan.length[0])) if plan.repeats else wanted
        limit = min(wanted, self._staging.slot_bytes, self.peer.slot_bytes)
        if plan.quantiser and limit < plan.quantiser.row_bytes:
            raise ValueError(f"a staging slot of {limit} bytes cannot hold one token of a layer: raise 'staging_size'")
        return limit

    def _start_pieces(self) -> None:
        """Start what the link and the slots have room for: packed chunks first, then each read's next piece in turn."""
        if (link := self._link) is None:
            return
        while True:
            if self._slot_batches and len(self._transfers) < link.window:
                self._start(link, *self._slot_batches.popleft())
            elif self._packed and len(self._transfers) < link.window and (slot := self._take_slot()):
                self._queue_transfers(link, self._packed.popleft(), slot)
            elif self._awaiting_fetch and self._fetching < SLOTS_PER_PEER:
                read = self._awaiting_fetch.popleft()
                self._start_chunk(link, read)
                self._await_next_turn(read)
            elif self._awaiting_turn and len(self._transfers) < link.window:
                self._take_turns(link)
            else:
                return

    def _take_turns(self, link: Link) -> None:
        """Give waiting reads a turn each until their batches fill a transfer, and start it."""
        batch, reads, nbytes = RunBatch([], [], []), [], 0
        while self._awaiting_turn and nbytes <= link.join_bytes:
            read = self._awaiting_turn.popleft()
            if read.next_piece is None and not self._cut_next_piece(read):
                continue
            if isinstance(read.next_piece, RunBatch):
                reads.append(read)
                batch.extend(read.next_piece)
                nbytes += sum(read.next_piece.lengths)
            else:  # A `Plan` goes through staging.
                self._awaiting_fetch.append(read)
        if reads:
            self._start(link, batch, reads)
        for read in reads:
            read.direct_transfers += 1
        for read in reads:
            self._await_next_turn(read)

    def _await_next_turn(self, read: PendingRead) -> None:
        if self._cut_next_piece(read):
            self._awaiting_turn.append(read)

    def _take_slot(self) -> int | None:
        return self._staging.incoming.take(self.peer.control)

    def _cut_next_piece(self, read: PendingRead) -> bool:
        """Cut the read's next piece, and return whether there is one."""
        try:
            read.next_piece = next(read.pieces, None)
        except (ValueError, TypeError) as error:
            self.fail(read, ReadError("bad_plan", str(error)))
            return False
        self._report_if_ended(read)
        return read.next_piece is not None

    def _start(self, link: Link, batch: RunBatch, owner: list[PendingRead] | _StagedChunk) -> None:
        self._progressed = time.monotonic()
        try:
            poll = link.start(batch)
        except Exception as error:
            poll = partial(_raise, error)
        self._transfers.append((poll, owner))

    def _start_chunk(self, link: Link, read: PendingRead) -> None:
        plan, verify = read.next_piece, self._worker.options.verify
        assert isinstance(plan, Plan)
        self._fetching += 1
        read.chunks += 1
        if plan.repeats and not verify:  # Only the peer can take the checksum of its cache.
            runs = plan.packing(0).collapsed().merged()
            if not runs.repeats and link.reads_directly(runs).all():
                return self._packed.append(_StagedChunk(read, plan, runs))
        fetch = Fetch.of(next(_chunk_numbers), plan, verify)
        self._chunks[fetch.chunk] = _StagedChunk(read, plan, request=fetch, sent=time.monotonic())
        self._send(fetch)

    def _queue_transfers(self, link: Link, chunk: _StagedChunk, slot: int) -> None:
        if chunk.runs is not None:
            batches = list(link.batches(chunk.runs.shifted(0, slot)))
        else:
            assert chunk.packed is not None
            batches = [RunBatch([chunk.packed.address], [slot], [chunk.plan.nbytes])]
        chunk.slot, chunk.transfers = slot, len(batches)
        self._slot_batches.extend((batch, chunk) for batch in batches)

    def _finish_transfer(self) -> bool:
        """Handle the end of the oldest transfer, or return False if it is still under way."""
        poll, owner = self._transfers[0]
        try:
            if not poll():
                return False
        except Exception as error:
            self.stop(ReadError("transport", f"reading from {self.peer.address} failed: {error}"))
        self._transfers.popleft()
        self._progressed = time.monotonic()
        if isinstance(owner, _StagedChunk):
            self._slot_transfer_ended(owner)
        else:
            for read in owner:
                read.direct_transfers -= 1
                self._report_if_ended(read)
        return True

    def _slot_transfer_ended(self, chunk: _StagedChunk) -> None:
        chunk.transfers -= 1
        if chunk.transfers:
            return
        self._fetching -= 1
        if chunk.read.error is None:
            self._unpack(chunk)
        self._staging.incoming.give_back(self.peer.control, chunk.slot)
        if chunk.runs is not None:
            chunk.read.chunks -= 1
            self._report_if_ended(chunk.read)

    def _unpack(self, chunk: _StagedChunk) -> None:
        if packed := chunk.packed:
            chunk.request, chunk.sent = Free(packed.chunk, packed.lease), time.monotonic()
            self._send(chunk.request)  # Sent first, so that the peer's confirmation travels while we unpack.
        checksum = packed.checksum if packed and self._worker.options.verify else None
        try:
            if not self._staging.unpack(chunk.plan, chunk.slot, checksum):
                self.fail(chunk.read, ReadError("checksum", f"KV from {self.peer.address} arrived damaged"))
        except Exception as error:
            self.fail(chunk.read, ReadError("device", f"unpacking failed: {error}"))

    def _report_if_ended(self, read: PendingRead) -> None:
        """Report a read once nothing more can land in its targets.

        A failed read need not wait for its staged chunks: they land in slots, and are never unpacked.
        """
        ended = read.error is not None or (read.next_piece is None and not read.chunks)
        if ended and not read.direct_transfers and read in self._reads:
            self._reads.remove(read)
            read.report()


def _close_link(link: "Future[Link]") -> None:
    if link.exception() is None:
        link.result().close()


def _nothing() -> None:
    """Posted only to wake the reader's thread."""


def _raise(error: Exception) -> bool:
    raise error
