"""Keeps blocks that no step has written out of vLLM's prefix cache.

vLLM enters a block in its prefix cache when it schedules the block's tokens. Under the priority policy it can then
preempt that request while it builds the same step. The tokens never run, yet the next request with that prefix gets the
block as a hit, and we would pass it on to D and to the pool.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.connectors.admission.scheduler_access import SchedulerAccess
from vllm_ascend_kv.memory.layout import NULL_BLOCK, CacheGroup

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


@dataclass
class _Progress:
    """A running request's blocks, and how far the steps that were really sent to the workers reach."""

    request: Request
    tables: tuple[Sequence[KVCacheBlock], ...]
    stop: int = 0


class UnwrittenBlocks:
    """Follows the running requests, to name a preempted one's unwritten blocks. For the scheduler's thread only."""

    def __init__(self, groups: list[CacheGroup], scheduler: SchedulerAccess) -> None:
        config = scheduler.engine_config()
        self._is_needed = config.scheduler_config.policy == "priority" and config.cache_config.enable_prefix_caching
        self._groups, self._scheduler = groups, scheduler
        self._running: dict[str, _Progress] = {}

    def left_by(self, output: SchedulerOutput) -> set[int]:
        """The blocks that this step's preemptions may have left cached and unwritten. Call it once for each step."""
        unwritten: set[int] = set()
        if not self._is_needed:
            return unwritten
        for request_id in output.preempted_req_ids or ():
            if victim := self._running.pop(request_id, None):
                written = min(victim.stop, victim.request.num_tokens - 1)  # `stop` may count rejected drafts.
                for group, table in zip(self._groups, victim.tables, strict=True):
                    unwritten.update(block.block_id for block in table[written // group.block_size :])
        for each in compat.scheduled_requests(output):
            if each.admitted:
                request = self._scheduler.request(each.request_id)
                self._running[each.request_id] = _Progress(request, self._scheduler.live_tables(each.request_id))
            if progress := self._running.get(each.request_id):
                progress.stop = each.stop
        return unwritten - {NULL_BLOCK}

    def finished(self, request_id: str) -> None:
        self._running.pop(request_id, None)
