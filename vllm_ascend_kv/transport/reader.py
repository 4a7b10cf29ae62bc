"""The reading side: one thread for each peer, so that a stalled peer holds up nobody else."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import Empty, Queue
from typing import NamedTuple

from vllm_ascend_kv.memory.cutting import joined
from vllm_ascend_kv.threads import DaemonExecutor
from vllm_ascend_kv.transport.base import Link, Poll, ReadError, Transport, WorkerResources
from vllm_ascend_kv.transport.chunks import StagedReads
from vllm_ascend_kv.transport.messages import Endpoint, Probe, ProbeReply, ReaderMessage, ServerMessage
from vllm_ascend_kv.transport.reads import DirectReads, PendingRead, Transfer, direct_and_staged
from vllm_ascend_kv.transport.staging import Staging

REPEAT_SECONDS = 0.25
CONNECT_SECONDS = 20.0
LAST_CONNECT_SECONDS = 3.0
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 100e-6, 5e-3


class _Connection(NamedTuple):
    """A link, and the two kinds of work that share it."""

    link: Link
    direct: DirectReads
    staged: StagedReads


class PeerReader:
    """Runs all reads from one peer, on a thread of its own. They take turns, a transfer at a time.

    1. It sends `Probe` until the peer replies, and then has the transport connect on a short-lived thread.
    2. It starts and finishes transfers, and repeats the messages that are unanswered.
    3. A failed transfer, a silent peer, idleness or shutdown makes it `stop`. Its thread ends when its transfers have,
       and the link is closed.

    Other threads may only read `has_posted_calls`, `submit` a read, and `post` a call for the reader's thread.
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
        self._connection: _Connection | None = None
        self._failure: ReadError | None = None
        self._reads: dict[PendingRead, None] = {}  # In the order of their arrival.
        self._transfers: deque[tuple[Poll, Transfer]] = deque()
        self._is_direct_turn = False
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

    def submit(self, read: PendingRead) -> None:
        read.post_failure = lambda *arguments: self.post(partial(self._fail, *arguments))
        self.post(partial(self._add, read))

    def _add(self, read: PendingRead) -> None:
        self._reads[read] = None
        if self._failure is not None:
            self._fail(read, self._failure)
        elif self._connection:
            self._begin(self._connection, read)

    def _begin(self, connection: _Connection, read: PendingRead) -> None:
        """Check that all targets lie in our cache, and queue the runs."""
        try:
            plans = joined(read.plans)
            self._staging.check_sources([plan.quantised().reversed() for plan in plans])
            # Only staged chunks have checksums.
            direct, staged = ([], plans) if self._worker.options.verify else direct_and_staged(plans, connection.link)
            if staged:
                connection.staged.add(read, staged, is_alone=len(self._reads) == 1)
            connection.direct.add(read, direct)
        except (ValueError, TypeError) as error:
            self._fail(read, ReadError("bad_plan", str(error)))
        self._report_if_ended(read)

    def _fail(self, read: PendingRead, error: ReadError) -> None:
        if read not in self._reads or read.error is not None:
            return
        read.error = error
        if self._connection:
            self._connection.direct.drop(read)
            self._connection.staged.drop(read)
        self._report_if_ended(read)

    def stop(self, error: ReadError) -> None:
        """Fail every read. Later ones get a new reader and a new link, while this one waits for its transfers."""
        self._retire(self, False)
        self._failure = self._failure or error
        for read in list(self._reads):
            self._fail(read, error)

    def receive(self, answer: ServerMessage) -> None:
        if isinstance(answer, ProbeReply):
            return self._connect(answer)
        self._unanswered_rounds = 0
        if self._connection:
            self._connection.staged.receive(answer)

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
        self._start_transfers()
        while self._transfers and self._finish_transfer():
            self._start_transfers()
        if self._reads and (now := time.monotonic()) >= self._next_round:
            self._next_round = now + self._repeat_seconds
            self._repeat_unanswered(now)

    def _inbox_timeout(self) -> float:
        """How long to sleep if nothing is posted.

        Neither another reader's free slot nor a link without `wakes` posts anything. They are polled, less often the
        longer nothing moves.
        """
        connection = self._connection
        if connection and (connection.staged.waits_for_others or (self._transfers and not connection.link.wakes)):
            return min(max((time.monotonic() - self._progressed) / 4, MIN_POLL_SECONDS), MAX_POLL_SECONDS)
        return self._repeat_seconds if self._reads or self._transfers else self._transport.idle_seconds

    def _repeat_unanswered(self, now: float) -> None:
        """Send overdue messages again, or raise if the peer has been silent for too long.

        Silence is counted in rounds and not by the clock, so that a pause of this process is not held against the peer.
        """
        overdue: list[ReaderMessage] = []
        limit = self._worker.options.lease_seconds
        if self._connecting is None:
            overdue.append(Probe())
        elif self._connection is None:
            limit = CONNECT_SECONDS
        elif not (overdue := self._connection.staged.unanswered_since(now - self._repeat_seconds)):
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

    def _connected(self, connecting: "Future[Link]") -> None:
        link, self._unanswered_rounds = connecting.result(), 0
        staged = StagedReads(
            self.peer, link, self._worker, self._staging, self._send, self._fail, self._report_if_ended
        )
        self._connection = _Connection(link, DirectReads(link, self._report_if_ended), staged)
        for read in list(self._reads):
            self._begin(self._connection, read)

    def _start_transfers(self) -> None:
        """Start what the slots and the link have room for. Direct and staged transfers alternate."""
        if self._connection is None:
            return
        link, direct, staged = self._connection
        staged.start_chunks()
        while len(self._transfers) < link.window:
            first, second = (direct, staged) if self._is_direct_turn else (staged, direct)
            if (transfer := first.next_transfer() or second.next_transfer()) is None:
                return
            self._is_direct_turn, self._progressed = not self._is_direct_turn, time.monotonic()
            try:
                poll = link.start(transfer.batch)
            except Exception as error:
                poll = partial(_raise, error)
            self._transfers.append((poll, transfer))

    def _finish_transfer(self) -> bool:
        """Handle the end of the oldest transfer, or return False if it is still under way."""
        poll, transfer = self._transfers[0]
        try:
            if not poll():
                return False
        except Exception as error:
            self.stop(ReadError("transport", f"reading from {self.peer.address} failed: {error}"))
        self._transfers.popleft()
        self._progressed = time.monotonic()
        transfer.ended()
        return True

    def _report_if_ended(self, read: PendingRead) -> None:
        if read.has_ended and read in self._reads:
            del self._reads[read]
            read.report()


def _close_link(link: "Future[Link]") -> None:
    if link.exception() is None:
        link.result().close()


def _nothing() -> None:
    """Posted only to wake the reader's thread."""


def _raise(error: Exception) -> bool:
    raise error
