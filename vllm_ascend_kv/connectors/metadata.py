"""What crosses between the scheduler and the workers for every connector of ours."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from vllm_ascend_kv.connectors.identity.metadata import IdentityQuery, IdentityReport
from vllm_ascend_kv.identity.parameters import WeightSample
from vllm_ascend_kv.store.jobs import JobReport


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    """What one worker tells the scheduler at start-up.

    It speaks for all our connectors of that worker, since vLLM 0.23's `MultiConnector` passes on only the handshake
    of its first child.
    """

    descriptions: dict[str, KVConnectorHandshakeMetadata | None]  # By connector name.
    weights: WeightSample | None = None


@dataclass
class StepMetadata(KVConnectorMetadata):
    """What any scheduler half tells its workers with a step."""

    # Loads that the scheduler wants to fail, since vLLM takes a load error only from a worker. Each request comes with
    # the blocks that its load was to fill.
    failed_requests: dict[str, list[int]] = field(default_factory=dict)
    identity_query: IdentityQuery | None = None

    def stop_sharing(self, has_other_weights: bool) -> None:
        """Share none of this step's KV: it was planned before the scheduler knew of new weights or adapters."""


@dataclass
class Completions:
    """The requests whose loads have ended on one worker. Each is reported exactly once."""

    received: set[str] = field(default_factory=set)  # Failed loads too.
    failed: dict[str, list[int]] = field(default_factory=dict)  # With the blocks that the load was to fill.


@dataclass
class WorkerReports(KVConnectorWorkerMetadata):
    """What workers tell the scheduler after a step, beside completions."""

    jobs: list[JobReport]
    identity: list[IdentityReport] = field(default_factory=list)

    def aggregate(self, other: "WorkerReports") -> "WorkerReports":
        return WorkerReports(self.jobs + other.jobs, self.identity + other.identity)
