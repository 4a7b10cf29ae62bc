"""The serving side: packs the chunks that readers ask for into leased staging slots."""

import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.memory.plan import Plan, Region
from vllm_ascend_kv.transport.messages import Fetch, Free, Freed, Packed, Queued, Refused, ServerMessage
from vllm_ascend_kv.transport.staging import SLOTS_PER_CHUNK, Staging

logger = logging.getLogger("vllm.ascend_kv")

MAX_WAITING_CHUNKS = 1024
MAX_WAITING_CHUNKS_PER_PEER = 16
MAX_REMEMBERED_CHUNKS = 8192

_ChunkKey = tuple[Peer, int]


@dataclass(slots=True)
class _QueuedChunk:
    """A checked `Fetch` that has no slot yet."""

    plan: Plan
    first_part: Plan  # What is packed if only one slot can be had.
    verify: bool
    expiry: float


@dataclass(slots=True)
class _PackedChunk:
    """A chunk that lies in `slots`, with the answer to repeat to its reader."""

    slots: Region
    packed: Packed
    expiry: float


class StagingServer:
    """Packs chunks of this worker's cache for its readers. A chunk is in one of these states:

    | State   | A `Fetch` gets | Leaves the state when                                            |
    |---------|----------------|------------------------------------------------------------------|
    | waiting | `Queued`       | a slot is free (held), or on `Free` or expiry (ended)            |
    | held    | `Packed`       | `Free` comes (ended with its lease), or on expiry (ended with 0) |
    | ended   | `Freed`        | `MAX_REMEMBERED_CHUNKS` later chunks have ended (forgotten)      |

    Each `Fetch` renews the expiry. A chunk that is refused, or finds the queue full, is not recorded, and its reader's
    next `Fetch` counts as the first.

    Only the control channel's thread may call it. One message makes that thread copy at most one slot's worth for each
    free slot.
    """

    def __init__(
        self,
        staging: Staging,
        lease_seconds: float,
        send: Callable[[Peer, ServerMessage], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._staging, self._lease_seconds, self._send, self._clock = staging, lease_seconds, send, clock
        self._waiting: dict[_ChunkKey, _QueuedChunk] = {}
        self._held: dict[_ChunkKey, _PackedChunk] = {}
        # Each ended chunk's lease, so that a repeated or late message gets the same answer.
        self._ended: OrderedDict[_ChunkKey, int] = OrderedDict()
        self._leases = itertools.count(1)

    def fetch(self, peer: Peer, fetch: Fetch) -> None:
        key, expiry = (peer, fetch.chunk), self._clock() + self._lease_seconds
        if key in self._ended:
            self._send(peer, Freed(fetch.chunk, self._ended[key]))
        elif held := self._held.get(key):
            held.expiry = expiry
            self._send(peer, held.packed)
        elif waiting := self._waiting.get(key):
            waiting.expiry = expiry
            self._send(peer, Queued(fetch.chunk))
        else:
            try:
                waiting = self._checked(fetch, expiry)
            except ValueError as error:
                return self._send(peer, Refused(fetch.chunk, str(error)[:256]))
            if any(other == peer for other, _ in self._waiting) or not self._pack(key, waiting):
                if self._has_room(peer):
                    self._waiting[key] = waiting
                self._send(peer, Queued(fetch.chunk))

    def _checked(self, fetch: Fetch, expiry: float) -> _QueuedChunk:
        slot_bytes = self._staging.slot_bytes
        plan = fetch.plan(SLOTS_PER_CHUNK * slot_bytes)
        first_part = plan[: fetch.first_entries] if 0 < fetch.first_entries < len(plan) else plan
        if first_part.nbytes > slot_bytes:
            raise ValueError(f"the first runs do not fit a slot of {slot_bytes} bytes")
        self._staging.check_sources([plan])
        return _QueuedChunk(plan, first_part, fetch.verify, expiry)

    def free(self, peer: Peer, free: Free) -> None:
        key = peer, free.chunk
        if key not in self._ended:
            held = self._held.get(key)
            self._end(key, held.packed.lease if held else 0)
        self._send(peer, Freed(free.chunk, self._ended[key]))
        self._pack_waiting()

    def expire(self) -> None:
        """Reclaim the slots and the places in the queue that their readers have not renewed."""
        now = self._clock()
        for chunks in (self._held, self._waiting):
            for key in [key for key, chunk in chunks.items() if chunk.expiry < now]:
                self._end(key, 0)
        self._pack_waiting()

    def _has_room(self, peer: Peer) -> bool:
        from_peer = sum(key[0] == peer for key in self._waiting)
        return len(self._waiting) < MAX_WAITING_CHUNKS and from_peer < MAX_WAITING_CHUNKS_PER_PEER

    def _end(self, key: _ChunkKey, lease: int) -> None:
        self._waiting.pop(key, None)
        if held := self._held.pop(key, None):
            self._staging.outgoing.give_back(key[0], held.slots)
        self._ended[key] = lease
        if len(self._ended) > MAX_REMEMBERED_CHUNKS:
            self._ended.popitem(last=False)

    def _pack_waiting(self) -> None:
        """Each peer's chunks are packed in order, or its small ones could keep a large one waiting."""
        blocked: set[Peer] = set()
        for key, waiting in list(self._waiting.items()):
            if key[0] not in blocked and self._pack(key, waiting):
                del self._waiting[key]
            else:
                blocked.add(key[0])

    def _pack(self, key: _ChunkKey, waiting: _QueuedChunk) -> bool:
        """Pack the chunk and answer `Packed` or `Refused`. False, with no answer, if its peer can get no slot."""
        peer, chunk = key
        outgoing, copier = self._staging.outgoing, self._staging.copier
        plan, slots = waiting.plan, outgoing.take(peer, waiting.plan.nbytes)
        if slots is None and not outgoing.is_held_by(peer):  # Otherwise it waits for its own slots to come back.
            plan, slots = waiting.first_part, outgoing.take(peer, waiting.first_part.nbytes)
        if slots is None:
            return False
        try:
            copier.copy([plan.packing(slots.start)])
            checksum = copier.checksum([plan]) if waiting.verify else None
        except Exception as error:
            logger.warning("Could not pack KV for %s: %s", peer.address, error)
            outgoing.give_back(peer, slots)
            self._send(peer, Refused(chunk, str(error)[:256]))
        else:
            packed = Packed(chunk, next(self._leases), slots.start, checksum, is_partial=plan is not waiting.plan)
            self._held[key] = _PackedChunk(slots, packed, self._clock() + self._lease_seconds)
            self._send(peer, packed)
        return True
