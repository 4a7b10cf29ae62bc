"""What the store's scheduler half and its workers tell each other."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata

from vllm_ascend_kv.connectors.metadata import StepMetadata
from vllm_ascend_kv.memory.layout import Layout
from vllm_ascend_kv.store.step import StepJobs


@dataclass
class TierDescription(KVConnectorHandshakeMetadata):
    """What one worker tells the store's scheduler half at start-up."""

    rank: int
    layout: Layout
    capacity: int  # Of its host tier, in blocks.
    sharers: list[int]  # The ranks that share that tier, itself included.


@dataclass
class StoreMetadata(StepMetadata, StepJobs):
    """One step's jobs for the store's workers, and what they must know of the step to time them."""

    longest_run: int = 0  # The most tokens that this step computes for one request.
    shortest_run_after_load: int = 0  # The fewest, among the requests that run for the first time after a load.
    idle: bool = False  # No request is running, in this step or any other.

    def stop_sharing(self, has_other_weights: bool) -> None:
        self.drop_publishes()
