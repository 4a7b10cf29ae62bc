"""Reads plans from other workers' KV caches, and lets other workers read this one's."""

import importlib
import threading
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from vllm_ascend_kv.control.channel import Channel, OtherVersion, Peer
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.layout import Layout
from vllm_ascend_kv.memory.plan import Plan, Region
from vllm_ascend_kv.options.connectors import HandoffOptions
from vllm_ascend_kv.transport.base import ReadError, Transport, WorkerResources
from vllm_ascend_kv.transport.messages import Endpoint, Fetch, Free, Probe, ProbeReply, ReaderMessage, ServerMessage
from vllm_ascend_kv.transport.reader import PeerReader
from vllm_ascend_kv.transport.reads import PendingRead
from vllm_ascend_kv.transport.server import StagingServer
from vllm_ascend_kv.transport.staging import SLOTS_PER_CHUNK, Staging

__all__ = ["Endpoint", "Mover", "PendingRead", "ReadError"]

MAX_LINKS = 256
CLOSE_SECONDS = 30.0


class Mover:
    """A worker's way to other workers' caches: a `PeerReader` for each peer that it reads, and a `StagingServer`.

    Any thread may call `read` and `close`. Messages and ticks arrive on the control channel's thread, which runs the
    server and posts the rest to the readers' threads.
    """

    def __init__(
        self,
        options: HandoffOptions,
        host: str,
        trust: Trust,
        device: Device,
        regions: Sequence[Region],
        tensors: Sequence[Tensor],
        layout: Layout | None,
        *,
        serves: bool,
        reads: bool,
    ) -> None:
        self._serves, self._reads = serves, reads
        self._tensors = list(tensors)  # Registered memory must outlive its registration.
        self._staging = Staging(options.staging_size, device, regions, tensors, both=serves and reads)
        self._worker = WorkerResources(options, host, trust, device, list(regions), self._staging.buffer, layout)
        self._channel = Channel(ReaderMessage | ServerMessage, host, options.port_range(), trust)
        try:
            module = importlib.import_module(f"vllm_ascend_kv.transport.backends.{options.transport}")
            self._transport: Transport = module.open_transport(self._worker)
        except BaseException:
            self._channel.close()
            raise
        self.endpoint = Endpoint(
            options.transport,
            self._channel.me,
            self._transport.address,
            self._staging.slot_bytes,
            self._transport.details,
            self._transport.link_mode,
            SLOTS_PER_CHUNK,
        )
        self._server = StagingServer(self._staging, options.lease_seconds, self._channel.send)
        self._readers: dict[Peer, PeerReader] = {}
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._closed = self._device_entered = False
        self._channel.start(self._on_message, self._on_tick)

    def read(
        self,
        peer: Endpoint,
        plans: Sequence[Plan],
        done: Callable[[ReadError | None], None],
    ) -> PendingRead:
        """Copy from the peer's addresses to ours. Never blocks or raises.

        `done` is called once, on one of the mover's threads, and only when no byte can still land in the targets.
        """
        read = PendingRead(plans, done)
        with self._lock:
            read.error = self._refusal(peer)
            if read.error is not None:
                threading.Thread(target=read.report, name="kv-refusal", daemon=True).start()
                return read
            reader = self._readers.get(peer.control) or self._start_reader(peer)
            reader.submit(read)
        return read

    @property
    def is_closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        """Cancel every read, and wait until they have ended."""
        with self._lock:
            if self._closed:
                return
            self._closed = self._transport.closing = True
            for reader in self._readers.values():
                reader.post(partial(reader.stop, ReadError("cancelled", "the worker is shutting down")))
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(CLOSE_SECONDS)
        self._channel.close()
        self._transport.close()

    def _refusal(self, peer: Endpoint) -> ReadError | None:
        """Why no read from this peer can start, if there is a reason."""
        if self._closed:
            return ReadError("cancelled", "the worker is shutting down")
        if not self._reads:
            return ReadError("incompatible", "this worker only serves KV")
        if peer.transport != (ours := self.endpoint.transport):
            return ReadError("incompatible", f"option 'transport' is {peer.transport!r} on the peer and {ours!r} here")
        if peer.control not in self._readers and len(self._readers) >= MAX_LINKS:
            return ReadError("transport", f"this worker already reads from {MAX_LINKS} peers")
        return None

    def _start_reader(self, peer: Endpoint) -> PeerReader:
        send = partial(self._channel.send, peer.control)
        reader = PeerReader(peer, self._worker, self._transport, self._staging, send, self._retire)
        thread = threading.Thread(target=reader.run, name="kv-reader", daemon=True)
        thread.start()
        self._readers[peer.control] = reader
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return reader

    def _retire(self, reader: PeerReader, only_if_idle: bool) -> bool:
        """Give a reader no more reads. With `only_if_idle`, return False instead if one has just been posted to it."""
        with self._lock:
            if only_if_idle and reader.has_posted_calls:
                return False
            if self._readers.get(reader.peer.control) is reader:
                del self._readers[reader.peer.control]
            return True

    def _on_message(self, sender: Peer, message: ReaderMessage | ServerMessage | OtherVersion) -> None:
        if isinstance(message, Probe):
            self._transport.expect_reader()
            self._channel.send(sender, ProbeReply(self._serves))
        elif isinstance(message, Fetch):
            if self._serves:
                self._server.fetch(sender, message)
        elif isinstance(message, Free):
            self._server.free(sender, message)
        elif reader := self._readers.get(sender):
            if isinstance(message, OtherVersion):
                problem = f"the protocol version is {message.theirs} on the peer and {message.ours} here"
                reader.post(partial(reader.stop, ReadError("incompatible", problem)))
            else:
                reader.post(partial(reader.receive, message))

    def _on_tick(self) -> None:
        if not self._device_entered:  # The channel ticks before its first message, so this precedes any packing.
            self._worker.device.enter_thread()
            self._device_entered = True
        self._server.expire()
