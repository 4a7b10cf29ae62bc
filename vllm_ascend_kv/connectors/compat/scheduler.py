"""What vLLM's scheduler puts out for a step, and the fields that only some schedulers have."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm import outputs

from vllm_ascend_kv.connectors.compat.caches import is_a
from vllm_ascend_kv.connectors.compat.connector_api import LOSES_WAITING_REQUESTS

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.interface import SchedulerInterface
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


class ScheduledRequest(NamedTuple):
    """One request's part in a step: the tokens from `start` to `stop`."""

    request_id: str
    admitted: bool  # It is new, or back from a preemption.
    blocks: tuple[list[int], ...] | None  # The whole table if it is admitted, and otherwise what this step appends.
    start: int
    stop: int


class InFlight:
    """The latest steps, whose output the scheduler may not have yet. For the scheduler's thread only.

    Such a step can still end a request that has since been preempted, and 0.23 loses track of that request if a
    connector is making it wait. On 0.35 no step is kept.
    """

    def __init__(self, vllm_config: VllmConfig) -> None:
        depth = vllm_config.max_concurrent_batches - 1 if LOSES_WAITING_REQUESTS else 0
        self._steps: deque[dict[str, int]] = deque(maxlen=depth)

    def add(self, output: SchedulerOutput) -> None:
        self._steps.append(output.num_scheduled_tokens)

    def must_not_wait(self, request: Request) -> bool:
        return any(request.request_id in step for step in self._steps)


def scheduled_requests(output: SchedulerOutput) -> Iterator[ScheduledRequest]:
    """What a step computes. Block tables are read from here, since `MultiConnector` may hide them from a child."""
    tokens, cached = output.num_scheduled_tokens, output.scheduled_cached_reqs
    for new in output.scheduled_new_reqs:
        start = new.num_computed_tokens
        yield ScheduledRequest(new.req_id, True, new.block_ids, start, start + tokens[new.req_id])
    resumed = getattr(cached, "resumed_req_ids", ())  # Only 0.23 has this field.
    for request_id, blocks, start in zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True):
        yield ScheduledRequest(request_id, request_id in resumed, blocks, start, start + tokens[request_id])


def state_checkpoints(output: SchedulerOutput, request_id: str) -> list[int]:
    """The tokens at which the step leaves recurrent state in a block, also within a chunk. Only 0.35 can, and says."""
    offers = getattr(getattr(output, "kv_connector_block_state", None), "boundary_state_offloads", {})
    return [tokens for _, _, tokens in offers.get(request_id, ())]


def ended_without_notice(output: SchedulerOutput) -> list[str]:
    """The requests that vllm-ascend's recompute scheduler ended in this step. In 0.23 it never forgets them."""
    return [victim.request_id for victim in getattr(output, "recomputed_reqs", None) or ()]


def never_preempts(scheduler: SchedulerInterface) -> bool:
    """True on a prefill engine of vllm-ascend 0.23."""
    return getattr(scheduler, "_disable_preemption", False)


def can_end_with_error(scheduler: SchedulerInterface) -> bool:
    """0.35 ends a request whose grammar does not compile with a message, and any request can take that path."""
    return hasattr(scheduler, "grammar_compile_error_reqs") and hasattr(outputs, "RequestError")


def request_error(code: str, message: str) -> Any:
    """A `RequestError`, which exists only where `can_end_with_error`."""
    return outputs.RequestError(code, message)


def aborted_loads(scheduler: SchedulerInterface) -> set[str]:
    """The scheduler's own set of the requests that were aborted during their load. 0.23 keeps none."""
    return getattr(scheduler, "_aborted_kv_loads", set())


def can_repeat_lookup(coordinator: Any, request: Request) -> bool:
    """Whether a lookup by group exists, and a connector can have it repeated over fewer block hashes.

    0.35 does not let a request that scores its prompt wait, and hashes a streaming session anew for each lookup. It
    loads nothing for either, and then steps back by itself.
    """
    is_exempt = not LOSES_WAITING_REQUESTS and (request.skip_reading_external_kv or request.resumable)
    return hasattr(coordinator, "find_longest_cache_hit_per_group") and not is_exempt


def never_hits_states(scheduler: SchedulerInterface) -> bool:
    """vllm-ascend 0.23's recompute scheduler gives a decoder's request no cached state, even if there is one."""
    is_recompute = is_a(scheduler.__class__, "Recompute")
    return LOSES_WAITING_REQUESTS and is_recompute and not getattr(scheduler, "is_kv_producer", False)


def ignores_load_queue(scheduler: SchedulerInterface) -> bool:
    """These schedulers of vllm-ascend 0.35 fill vLLM's queue for `may_load_async`, and never take a request from it."""
    has_own_loop = any(is_a(scheduler.__class__, name) for name in ("Recompute", "DyntraLB"))
    return has_own_loop or getattr(scheduler, "_balance_enabled", False)


def attention_hit(coordinator: Any, hashes: list[Any], limit: int, recurrent: list[bool]) -> int:
    """The prefix that all but the recurrent groups have. 0.35 gives each group's hit, and vllm-ascend 0.23 this."""
    hits = coordinator.find_longest_cache_hit_per_group(hashes, limit)[1]
    return hits if isinstance(hits, int) else min(hit for hit, skip in zip(hits, recurrent, strict=True) if not skip)
