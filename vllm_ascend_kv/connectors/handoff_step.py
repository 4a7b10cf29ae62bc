"""What crosses between a hand-off connector's scheduler half and its worker halves."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata, KVConnectorMetadata

from vllm_ascend_kv.handoff.announcer import Chunk
from vllm_ascend_kv.handoff.load import Order


@dataclass
class Step(KVConnectorMetadata):
    chunks: list[Chunk] = field(default_factory=list)
    closed_offers: list[str] = field(default_factory=list)
    released_requests: list[str] = field(default_factory=list)  # To report as sent.
    orders: list[Order] = field(default_factory=list)
    cancelled_claims: list[str] = field(default_factory=list)
    failed_requests: dict[str, list[int]] = field(default_factory=dict)  # Only a worker can report a load error.
    idle: bool = False  # No batch is in flight, so a worker holds up nothing by waiting for its loads.


@dataclass
class WorkerDescription(KVConnectorHandshakeMetadata):
    rank: bytes  # An encoded `Rank`.
