"""What a reader and the worker that serves it say to each other. The reader repeats itself until it is answered."""

from math import prod
from typing import Annotated

import msgspec
import numpy as np

from vllm_ascend_kv.control.addresses import split_address
from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.control.messages import Message, Number, Text
from vllm_ascend_kv.memory.layout import Address, Count
from vllm_ascend_kv.memory.plan import Plan, Repeat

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

    def __post_init__(self) -> None:
        split_address(self.address)


class Probe(Message, frozen=True, tag="Hello"):
    """Comes before any call into a transport, some of which stall for a minute on a frozen peer."""


class ProbeReply(Message, frozen=True, tag="Welcome"):
    serves: bool


class Fetch(Message, frozen=True):
    """Pack these runs into a slot. Repeating it renews the slot's lease."""

    chunk: Number
    sources: _Column
    lengths: _Column
    repeats: Annotated[tuple[tuple[Count, _Stride], ...], msgspec.Meta(max_length=4)]
    verify: bool

    @classmethod
    def of(cls, chunk: int, plan: Plan, verify: bool) -> "Fetch":
        repeats = tuple((int(repeat.count), int(repeat.source_stride)) for repeat in plan.repeats)
        return cls(chunk, plan.source.tobytes(), plan.length.tobytes(), repeats, verify)

    def plan(self, limit: int) -> Plan:
        """The runs, as both source and target. Raises ValueError unless they are well formed and fit `limit` bytes."""
        source, length = np.frombuffer(self.sources, np.int64), np.frombuffer(self.lengths, np.int64)
        if not 0 < len(source) == len(length):
            raise ValueError(f"{len(source)} addresses came with {len(length)} lengths")
        shortest, longest = int(length.min()), int(length.max())
        if shortest < 1 or (self.repeats and shortest != longest):
            raise ValueError(f"lengths from {shortest} to {longest} are not valid")
        if longest > limit or int(length.sum()) * prod(count for count, _ in self.repeats) > limit:
            raise ValueError(f"the runs do not fit a slot of {limit} bytes")
        return Plan(source, source, length, tuple(Repeat(count, stride, stride) for count, stride in self.repeats))


class Queued(Message, frozen=True):
    """The chunk waits for a slot."""

    chunk: Number


class Packed(Message, frozen=True):
    chunk: Number
    lease: Number  # Never used twice, and never 0.
    address: Address
    checksum: int | None


class Refused(Message, frozen=True):
    chunk: Number
    reason: Text


class Free(Message, frozen=True):
    """The reader has read the slot under `lease`, or with 0 has given up."""

    chunk: Number
    lease: Number


class Freed(Message, frozen=True):
    """`lease` held the chunk until it was freed. It is 0 if the slot had been reclaimed."""

    chunk: Number
    lease: Number


ReaderMessage = Probe | Fetch | Free
ServerMessage = ProbeReply | Queued | Packed | Refused | Freed
