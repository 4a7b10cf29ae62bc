"""What the store's scheduler half and its workers tell each other."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
)

from vllm_ascend_kv.connectors.base import StepMetadata
from vllm_ascend_kv.memory.layout import Layout
from vllm_ascend_kv.store.jobs import Copy, Move, Transfer
from vllm_ascend_kv.store.objects import Catalog


@dataclass
class WorkerDescription(KVConnectorHandshakeMetadata):
    layout: Layout
    capacity: int  # Of its host tier, in blocks.


@dataclass
class Step(StepMetadata):
    catalog: Catalog | None = None  # In the first step, and when the weights have changed.
    swap_outs: list[Move] = field(default_factory=list)  # To copy before this step writes to any block.
    fetches: list[Transfer] = field(default_factory=list)
    loads: list[Copy] = field(default_factory=list)
    saves: list[Copy] = field(default_factory=list)  # They include what this step computes.
    publishes: list[Transfer] = field(default_factory=list)
    dropped_publishes: list[Transfer] = field(default_factory=list)  # To report as failed.
    longest_run: int = 0  # The most tokens that this step computes for one request.
    shortest_run_after_load: int = 0
    idle: bool = False  # No request is running, in this step or any other.

    def disown(self, has_other_weights: bool) -> None:
        self.dropped_publishes, self.publishes = self.dropped_publishes + self.publishes, []
