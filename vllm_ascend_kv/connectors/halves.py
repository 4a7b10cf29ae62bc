"""What `BaseConnector` needs of a connector's two halves. The methods are in the order of their calls."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata

from vllm_ascend_kv.connectors.admission.review import Match
from vllm_ascend_kv.connectors.metadata import Completions, StepMetadata, WorkerReports

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request


Description = TypeVar("Description")
Step = TypeVar("Step", bound=StepMetadata, contravariant=True)


class SchedulerHalf(Protocol[Description]):
    """The part of a connector that lives in vLLM's scheduler. Only the scheduler's thread calls these methods."""

    def on_handshake(self, workers: list[Description]) -> None:
        """Once, before the first request, with each worker's `description` in the order of their ranks."""

    def match(self, request: Request, local_hit: int) -> Match:
        """What it could load beyond the `local_hit` tokens in vLLM's prefix cache. May be called many times."""

    def allocated(self, request: Request, blocks: KVCacheBlocks, external_tokens: int) -> None:
        """vLLM has given the request blocks, and wants this connector to load `external_tokens` tokens."""

    def swap_out(self, request: Request, tables: tuple[list[int], ...], tokens: int) -> bool:
        """Keep the KV of a request that is about to be preempted. False if it cannot be kept."""

    def has_swapped_out(self, request_id: str) -> bool:
        """Whether it keeps the KV of this preempted request."""

    def build(self, output: SchedulerOutput) -> StepMetadata:
        """The workers' orders for the step that vLLM has just scheduled."""

    def receive(self, output: KVConnectorOutput) -> None:
        """Take what the workers report after a step."""

    def finished(self, request: Request, tables: tuple[list[int], ...]) -> dict[str, Any] | None:
        """The request has ended. Returns the `kv_transfer_params` of its reply."""

    @property
    def has_work(self) -> bool:
        """Whether it needs further steps even if no request does."""

    def reset(self) -> None:
        """The operator has reset the caches."""

    def close(self) -> None:
        """End its threads and connections."""


class WorkerHalf(Protocol[Step]):
    """The part of a connector that lives in one worker. Only the model's thread calls these methods."""

    def description(self) -> KVConnectorHandshakeMetadata:
        """What the scheduler half must know of this worker. This is also the first moment at which it may connect."""

    def swap_out(self, step: Step) -> None:
        """Copy the KV of preempted requests to the host, before the step overwrites their blocks."""

    def begin_step(self, step: Step) -> None:
        """Start what the scheduler half has ordered."""

    def end_step(self) -> None:
        """The model has queued all of the step's work on the device."""

    def take_completions(self) -> Completions:
        """The loads that have ended since the last call."""

    def take_reports(self) -> WorkerReports | None:
        """The host tier's jobs that have ended since the last call."""

    def close(self) -> None:
        """End its threads and connections."""
