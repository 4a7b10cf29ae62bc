"""The jobs that the scheduler sends to every worker with one step."""

from dataclasses import dataclass, field

from vllm_ascend_kv.store.jobs import CopyJob, PoolJob
from vllm_ascend_kv.store.pool.objects import ObjectCatalog


@dataclass
class StepJobs:
    """The jobs of one step. The scheduler's thread collects them between two steps, and then sends them."""

    catalog: ObjectCatalog | None = None  # In the first step, and when the weights have changed.
    swap_outs: list[CopyJob] = field(default_factory=list)  # To copy before this step writes to any block.
    fetches: list[PoolJob] = field(default_factory=list)
    loads: list[CopyJob] = field(default_factory=list)
    saves: list[CopyJob] = field(default_factory=list)  # Their blocks include those that this step computes.
    publishes: list[PoolJob] = field(default_factory=list)
    dropped_publishes: list[PoolJob] = field(default_factory=list)  # The workers only report these as failed.

    def drop_publishes(self) -> None:
        """Give up the unsent publishes. They still travel, because the ledger waits for the workers' reports."""
        self.dropped_publishes, self.publishes = self.dropped_publishes + self.publishes, []
