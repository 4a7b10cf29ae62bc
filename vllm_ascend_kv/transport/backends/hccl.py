"""The two-sided transport. The reader asks for a staging slot and the peer sends it, over a pair of their own."""

import logging
import os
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
from vllm_ascend_kv.transport.backends.hccl_group import MAX_KEYS, RECEIVER, SENDER, TIMEOUT_SECONDS, PairGroup
from vllm_ascend_kv.transport.base import BlockingLink, Link, Poll, ReadError, Transport, WorkerResources
from vllm_ascend_kv.transport.messages import Endpoint

logger = logging.getLogger("vllm.ascend_kv")

MAX_PAIRS = 256
JOIN_REPEAT_SECONDS = 0.02

_Keys = Annotated[dict[Text, Annotated[bytes, msgspec.Meta(max_length=1 << 14)]], msgspec.Meta(max_length=MAX_KEYS)]


class _PairMessage(Message, frozen=True):
    pair: Text


class Join(_PairMessage, frozen=True):
    """Repeated by the reader until the pair works."""

    keys: _Keys


class Joining(_PairMessage, frozen=True):
    """The sender is setting up this pair, and no other."""

    keys: _Keys


class Pull(_PairMessage, frozen=True):
    """Transfers have no tags, so the sender keeps to the order of the numbers. Repeated until the bytes arrive."""

    number: Number
    address: Number
    length: Number


class Leave(_PairMessage, frozen=True):
    pass


GroupMessage = Join | Joining | Pull | Leave


class _Sender:
    """The serving end of a pair."""

    def __init__(self, transport: "_Hccl", name: str) -> None:
        self._transport = transport
        self.pair = PairGroup(name, SENDER, transport.site.host, transport.site.device)
        self.has_turn = self.ended = False
        self.heard = time.monotonic()
        self._next = 0
        self._early: dict[int, torch.Tensor] = {}
        self._worker = DaemonExecutor("sender", enter=transport.site.device.enter_thread, quiet=True)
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
        with self._transport.turn():
            if not self.ended:
                self.has_turn = True
                self.pair.open(self._transport.scratch)

    def _run(self, call: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                if not self.ended:
                    call()
            except Exception as error:
                logger.warning("Dropping the link to a KV reader: %s", error)
                self.ended = True

        self._worker.submit(guarded)


class _Receiver(BlockingLink):
    def __init__(self, transport: "_Hccl", peer: Peer, wake: Callable[[], None]) -> None:
        super().__init__(transport.site.device, wake)
        self.name = secrets.token_hex(8)
        self.pair = PairGroup(self.name, RECEIVER, transport.site.host, transport.site.device)
        self.peer_has_turn: Future[None] = Future()
        self._transport, self._peer = transport, peer
        self._send = partial(transport.channel.send, peer)
        self._pulls: dict[int, Pull] = {}
        self._asked = self._received = 0

    def open(self) -> None:
        """Both turns are taken in the order of the boot ids, or workers that join each other could deadlock."""
        if self._peer.boot < self._transport.channel.me.boot:
            self._join_until(self.peer_has_turn, time.monotonic() + TIMEOUT_SECONDS)
        with self._transport.turn():
            self._join_until(self.peer_has_turn, time.monotonic() + TIMEOUT_SECONDS)
            self._join_until(self._worker.submit(partial(self.pair.open, self._transport.scratch)), float("inf"))

    def _join_until(self, step: "Future[None]", deadline: float) -> None:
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


class _Hccl(Transport):
    def __init__(self, site: WorkerResources) -> None:
        if site.device.kind == "npu" and os.environ.get("RANK_TABLE_FILE"):
            raise ValueError("the transport 'hccl' cannot join workers outside RANK_TABLE_FILE; unset it")
        self.site = site
        self.scratch = site.device.allocate(64).tensor
        self.receivers: dict[str, _Receiver] = {}
        self._senders: dict[tuple[Peer, str], _Sender] = {}
        self._ended: dict[tuple[Peer, str], None] = {}  # So that a late Join does not take the turn again.
        self._turn = threading.Lock()
        self.channel = Channel(GroupMessage, site.host, site.options.port_range(), site.trust)
        self.address, self.details = self.channel.me.address, self.channel.me.boot.encode()
        self.channel.start(self._on_message, self._on_tick)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """HCCL cannot set up two groups on one device at once."""
        if not self._turn.acquire(timeout=2 * TIMEOUT_SECONDS):
            raise TimeoutError("another peer's group is still being set up")
        try:
            yield
        finally:
            self._turn.release()

    def staged(self, address: int, length: int) -> torch.Tensor:
        region = self.site.staging.region
        if not region.start <= address < address + length <= region.end:
            raise ValueError(f"{length} bytes at {address:#x} are not staging memory")
        return self.site.staging.tensor[address - region.start : address - region.start + length]

    def connect(self, peer: Endpoint, wake: Callable[[], None]) -> Link:
        sender = Peer(peer.address, peer.details.decode())
        if sender == self.channel.me:
            raise ReadError("incompatible", "with the transport 'hccl' a worker cannot read from itself")
        receiver = _Receiver(self, sender, wake)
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
                if not receiver.peer_has_turn.done():
                    receiver.peer_has_turn.set_result(None)
        elif isinstance(message, Leave):
            self._end(key)
        elif isinstance(message, Join):
            if sender is None and key not in self._ended and len(self._senders) < MAX_PAIRS:
                sender = self._senders[key] = _Sender(self, message.pair)
            if sender is not None and sender.has_turn:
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
        forgotten = time.monotonic() - 1.1 * self.idle_seconds  # A live reader would have left by now.
        for key in [key for key, sender in self._senders.items() if sender.ended or sender.heard < forgotten]:
            self._end(key)

    def _end(self, key: tuple[Peer, str]) -> None:
        if sender := self._senders.pop(key, None):
            sender.end()
        self._ended[key] = None
        if len(self._ended) > MAX_PAIRS:
            del self._ended[next(iter(self._ended))]


open_transport = _Hccl
