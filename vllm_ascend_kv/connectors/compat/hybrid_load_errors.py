"""The one place that replaces a method of vLLM's scheduler.

vLLM 0.23 finds the requests of a failed load by their blocks, in a method that unpacks exactly one block table. With
several cache groups it raises, and the engine dies. Nothing else in that release can send a client an error.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from vllm_ascend_kv.connectors.compat.connector_api import CAN_FAIL_REQUESTS

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


def allow_hybrid_load_errors(scheduler: Scheduler, groups: int) -> None:
    """Change this one scheduler object, and only if a failed load would otherwise kill it."""
    if groups > 1 and not CAN_FAIL_REQUESTS:
        scheduler._update_requests_with_invalid_blocks = partial(_restart_affected_requests, scheduler)


def _restart_affected_requests(
    scheduler: Scheduler,
    requests: Iterable[Request],
    invalid_block_ids: set[int],
    num_scheduled_tokens: dict[str, int],
    evict_blocks: bool = True,
) -> tuple[set[str], int, set[int]]:
    """Returns the ids of the requests with an invalid block, the tokens that they lose, and the blocks to evict.

    They lose all, since a window or a recurrent state has nothing to resume from in the middle.
    """
    affected, lost_tokens, to_evict = set(), 0, set()
    for request in requests:
        blocks = {block for table in scheduler.kv_cache_manager.get_block_ids(request.request_id) for block in table}
        if not invalid_block_ids.isdisjoint(blocks):
            affected.add(request.request_id)
            lost_tokens += request.num_computed_tokens
            request.num_computed_tokens = 0
            if evict_blocks:
                to_evict |= blocks
    return affected, lost_tokens, to_evict
