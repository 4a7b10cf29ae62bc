"""What the store's scheduler half and its workers tell each other."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
)

from vllm_ascend_kv.connectors.base import StepMetadata
from vllm_ascend_kv.memory.layout import Layout
from vllm_ascend_kv.store.step import StepJobs


@dataclass
class TierDescription(KVConnectorHandshakeMetadata):
    layout: Layout
    capacity: int  # Of its host tier, in blocks.


@dataclass
class StoreMetadata(StepMetadata, StepJobs):
    longest_run: int = 0  # The most tokens that this step computes for one request.
    shortest_run_after_load: int = 0
    idle: bool = False  # No request is running, in this step or any other.

    def disown(self, has_other_weights: bool) -> None:
        self.drop_publishes()
