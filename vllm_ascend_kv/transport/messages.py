"""The staging protocol's messages, between a `PeerReader` and the `StagingServer` of the worker that it reads.

The reader repeats each message until it is answered. docs/transports.md shows the exchange. Tags and fields travel on
the wire, so they must not change; that is why two tags differ from their classes' names. A new field goes last and has
a default, and an earlier release ignores it.
"""

from math import prod
from typing import Annotated

import msgspec
import numpy as np

from vllm_ascend_kv.control.addresses import split_address
from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.control.messages import Message, Number, Text
from vllm_ascend_kv.memory.layout import Address, Count
from vllm_ascend_kv.memory.plan import Plan, Repeat

MAX_CHUNK_RUNS = 1 << 20  # With its repeats. The copier gathers no more at once.
SHORTEST_TILE_BYTES = 32  # Of an NZ cache.
MAX_CHUNK_ENTRIES = 1 << 14

_Column = Annotated[bytes, msgspec.Meta(max_length=8 * MAX_CHUNK_ENTRIES)]
_Stride = Annotated[int, msgspec.Meta(ge=-(1 << 40), le=1 << 40)]


class Endpoint(msgspec.Struct, frozen=True):
    """All that a peer needs to read from a worker."""

    transport: Text
    control: Peer
    address: Text  # The transport's own IP:PORT.
    slot_bytes: Annotated[int, msgspec.Meta(ge=4096, le=1 << 40)]
    details: Annotated[bytes, msgspec.Meta(max_length=1 << 16)] = b""
    link_mode: Text = ""  # A `hixl.LinkMode`. Empty without HIXL, and from a release that does not send it.
    slots_per_chunk: Count = 1  # The most that one `Fetch` may ask for.

    def __post_init__(self) -> None:
        split_address(self.address)


class Probe(Message, frozen=True, tag="Hello"):
    """Asks whether the peer is alive, before any call into a transport: some stall for a minute on a frozen peer."""


class ProbeReply(Message, frozen=True, tag="Welcome"):
    """Answers a `Probe`, and says whether this worker lets others read its cache."""

    serves: bool


class Fetch(Message, frozen=True):
    """Asks the server to pack these runs of its cache into consecutive slots. Repeating it renews their lease.

    If they need several slots, `first_entries` says how many entries to pack when only one slot can be had.
    """

    chunk: Number
    sources: _Column
    lengths: _Column
    repeats: Annotated[tuple[tuple[Count, _Stride], ...], msgspec.Meta(max_length=4)]
    verify: bool
    first_entries: Number = 0

    @classmethod
    def of(cls, chunk: int, plan: Plan, verify: bool, first_entries: int = 0) -> "Fetch":
        repeats = tuple((int(repeat.count), int(repeat.source_stride)) for repeat in plan.repeats)
        return cls(chunk, plan.source.tobytes(), plan.length.tobytes(), repeats, verify, first_entries)

    def plan(self, limit: int) -> Plan:
        """The runs, as both source and target. Raises ValueError unless they are well formed and fit `limit` bytes."""
        source, length = np.frombuffer(self.sources, np.int64), np.frombuffer(self.lengths, np.int64)
        if not 0 < len(source) == len(length):
            raise ValueError(f"{len(source)} addresses came with {len(length)} lengths")
        shortest, longest = int(length.min()), int(length.max())
        if shortest < 1 or (self.repeats and shortest != longest):
            raise ValueError(f"lengths from {shortest} to {longest} are not valid")
        if longest > limit or int(length.sum()) * prod(count for count, _ in self.repeats) > limit:
            raise ValueError(f"the runs do not fit a chunk of {limit} bytes")
        if len(source) * prod(count for count, _ in self.repeats) > max(MAX_CHUNK_RUNS, limit // SHORTEST_TILE_BYTES):
            raise ValueError("the runs are too many for one chunk")
        return Plan(source, source, length, tuple(Repeat(count, stride, stride) for count, stride in self.repeats))


class Queued(Message, frozen=True):
    """Answers a `Fetch` for which the server has no slot yet."""

    chunk: Number


class Packed(Message, frozen=True):
    """Answers a `Fetch`: the chunk lies in the server's slots at `address`, for as long as the lease is renewed."""

    chunk: Number
    lease: Number  # Never used twice, and never 0.
    address: Address
    checksum: int | None
    is_partial: bool = False  # Only the `first_entries` were packed.


class Refused(Message, frozen=True):
    """Answers a `Fetch` whose runs are not valid, or could not be packed."""

    chunk: Number
    reason: Text


class Free(Message, frozen=True):
    """Gives a chunk's slots back. `lease` is the one under which they were read, or 0 if the reader has given up."""

    chunk: Number
    lease: Number


class Freed(Message, frozen=True):
    """Says that the server no longer holds the chunk.

    `lease` is the one that held it until the `Free`, which proves that the reader read the right bytes. It is 0 if the
    slot had been reclaimed.
    """

    chunk: Number
    lease: Number


ReaderMessage = Probe | Fetch | Free
ServerMessage = ProbeReply | Queued | Packed | Refused | Freed
