"""What crosses between a hand-off connector's scheduler half and its worker halves."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata

from vllm_ascend_kv.connectors.metadata import StepMetadata
from vllm_ascend_kv.connectors.store.metadata import StoreMetadata, TierDescription
from vllm_ascend_kv.handoff.announcer import PrefillChunk
from vllm_ascend_kv.handoff.load import LoadOrder


@dataclass
class HandoffMetadata(StepMetadata):
    """One step's orders for the hand-off's workers: what P's announce, and what D's load."""

    chunks: list[PrefillChunk] = field(default_factory=list)
    closed_offers: list[str] = field(default_factory=list)
    orders: list[LoadOrder] = field(default_factory=list)
    cancelled_claims: list[str] = field(default_factory=list)
    idle: bool = False  # No batch is in flight, so a worker holds up nothing by waiting for its loads.
    swap: StoreMetadata | None = None  # For the host tier of preempted requests, if the hand-off has its own.

    def stop_sharing(self, has_other_weights: bool) -> None:
        if has_other_weights:
            self.failed_requests |= {order.request_id: order.targets for order in self.orders}
            self.chunks, self.orders = [], []


@dataclass
class HandoffHandshake(KVConnectorHandshakeMetadata):
    """What one worker tells the hand-off's scheduler half at start-up."""

    rank: bytes  # An encoded `RankDescription`.
    swap: TierDescription | None  # The host tier for preempted requests, if the hand-off has its own.
