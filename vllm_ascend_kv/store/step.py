"""The jobs that the scheduler sends to every worker with one step."""

from dataclasses import dataclass, field

from vllm_ascend_kv.store.jobs import CopyJob, DeviceBlock, PoolJob
from vllm_ascend_kv.store.pool.objects import ObjectCatalog


@dataclass
class StepJobs:
    """Filled between two steps, and then sent."""

    catalog: ObjectCatalog | None = None  # In the first step, and when the weights have changed.
    swap_outs: list[DeviceBlock] = field(default_factory=list)  # To copy before this step writes to any block.
    fetches: list[PoolJob] = field(default_factory=list)
    loads: list[CopyJob] = field(default_factory=list)
    saves: list[CopyJob] = field(default_factory=list)  # They include what this step computes.
    publishes: list[PoolJob] = field(default_factory=list)
    dropped_publishes: list[PoolJob] = field(default_factory=list)  # To report as failed.

    def drop_publishes(self) -> None:
        self.dropped_publishes, self.publishes = self.dropped_publishes + self.publishes, []
