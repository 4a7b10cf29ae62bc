"""A read, and the transfers into which a `PeerReader` turns it. Those that go from cache to cache are made here."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from vllm_ascend_kv.memory.cutting import RunBatch, joined, unrolled
from vllm_ascend_kv.memory.plan import Plan
from vllm_ascend_kv.transport.base import Link, ReadError

logger = logging.getLogger("vllm.ascend_kv")


class PendingRead:
    """One call of `Mover.read`.

    1. The peer's reader queues it, and connects if it has no link yet.
    2. Its runs are divided between `DirectReads` and `StagedReads`. In each, it takes turns with the other reads.
    3. It ends when every direct transfer has ended and every staged piece is confirmed. After a failure or `cancel`,
       only the direct transfers are waited for.
    4. `report` calls `done`, once.

    Any thread may call `cancel`. Once the read is posted, everything else belongs to the reader's thread.
    """

    def __init__(self, plans: Sequence[Plan], done: Callable[[ReadError | None], None]) -> None:
        self.plans, self.done = list(plans), done
        self.post_failure: Callable[[PendingRead, ReadError], None] | None = None  # To its reader, while it has one.
        self.unfinished = 0  # Staged pieces that are not confirmed, and one more while direct batches are left.
        self.direct_transfers = 0  # Those under way. They write straight into the targets.
        self.error: ReadError | None = None

    @property
    def has_ended(self) -> bool:
        """A failed read need not wait for its staged pieces: they land in slots, and are never unpacked."""
        return (self.error is not None or not self.unfinished) and not self.direct_transfers

    def cancel(self) -> None:
        """End the read early. `done` is still called, with the cause "cancelled" unless the read has ended already."""
        if post_failure := self.post_failure:
            post_failure(self, ReadError("cancelled"))

    def report(self) -> None:
        done, self.done, self.post_failure = self.done, lambda _: None, None
        try:
            done(self.error)
        except Exception:
            logger.exception("The end of a KV read could not be handled")


class Transfer(NamedTuple):
    """One call into a link. `ended` follows when none of it can still land. If it failed, so have its reads by then."""

    batch: RunBatch
    ended: Callable[[], None]


def direct_and_staged(plans: Sequence[Plan], link: Link) -> tuple[list[Plan], list[Plan]]:
    """Divide the runs into those that are better read from cache to cache, and the rest."""
    direct, staged, plain = [], [], []
    for plan in plans:
        if plan.quantiser or (plan.repeats and len(plan) * plan.runs_per_entry > link.few_runs):
            staged.append(plan)
        else:
            plain.append(unrolled(plan))
    for plan in joined(plain):
        is_direct = link.reads_directly(plan)
        if is_direct.all():
            direct.append(plan)
        else:
            direct += [plan[is_direct]] if is_direct.any() else []
            staged.append(plan[~is_direct])
    return direct, staged


class _Turn(NamedTuple):
    """A read's place in the queue, with its next batch and those after it."""

    read: PendingRead
    batch: RunBatch
    later: Iterator[RunBatch]


class DirectReads:
    """The runs that go from one peer's cache straight into ours. Only the reader's thread may call it."""

    def __init__(self, link: Link, report_if_ended: Callable[[PendingRead], None]) -> None:
        self._link, self._report_if_ended = link, report_if_ended
        self._turns: deque[_Turn] = deque()

    def add(self, read: PendingRead, plans: Sequence[Plan]) -> None:
        read.unfinished += 1
        self._await_turn(read, chain.from_iterable(map(self._link.batches, plans)))

    def drop(self, read: PendingRead) -> None:
        self._turns = deque(turn for turn in self._turns if turn.read is not read)

    def next_transfer(self) -> Transfer | None:
        """Give waiting reads a turn each, until their batches fill a transfer."""
        batch, turns, nbytes = RunBatch([], [], []), [], 0
        while self._turns and nbytes <= self._link.join_bytes:
            turns.append(turn := self._turns.popleft())
            batch.extend(turn.batch)
            nbytes += sum(turn.batch.lengths)
        for read, _, later in turns:
            self._await_turn(read, later)
        reads = [turn.read for turn in turns]
        for read in reads:
            read.direct_transfers += 1
        return Transfer(batch, partial(self._transfer_ended, reads)) if reads else None

    def _await_turn(self, read: PendingRead, batches: Iterator[RunBatch]) -> None:
        if batch := next(batches, None):
            self._turns.append(_Turn(read, batch, batches))
        else:
            read.unfinished -= 1

    def _transfer_ended(self, reads: list[PendingRead]) -> None:
        for read in reads:
            read.direct_transfers -= 1
            self._report_if_ended(read)
