"""Control messages over ZeroMQ. Sending never blocks and may lose a message, so protocols repeat themselves."""

import contextlib
import logging
import resource
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import msgspec
import zmq

from vllm_ascend_kv.control.addresses import join_address, split_address
from vllm_ascend_kv.control.trust import Trust

logger = logging.getLogger("vllm.ascend_kv")

PROTOCOL_VERSION = 2
MAX_MESSAGE_BYTES = 16 << 20
MAX_PEERS = 4096
MAX_QUEUED_MESSAGES = 4096
TICK_SECONDS = 0.25
IDLE_PEER_SECONDS = 60.0
_SIGNATURE_PURPOSE = "control"
# File descriptors: our socket takes two and the peer's connection to us one. One is left for the rest of the process.
_FILES_PER_PEER = 4


class Peer(msgspec.Struct, frozen=True, array_like=True):
    """A process's control channel.

    `boot` is random, so a restarted process is another peer. An empty `boot` means whoever listens at `address`.
    """

    address: Annotated[str, msgspec.Meta(max_length=64)]
    boot: Annotated[str, msgspec.Meta(max_length=64)] = ""

    def __post_init__(self) -> None:
        split_address(self.address)


class OtherVersion(msgspec.Struct, frozen=True):
    """Delivered in place of a message from a peer that speaks another protocol version."""

    theirs: int
    ours: int


class _Envelope(msgspec.Struct, array_like=True):
    """Wraps every message. Its format never changes, so that any two releases can read each other's version."""

    version: int
    sender: Peer
    recipient_boot: str
    body: bytes


class Codec:
    """Frames messages of one msgspec type: the signature's length, the signature, the envelope."""

    def __init__(self, message_type: Any, me: Peer, trust: Trust, version: int = PROTOCOL_VERSION) -> None:
        self._me, self._trust, self._version = me, trust, version
        self._envelopes = msgspec.msgpack.Decoder(_Envelope)
        self._messages = msgspec.msgpack.Decoder(message_type)

    def encode(self, recipient: Peer, message: Any) -> bytes:
        body = b"" if isinstance(message, OtherVersion) else msgspec.msgpack.encode(message)
        envelope = msgspec.msgpack.encode(_Envelope(self._version, self._me, recipient.boot, body))
        signature = self._trust.sign(_SIGNATURE_PURPOSE, envelope)
        return bytes([len(signature)]) + signature + envelope

    def decode(self, frame: bytes) -> tuple[Peer, Any, bool]:
        """Return the sender, the message, and whether to tell the sender our version. Raises only ValueError."""
        split = 1 + (frame[0] if frame else 0)
        if not self._trust.verify(_SIGNATURE_PURPOSE, frame[split:], frame[1:split]):
            raise ValueError("its signature is wrong; ASCEND_KV_SECRET must be the same everywhere")
        try:
            envelope = self._envelopes.decode(frame[split:])
            if envelope.recipient_boot not in ("", self._me.boot):
                raise ValueError("it is for an earlier process on this port")
            if envelope.version != self._version:
                return envelope.sender, OtherVersion(envelope.version, self._version), bool(envelope.body)
            return envelope.sender, self._messages.decode(envelope.body), False
        except (msgspec.MsgspecError, RecursionError) as error:
            raise ValueError(str(error)) from None


def _make_room_for_peers() -> int:
    """Raise the soft limit on open files, as vLLM's server does. Returns how many peers may stay connected."""
    wanted = MAX_PEERS * _FILES_PER_PEER
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < wanted:
        soft = min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(MAX_PEERS, soft // _FILES_PER_PEER)


class _Outbox(NamedTuple):
    """The socket that sends to one address."""

    socket: zmq.Socket
    last_used: float


class Channel:
    """One socket that receives, the thread that reads it, and a sending socket for each recent peer.

    Any thread may `send`. The functions given to `start` run on the channel's thread, one at a time, and their
    exceptions are logged. `close` joins that thread, so another must call it.
    """

    def __init__(self, message_type: Any, host: str, ports: range | None, trust: Trust) -> None:
        self._max_peers = _make_room_for_peers()
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 2 * self._max_peers + 16)  # A closed socket counts for a while longer.
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.ipv6 = ":" in host
        self._inbox.rcvtimeo = int(TICK_SECONDS * 1000)
        self.me = Peer(self._bind(host, ports), secrets.token_hex(8))
        self._codec = Codec(message_type, self.me, trust, PROTOCOL_VERSION)
        self._outboxes: OrderedDict[str, _Outbox] = OrderedDict()  # By address, least recently used first.
        self._send_lock = threading.Lock()
        self._closed = False
        self._thread: threading.Thread | None = None
        self._next_warning: dict[str, float] = {}

    def _bind(self, host: str, ports: range | None) -> str:
        problem = None
        for port in ports or (0,):
            try:
                self._inbox.bind(f"tcp://{join_address(host, port)}")
                return self._inbox.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")
            except zmq.ZMQError as error:
                problem = error
        self._context.destroy()
        where = f"any of the ports {ports.start}-{ports.stop - 1} of {host}" if ports else host
        raise OSError(f"cannot listen on {where}: {problem}; see the options `host` and `ports`")

    def start(self, on_message: Callable[[Peer, Any], None], on_tick: Callable[[], None] = lambda: None) -> None:
        self._thread = threading.Thread(target=self._run, args=(on_message, on_tick), name="kv-channel", daemon=True)
        self._thread.start()

    def send(self, peer: Peer, message: Any) -> None:
        frame = self._codec.encode(peer, message)
        with self._send_lock:
            if self._closed:
                return
            try:
                self._outbox(peer.address).send(frame, zmq.NOBLOCK)
            except zmq.ZMQError as error:
                logger.debug("Dropped a message to %s: %s", peer.address, error)

    def _outbox(self, address: str) -> zmq.Socket:
        if address in self._outboxes:
            socket = self._outboxes.pop(address).socket
        else:
            if len(self._outboxes) >= self._max_peers:
                self._warn_rarely("Over %d KV peers, so messages reconnect; see `ulimit -n`", self._max_peers)
                self._close_oldest_outbox()
            host, port = split_address(address)
            socket = self._context.socket(zmq.PUSH)
            socket.ipv6 = ":" in host
            socket.sndhwm = MAX_QUEUED_MESSAGES
            socket.reconnect_ivl_max = 1000  # Milliseconds.
            socket.connect(f"tcp://{join_address(host, port)}")
        self._outboxes[address] = _Outbox(socket, time.monotonic())
        return socket

    def _run(self, on_message: Callable[[Peer, Any], None], on_tick: Callable[[], None]) -> None:
        next_tick = 0.0
        while not self._closed:
            try:
                if (now := time.monotonic()) >= next_tick:
                    next_tick = now + TICK_SECONDS * 0.9  # Due by the time that an idle `recv` times out.
                    self._close_idle_outboxes(now)
                    on_tick()
                frame = self._inbox.recv()
                if not self._closed:
                    self._deliver(frame, on_message)
            except zmq.Again:
                continue
            except Exception:
                logger.exception("A KV control message could not be handled")

    def _deliver(self, frame: bytes, on_message: Callable[[Peer, Any], None]) -> None:
        try:
            sender, message, tell_version = self._codec.decode(frame)
        except ValueError as error:
            self._warn_rarely("Ignoring a KV control message to %s: %s", self.me.address, error)
            return
        if tell_version:
            self.send(sender, message)
        on_message(sender, message)

    def _warn_rarely(self, message: str, *arguments: object) -> None:
        """Log each kind of warning at most once in 10 s, since a peer can cause one with every message."""
        if time.monotonic() >= self._next_warning.get(message, 0):
            self._next_warning[message] = time.monotonic() + 10
            logger.warning(message, *arguments)

    def _close_oldest_outbox(self) -> None:
        _, outbox = self._outboxes.popitem(last=False)
        outbox.socket.close()

    def _close_idle_outboxes(self, now: float) -> None:
        with self._send_lock:
            while self._outboxes and next(iter(self._outboxes.values())).last_used < now - IDLE_PEER_SECONDS:
                self._close_oldest_outbox()

    def close(self) -> None:
        with self._send_lock:
            self._closed = True
            with contextlib.suppress(zmq.ZMQError):  # Wakes the thread before its next tick.
                self._outbox(self.me.address).send(b"", zmq.NOBLOCK)
        if self._thread is not None:
            self._thread.join()
        self._context.destroy()
