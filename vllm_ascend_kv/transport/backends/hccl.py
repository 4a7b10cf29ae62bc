"""The transport `hccl`. It is two-sided: the reader asks for a staging slot, and the peer sends it.

Each reader and peer form a pair, with a group of their own. A pair's life:

1. The reader makes a `_PairReceiver`, and repeats `Join` with its group's rendezvous keys.
2. The peer makes a `_PairSender`. Once that has its worker's set-up lock, each `Join` is answered with `Joining` and
   the peer's keys.
3. The reader takes its own set-up lock: after the first `Joining` if the peer's boot id is the lower, and otherwise
   before the first `Join`. All workers thus lock in one order, and two that join each other cannot deadlock.
4. Both sides open the group, make a first transfer, and release their locks.
5. For each chunk the reader sends `Pull` and receives, and the peer sends.
6. The reader's `Leave`, a failure or a long silence ends the pair.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import msgspec
import torch

from vllm_ascend_kv.control.channel import Channel, OtherVersion, Peer
from vllm_ascend_kv.control.messages import Message, Number, Text
from vllm_ascend_kv.memory.cutting import RunBatch
from vllm_ascend_kv.threads import DaemonExecutor
from vllm_ascend_kv.transport.backends.hccl_group import (
    MAX_KEYS,
    RECEIVER,
    SENDER,
    TIMEOUT_SECONDS,
    PairGroup,
    group_maker,
)
from vllm_ascend_kv.transport.base import BlockingLink, Link, Poll, ReadError, Transport, WorkerResources
from vllm_ascend_kv.transport.messages import Endpoint

logger = logging.getLogger("vllm.ascend_kv")

MAX_PAIRS = 256
JOIN_REPEAT_SECONDS = 0.02

_Keys = Annotated[dict[Text, Annotated[bytes, msgspec.Meta(max_length=1 << 14)]], msgspec.Meta(max_length=MAX_KEYS)]


class _PairMessage(Message, frozen=True):
    """A message about the pair that the reader has given this random name."""

    pair: Text


class Join(_PairMessage, frozen=True):
    """Asks the peer to set up a pair. The reader repeats it, with its rendezvous keys so far, until the pair works."""

    keys: _Keys


class Joining(_PairMessage, frozen=True):
    """Answers `Join` with the sender's rendezvous keys, once the sender is setting up this pair and no other."""

    keys: _Keys


class Pull(_PairMessage, frozen=True):
    """Asks the sender for bytes of its staging buffer. It is repeated until they arrive.

    HCCL matches sends and receives by their order alone, so the sender keeps to the order of `number`.
    """

    number: Number
    address: Number
    length: Number


class Leave(_PairMessage, frozen=True):
    """Tells the sender that the reader has closed the pair."""


GroupMessage = Join | Joining | Pull | Leave


class _PairSender:
    """The serving end of a pair.

    The channel's thread calls `pull` and `end`, and so may `close` once that thread has stopped. The blocking calls
    into the group run on a thread of the sender's own.
    """

    def __init__(self, transport: "_HcclTransport") -> None:
        self._transport = transport
        self.pair = transport.make_group(SENDER)
        self.setup_began = self.ended = False
        self.heard = time.monotonic()
        self._next = 0  # The number of the pull to send next.
        self._early: dict[int, torch.Tensor] = {}  # Pulls that came before an earlier one, by number.
        self._worker = DaemonExecutor("sender", enter=transport.worker.device.enter_thread, quiet=True)
        self._run(self._open)

    def pull(self, pull: Pull) -> None:
        self.heard = time.monotonic()
        if self._next <= pull.number < self._next + Link.window:
            self._early[pull.number] = self._transport.staged(pull.address, pull.length)
        while self._next in self._early:
            self._run(partial(self.pair.move, self._early.pop(self._next)))
            self._next += 1

    def end(self, wait_seconds: float = 0.0) -> None:
        self.ended = True
        self._worker.submit(self.pair.close)
        self._worker.close(wait_seconds)

    def _open(self) -> None:
        with self._transport.setup_lock():
            if not self.ended:
                self.setup_began = True
                self._transport.set_up(self.pair)

    def _run(self, call: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                if not self.ended:
                    call()
            except Exception as error:
                logger.warning("Dropping the link to a KV reader: %s", error)
                self.ended = True

        self._worker.submit(guarded)


class _PairReceiver(BlockingLink):
    """The reading end of a pair.

    The connecting thread calls `open`, the reader's thread `start`, and the link's own thread `read` and `disconnect`.
    The channel's thread calls `repeat_pulls`, and passes on what `Joining` says.
    """

    def __init__(self, transport: "_HcclTransport", peer: Peer, wake: Callable[[], None]) -> None:
        super().__init__(transport.worker.device, wake)
        self.name = secrets.token_hex(8)
        self.pair = transport.make_group(RECEIVER)
        self.peer_setup_began: Future[None] = Future()
        self._transport, self._peer = transport, peer
        self._send = partial(transport.channel.send, peer)
        self._pulls: dict[int, Pull] = {}
        self._asked = self._received = 0

    def open(self) -> None:
        """Set the pair up, taking the two workers' set-up locks in the order of their boot ids."""
        if self._peer.boot < self._transport.channel.me.boot:
            self._join_until(self.peer_setup_began, time.monotonic() + TIMEOUT_SECONDS)
        with self._transport.setup_lock():
            self._join_until(self.peer_setup_began, time.monotonic() + TIMEOUT_SECONDS)
            self._join_until(self._worker.submit(partial(self._transport.set_up, self.pair)), float("inf"))

    def _join_until(self, step: "Future[None]", deadline: float) -> None:
        """Repeat `Join` until `step` is done."""
        while not step.done():
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self._peer.address} did not begin to set up a group")
            self._send(Join(self.name, self.pair.our_keys()))
            wait([step], JOIN_REPEAT_SECONDS)
        step.result()

    def start(self, batch: RunBatch) -> Poll:
        pull = self._pulls[self._asked] = Pull(self.name, self._asked, batch.sources[0], batch.lengths[0])
        self._asked += 1
        self._send(pull)
        return super().start(batch)

    def read(self, batch: RunBatch) -> None:
        try:
            self.pair.move(self._transport.staged(batch.targets[0], batch.lengths[0]))
        except Exception:
            self.pair.close()
            raise
        del self._pulls[self._received]
        self._received += 1

    def repeat_pulls(self) -> None:
        for pull in list(self._pulls.values()):
            self._send(pull)

    def disconnect(self) -> None:
        self._transport.receivers.pop(self.name, None)
        self._send(Leave(self.name))
        self.pair.close()


class _HcclTransport(Transport):
    """Both ends of all this worker's pairs, with a control channel of its own whose thread handles their messages."""

    def __init__(self, worker: WorkerResources) -> None:
        self.worker = worker
        self.make_group = group_maker(worker.host, worker.device)
        self._scratch = worker.device.allocate(64).tensor
        self.receivers: dict[str, _PairReceiver] = {}
        self._senders: dict[tuple[Peer, str], _PairSender] = {}
        # Recently ended pairs, so that a late Join does not start their set-up again.
        self._ended: dict[tuple[Peer, str], None] = {}
        self._setup_lock = threading.Lock()
        self.channel = Channel(GroupMessage, worker.host, worker.options.port_range(), worker.trust)
        self.address, self.details = self.channel.me.address, self.channel.me.boot.encode()
        self.channel.start(self._on_message, self._on_tick)

    @contextmanager
    def setup_lock(self) -> Iterator[None]:
        """Held while a group is set up, because HCCL cannot set up two on one device at once."""
        if not self._setup_lock.acquire(timeout=2 * TIMEOUT_SECONDS):
            raise TimeoutError("another peer's group is still being set up")
        try:
            yield
        finally:
            self._setup_lock.release()

    def set_up(self, group: PairGroup) -> None:
        """Open a group, under the set-up lock. HCCL makes its link only in the first transfer, so that belongs here."""
        group.open()
        group.move(self._scratch)

    def staged(self, address: int, length: int) -> torch.Tensor:
        """These bytes of the staging buffer as a tensor. Raises ValueError if they lie outside it."""
        region = self.worker.staging.region
        if not region.start <= address < address + length <= region.end:
            raise ValueError(f"{length} bytes at {address:#x} are not staging memory")
        return self.worker.staging.tensor[address - region.start : address - region.start + length]

    def connect(self, peer: Endpoint, wake: Callable[[], None]) -> Link:
        sender = Peer(peer.address, peer.details.decode())
        if sender == self.channel.me:
            raise ReadError("incompatible", "with the transport 'hccl' a worker cannot read from itself")
        receiver = _PairReceiver(self, sender, wake)
        self.receivers[receiver.name] = receiver
        try:
            receiver.open()
        except BaseException:
            receiver.close()
            raise
        return receiver

    def close(self) -> None:
        self.channel.close()
        for sender in self._senders.values():
            sender.end(wait_seconds=TIMEOUT_SECONDS)

    def _on_message(self, peer: Peer, message: GroupMessage | OtherVersion) -> None:
        if isinstance(message, OtherVersion):
            return
        key = peer, message.pair
        sender = self._senders.get(key)
        if isinstance(message, Joining):
            if receiver := self.receivers.get(message.pair):
                receiver.pair.learn(message.keys)
                if not receiver.peer_setup_began.done():
                    receiver.peer_setup_began.set_result(None)
        elif isinstance(message, Leave):
            self._end(key)
        elif isinstance(message, Join):
            if sender is None and key not in self._ended and len(self._senders) < MAX_PAIRS:
                sender = self._senders[key] = _PairSender(self)
            if sender is not None and sender.setup_began:
                sender.pair.learn(message.keys)
                self.channel.send(peer, Joining(message.pair, sender.pair.our_keys()))
        elif sender is not None:
            try:
                sender.pull(message)
            except ValueError as error:
                logger.warning("Dropping the link to the KV reader %s: %s", peer.address, error)
                self._end(key)

    def _on_tick(self) -> None:
        for receiver in list(self.receivers.values()):
            receiver.repeat_pulls()
        # A live reader sends Leave once its link has been idle for `idle_seconds`, so a longer silence means a dead
        # one.
        forgotten = time.monotonic() - 1.1 * self.idle_seconds
        for key in [key for key, sender in self._senders.items() if sender.ended or sender.heard < forgotten]:
            self._end(key)

    def _end(self, key: tuple[Peer, str]) -> None:
        if sender := self._senders.pop(key, None):
            sender.end()
        self._ended[key] = None
        if len(self._ended) > MAX_PAIRS:
            del self._ended[next(iter(self._ended))]


open_transport = _HcclTransport
