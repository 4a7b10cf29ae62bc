"""What crosses between a hand-off connector's scheduler half and its worker halves."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata

from vllm_ascend_kv.connectors import store_step
from vllm_ascend_kv.connectors.base import StepMetadata
from vllm_ascend_kv.handoff.announcer import Chunk
from vllm_ascend_kv.handoff.load import Order


@dataclass
class Step(StepMetadata):
    chunks: list[Chunk] = field(default_factory=list)
    closed_offers: list[str] = field(default_factory=list)
    orders: list[Order] = field(default_factory=list)
    cancelled_claims: list[str] = field(default_factory=list)
    idle: bool = False  # No batch is in flight, so a worker holds up nothing by waiting for its loads.
    swap: store_step.Step | None = None

    def disown(self, has_other_weights: bool) -> None:
        if has_other_weights:
            self.failed_requests |= {order.request_id: order.targets for order in self.orders}
            self.chunks, self.orders = [], []


@dataclass
class WorkerDescription(KVConnectorHandshakeMetadata):
    rank: bytes  # An encoded `Rank`.
    swap: store_step.WorkerDescription | None  # The host tier for preempted requests, if the hand-off has its own.
