"""The control messages. Any of them may be lost, late or repeated; docs/architecture.md draws their order."""

import enum
from collections.abc import Callable
from typing import Annotated

import msgspec

from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.control.messages import Message, Name, Text
from vllm_ascend_kv.memory.layout import Index, Layout
from vllm_ascend_kv.transport.messages import Endpoint

MAX_RANKS = 256

OfferId = Annotated[str, msgspec.Meta(max_length=128)]  # Empty until P has named it.


class OfferKey(msgspec.Struct, frozen=True, array_like=True):
    """Names an offer to outsiders. vLLM's request ids differ between engines and are never used for this."""

    transfer: Name
    digest: Name


class OfferState(enum.Enum):
    """What P tells D about an offer. `offers.py` has the transitions."""

    QUEUED = "queued"  # P has the request but is not sure to finish it, so D takes no blocks yet.
    PROMISED = "admitted"  # P has the blocks to finish the prefill, so D may allocate its own.
    WITHDRAWN = "withdrawn"  # P preempted it. It may return as a later attempt.
    UNKNOWN = "unknown"  # Nothing is on offer under this key, or no longer: D computes the prompt.
    GONE = "gone"  # P gave the offer up: D's load fails.


class Hello(Message, frozen=True):
    """P's scheduler to D's, when it is P that was given the other's address."""

    key: OfferKey


class Claim(Message, frozen=True):
    """D to P's scheduler, and again with every heartbeat: each one renews the lease and is answered by `Offer`."""

    key: OfferKey
    claim: Name
    offer: OfferId = ""


class Offer(Message, frozen=True):
    """P's scheduler to D: the state of the claimed offer. Within one `attempt`, P's blocks keep their contents."""

    claim: Name
    state: OfferState
    offer: OfferId = ""
    attempt: Index = 0
    fingerprint: dict[Name, Text] = msgspec.field(default_factory=dict)
    reason: Text = ""


class Describe(Message, frozen=True):
    """D's worker to P's scheduler, once for each P: asks for its `Description`."""


class RankDescription(msgspec.Struct, frozen=True):
    """One of P's workers: its control channel, its transport's address, and where its KV lies."""

    peer: Peer
    endpoint: Endpoint
    layout: Layout


class Description(Message, frozen=True):
    """P's scheduler to D's worker: all of P's workers."""

    ranks: Annotated[tuple[RankDescription, ...], msgspec.Meta(max_length=MAX_RANKS)]


class Watch(Message, frozen=True):
    """D's worker to one of P's, and again with every heartbeat: subscribes to the offer's `Ready` messages."""

    offer: Name


class BlockTable(msgspec.Struct, frozen=True, array_like=True):
    """P's blocks for its first `tokens` tokens, by cache group."""

    tokens: Index
    blocks: list[list[Index]]


class Ready(Message, frozen=True):
    """P's worker to D's: how many tokens each of its layers holds. `tokens` is empty until the prefill has begun."""

    offer: Name
    attempt: Index = 0
    tokens: list[Index] = msgspec.field(default_factory=list)
    table: BlockTable | None = None
    endpoint: Endpoint | None = None  # With each table, if the worker has slept since its `RankDescription`.


class Check(Message, frozen=True):
    """D's worker to P's scheduler, after its last read. The answer is `Confirm`, or an `Offer` that says why not."""

    key: OfferKey
    claim: Name
    offer: Name
    attempt: Index


class Confirm(Message, frozen=True):
    """P's scheduler to D's worker: P still holds this attempt's blocks, so it held them during every read."""

    claim: Name
    attempt: Index


class Release(Message, frozen=True):
    """D to P's scheduler: the load has ended or failed, or none is needed."""

    key: OfferKey
    claim: Name
    offer: OfferId = ""


class AskStatus(Message, frozen=True):
    """`ascend-kv status` to a scheduler, which answers with `Status`."""


class TransferStatus(msgspec.Struct, frozen=True):
    """One open offer or claim, as `ascend-kv status` shows it."""

    role: str
    transfer: str
    state: str
    seconds: float
    blocks: list[int]
    peers: list[str]


class PeerStatus(msgspec.Struct, frozen=True):
    """Another engine's scheduler that this one has heard from lately."""

    role: str
    address: str
    silent_seconds: float


class Status(Message, frozen=True):
    """A scheduler's answer to `AskStatus`."""

    name: str
    peers: list[PeerStatus]
    transfers: list[TransferStatus]


HandoffMessage = (
    Hello | Claim | Offer | Describe | Description | Watch | Ready | Check | Confirm | Release | AskStatus | Status
)
Send = Callable[[Peer, HandoffMessage], None]
