"""The reading side of staging: it fills chunks, has the peer pack them, and unpacks what has landed."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from vllm_ascend_kv.memory.cutting import RunBatch, cut
from vllm_ascend_kv.memory.plan import Plan, Region, concatenated
from vllm_ascend_kv.transport.base import Link, ReadError, WorkerResources
from vllm_ascend_kv.transport.messages import (
    MAX_CHUNK_ENTRIES,
    MAX_CHUNK_RUNS,
    Endpoint,
    Fetch,
    Free,
    Freed,
    Packed,
    Queued,
    ReaderMessage,
    Refused,
)
from vllm_ascend_kv.transport.reads import PendingRead, Transfer
from vllm_ascend_kv.transport.staging import SLOTS_PER_CHUNK, Staging

CHUNKS_PER_PEER = 4  # That have started and not landed.
MIN_CHUNK_BYTES = 2 << 20

_chunk_numbers = itertools.count()


class _Piece(NamedTuple):
    """A part of one read that fits a slot on both sides. Pieces of one `shape` can share a chunk."""

    read: PendingRead
    plan: Plan
    nbytes: int
    shape: Hashable


class _Backlog(NamedTuple):
    """A read's pieces that are in no chunk, and how large it wants a chunk to be."""

    pieces: deque[_Piece]
    chunk_bytes: int


@dataclass(slots=True, eq=False)
class _Chunk:
    """Pieces that pass together through slots of ours, and if their sources are short through the peer's.

    1. Fetching: `request` is a `Fetch`, repeated until step 4 so that the peer's lease lasts.
    2. Packed: the peer has answered with `packed`. The chunk waits for `slots`, and then its `batches` wait for room on
       the link. If either side has only one slot for it, the pieces beyond that go back to their reads.
    3. In transfer: the link reads the peer's slots into ours.
    4. Freeing: `request` is a `Free`. The chunk is unpacked into the cache, and `slots` are given back.
    5. Confirmed: `Freed` names the same lease, so the peer's slots held this chunk throughout. Any other lease fails
       its reads.

    Whole blocks that only our side must spread out or quantise are read into `slots` from the peer's cache. Such a
    chunk starts at step 2 and ends when it is unpacked, and the peer takes no part.

    A chunk whose reads have all failed is abandoned. It keeps its slots only until its transfers have ended.
    """

    number: int
    pieces: list[_Piece]
    runs: Plan | None = None  # From the peer's cache to address 0, if the peer need not pack.
    slots: Region | None = None
    request: Fetch | Free | None = None  # The latest message about this chunk, repeated until the next step.
    sent: float = 0.0
    packed: Packed | None = None
    batches: deque[RunBatch] = field(default_factory=deque)
    transfers: int = 0  # Into `slots`, that have started and not ended.

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)

    @property
    def has_landed(self) -> bool:
        return isinstance(self.request, Free)

    def packing(self) -> Plan:
        """From the peer's cache to address 0, in runs as long as its source allows."""
        return concatenated([piece.plan for piece in self.pieces]).packing(0).collapsed()


class StagedReads:
    """The runs that come from one peer through staging. Only the reader's thread may call it.

    A chunk costs much the same host time whatever its size, so it takes as many waiting pieces as fit, of any layers
    and reads.
    """

    def __init__(
        self,
        peer: Endpoint,
        link: Link,
        worker: WorkerResources,
        staging: Staging,
        send: Callable[[ReaderMessage], None],
        fail: Callable[[PendingRead, ReadError], None],
        report_if_ended: Callable[[PendingRead], None],
    ) -> None:
        self._peer, self._link, self._worker, self._staging = peer, link, worker, staging
        self._send, self._fail, self._report_if_ended = send, fail, report_if_ended
        self._backlogs: dict[PendingRead, _Backlog] = {}  # In the order of their turns.
        self._chunks: dict[int, _Chunk] = {}
        self._holding = 0  # Chunks that have slots of ours, abandoned ones too.
        self._is_short_of_slots = False  # Then the peer is asked to pack no more than one slot of ours can take.
        self._awaiting_slots: deque[_Chunk] = deque()
        self._awaiting_link: deque[_Chunk] = deque()

    @property
    def waits_for_others(self) -> bool:
        """Whether nothing can start before another reader gives a slot back."""
        return bool(self._awaiting_slots) and not self._holding

    def add(self, read: PendingRead, plans: Sequence[Plan], is_alone: bool) -> None:
        """Takes one or more plans without empty runs. Raises ValueError if they cannot be cut to fit a slot."""
        chunk_bytes = self._chunk_bytes(plans, is_alone)
        alike: dict[Hashable, list[_Piece]] = {}
        for plan in plans:
            for piece in self._cut(read, plan, chunk_bytes):
                # Equally long pieces of different tensors are quantised together, so they become neighbours.
                alike.setdefault((piece.shape, plan.quantiser and piece.nbytes), []).append(piece)
        pieces = deque(itertools.chain.from_iterable(alike.values()))
        self._backlogs[read] = _Backlog(pieces, chunk_bytes)
        read.unfinished += len(pieces)

    def _chunk_bytes(self, plans: Sequence[Plan], is_alone: bool) -> int:
        """An NPU copies a chunk in less time than it takes to launch the copies, so its chunks are large.

        A CPU does the copying itself. There a lone read needs several, so that one is packed while another moves.
        """
        ours, theirs = self._staging.slot_bytes, self._peer.slot_bytes
        # A checksum is of all that the peer has packed, so with `verify` we could not make do with one slot.
        if self._worker.device.kind == "npu" and not self._worker.options.verify:
            return min(ours * SLOTS_PER_CHUNK, theirs * self._peer.slots_per_chunk)
        share = max(sum(plan.nbytes for plan in plans) // CHUNKS_PER_PEER, MIN_CHUNK_BYTES)
        return min(ours, theirs, share if is_alone else ours)

    def _cut(self, read: PendingRead, plan: Plan, chunk_bytes: int) -> Iterator[_Piece]:
        limit = min(chunk_bytes, self._staging.slot_bytes, self._peer.slot_bytes)
        if plan.repeats:
            limit = min(limit, MAX_CHUNK_RUNS * int(plan.length[0]))
        if plan.quantiser and limit < plan.quantiser.row_bytes:
            raise ValueError(f"a staging slot of {limit} bytes cannot hold one token of a layer: raise 'staging_size'")
        for piece in cut(plan, limit, MAX_CHUNK_ENTRIES):
            shape = piece.repeats and (piece.repeats, int(piece.length[0])), plan.quantiser and plan.quantiser.dtype
            yield _Piece(read, piece, piece.nbytes, shape)

    def drop(self, read: PendingRead) -> None:
        """Forget a read that has failed."""
        self._backlogs.pop(read, None)
        for chunk in list(self._chunks.values()):
            self._abandon_if_unwanted(chunk)

    def start_chunks(self) -> None:
        """Give slots to the chunks that wait for them, and fill new chunks."""
        while True:
            if self._awaiting_slots and self._take_slots(self._awaiting_slots[0]):
                self._await_link(self._awaiting_slots.popleft())
            elif self._backlogs and sum(not chunk.has_landed for chunk in self._chunks.values()) < CHUNKS_PER_PEER:
                self._start(_Chunk(next(_chunk_numbers), self._next_pieces()))
            else:
                return

    def _next_pieces(self) -> list[_Piece]:
        """What fits one chunk, from the front of each backlog in turn. The pieces stay where they are."""
        pieces: list[_Piece] = []
        room, entries, runs = next(iter(self._backlogs.values())).chunk_bytes, 0, 0
        self._is_short_of_slots &= self._staging.incoming.is_crowded_for(self._peer.control)
        if self._is_short_of_slots:
            room = self._staging.slot_bytes
        for backlog in self._backlogs.values():
            before = len(pieces)
            for piece in backlog.pieces:
                with_it = entries + len(piece.plan), runs + len(piece.plan) * piece.plan.runs_per_entry
                fits = piece.nbytes <= room and with_it[0] <= MAX_CHUNK_ENTRIES and with_it[1] <= MAX_CHUNK_RUNS
                if pieces and not (fits and piece.shape == pieces[0].shape):
                    break
                pieces.append(piece)
                room, (entries, runs) = room - piece.nbytes, with_it
            if len(pieces) == before:
                break
        return pieces

    def _start(self, chunk: _Chunk) -> None:
        self._chunks[chunk.number] = chunk
        for read, pieces in itertools.groupby(chunk.pieces, lambda piece: piece.read):
            backlog = self._backlogs.pop(read)
            for _ in pieces:
                backlog.pieces.popleft()
            if backlog.pieces:
                self._backlogs[read] = backlog
        packing, verify = chunk.packing(), self._worker.options.verify
        # Only the peer can take the checksum of its cache.
        if chunk.pieces[0].plan.repeats and not packing.repeats and not verify:
            runs = packing.merged()
            if self._link.reads_directly(runs).all():
                chunk.runs = runs
                return self._awaiting_slots.append(chunk)
        first_entries = sum(len(piece.plan) for piece in _fitting(chunk.pieces, self._peer.slot_bytes))
        self._ask(chunk, Fetch.of(chunk.number, packing, verify, first_entries))

    def _ask(self, chunk: _Chunk, request: Fetch | Free) -> None:
        chunk.request, chunk.sent = request, time.monotonic()
        self._send(request)

    def unanswered_since(self, moment: float) -> list[ReaderMessage]:
        return [chunk.request for chunk in self._chunks.values() if chunk.request and chunk.sent <= moment]

    def receive(self, answer: Queued | Packed | Refused | Freed) -> None:
        chunk = self._chunks.get(answer.chunk)
        if chunk is None or chunk.request is None:
            return
        if isinstance(answer, Packed) and chunk.packed is None:
            self._on_packed(chunk, answer)
        elif isinstance(answer, Refused):
            self._fail_reads(chunk, ReadError("bad_plan", f"the peer refused to pack: {answer.reason}"))
        elif isinstance(answer, Freed):
            if isinstance(chunk.request, Free) and answer.lease == chunk.request.lease:
                self._finish(chunk)
            else:
                self._fail_reads(chunk, ReadError("expired", "the peer reclaimed its staging slot"))

    def _on_packed(self, chunk: _Chunk, packed: Packed) -> None:
        chunk.packed = packed
        self._awaiting_slots.append(chunk)
        if packed.is_partial:
            self._shorten(chunk, self._peer.slot_bytes)
            self._abandon_if_unwanted(chunk)

    def _shorten(self, chunk: _Chunk, nbytes: int) -> None:
        """Give the pieces beyond so many bytes back to their reads."""
        pieces, chunk.pieces = chunk.pieces, _fitting(chunk.pieces, nbytes)
        for piece in reversed(pieces[len(chunk.pieces) :]):
            if piece.read.error is None:
                backlog = self._backlogs.setdefault(piece.read, _Backlog(deque(), self._chunk_bytes((), False)))
                backlog.pieces.appendleft(piece)
        if chunk.runs is not None:
            chunk.runs = chunk.packing().merged()

    def _take_slots(self, chunk: _Chunk) -> bool:
        """A reader that holds slots waits for those to come back. One that holds none makes do with one."""
        incoming, peer = self._staging.incoming, self._peer.control
        chunk.slots = incoming.take(peer, chunk.nbytes)
        if chunk.slots is None and not self._holding:
            chunk.slots = incoming.take(peer, self._staging.slot_bytes)
        self._holding += chunk.slots is not None
        return chunk.slots is not None

    def _await_link(self, chunk: _Chunk) -> None:
        assert chunk.slots
        if chunk.nbytes > chunk.slots.size:
            self._is_short_of_slots = True
            self._shorten(chunk, chunk.slots.size)
        if chunk.runs is not None:
            chunk.batches.extend(self._link.batches(chunk.runs.shifted(0, chunk.slots.start)))
        else:
            assert chunk.packed
            chunk.batches.append(RunBatch([chunk.packed.address], [chunk.slots.start], [chunk.nbytes]))
        self._awaiting_link.append(chunk)
        self._abandon_if_unwanted(chunk)

    def next_transfer(self) -> Transfer | None:
        if not self._awaiting_link:
            return None
        chunk = self._awaiting_link[0]
        batch = chunk.batches.popleft()
        chunk.transfers += 1
        if not chunk.batches:
            self._awaiting_link.popleft()
        return Transfer(batch, partial(self._transfer_ended, chunk))

    def _transfer_ended(self, chunk: _Chunk) -> None:
        chunk.transfers -= 1
        if chunk.transfers or chunk.batches:
            return
        error = self._unpack(chunk) if chunk.number in self._chunks else None
        self._give_back(chunk)
        if error:
            self._fail_reads(chunk, error)
        elif chunk.number in self._chunks and chunk.request is None:
            self._finish(chunk)

    def _unpack(self, chunk: _Chunk) -> ReadError | None:
        assert chunk.slots
        if packed := chunk.packed:  # Sent first, so that the peer's confirmation travels while we unpack.
            self._ask(chunk, Free(packed.chunk, packed.lease))
        checksum = packed.checksum if packed and self._worker.options.verify else None
        plans, wanted = [piece.plan for piece in chunk.pieces], [piece.read.error is None for piece in chunk.pieces]
        try:
            is_intact = self._staging.unpack(plans, wanted, chunk.slots.start, checksum)
        except Exception as error:
            return ReadError("device", f"unpacking failed: {error}")
        return None if is_intact else ReadError("checksum", f"KV from {self._peer.address} arrived damaged")

    def _finish(self, chunk: _Chunk) -> None:
        del self._chunks[chunk.number]
        for piece in chunk.pieces:
            piece.read.unfinished -= 1
            self._report_if_ended(piece.read)

    def _fail_reads(self, chunk: _Chunk, error: ReadError) -> None:
        for piece in chunk.pieces:
            self._fail(piece.read, error)

    def _abandon_if_unwanted(self, chunk: _Chunk) -> None:
        if any(piece.read.error is None for piece in chunk.pieces):
            return
        del self._chunks[chunk.number]
        if chunk.request:
            self._send(Free(chunk.number, 0))
        chunk.batches.clear()
        for queue in (self._awaiting_slots, self._awaiting_link):
            if chunk in queue:
                queue.remove(chunk)
        if not chunk.transfers:
            self._give_back(chunk)

    def _give_back(self, chunk: _Chunk) -> None:
        if chunk.slots:
            self._staging.incoming.give_back(self._peer.control, chunk.slots)
            self._holding -= 1
            chunk.slots = None


def _fitting(pieces: list[_Piece], nbytes: int) -> list[_Piece]:
    """The first pieces, as far as they fit."""
    ends = itertools.accumulate(piece.nbytes for piece in pieces)
    return [piece for piece, end in zip(pieces, ends, strict=True) if end <= nbytes]
