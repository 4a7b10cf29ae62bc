"""Keeps a request from resuming at a prefix hit that some cache group lacks.

For a model with recurrent state and a connector, schedulers look each group up by itself and report the attention's
hit, trusting the connector to bring the state. Several of vllm-ascend's do so unasked, and do not step back if nothing
is loaded. The request would then run on a state that nobody wrote.
"""

from __future__ import annotations

import os
import weakref
from typing import TYPE_CHECKING

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.connectors.admission.scheduler_access import SchedulerAccess
from vllm_ascend_kv.memory.layout import CacheGroup

if TYPE_CHECKING:
    from vllm.v1.request import Request


class PrefixHits:
    """Checks the local hit that the scheduler reports. For the scheduler's thread only.

    It corrects a hit by hiding the request's later block hashes, behind random ones, from the next lookup.
    """

    def __init__(self, groups: list[CacheGroup], scheduler: SchedulerAccess) -> None:
        self._scheduler, self._recurrent = scheduler, [group.recurrent for group in groups]
        self._can_diverge = any(self._recurrent) and not all(self._recurrent)
        # A load brings the state and all later tokens, but not a window's blocks before the hit.
        self.can_be_completed = all(group.reach is None for group in groups)
        self._hidden_from: weakref.WeakKeyDictionary[Request, int] = weakref.WeakKeyDictionary()

    def accept(self, request: Request, local_hit: int, loads: bool) -> bool:
        """Whether the request may go on from `local_hit`. If not, it must wait for another lookup."""
        if not self._can_diverge:
            return True
        if (limit := self._limit(request, local_hit, loads)) is not None:
            self._hide(request, limit // self._scheduler.cache_coordinator().hash_block_size)
        elif request in self._hidden_from:
            del request.block_hashes[self._hidden_from.pop(request) :]
            request.update_block_hashes()
        return limit is None

    def _limit(self, request: Request, local_hit: int, loads: bool) -> int | None:
        """The tokens to which the hit must be cut, or None if it is sound."""
        coordinator, last = self._scheduler.cache_coordinator(), request.num_tokens - 1
        if not compat.can_repeat_lookup(coordinator, request):
            return None
        agreed = (
            coordinator.find_longest_cache_hit(request.block_hashes, last)[1] if self._scheduler.hits_states() else 0
        )
        attention = compat.attention_hit(coordinator, request.block_hashes, last, self._recurrent)
        is_agreed = local_hit in (agreed, agreed - agreed % self._scheduler.block_size())
        is_completed = loads and self.can_be_completed and agreed < local_hit <= attention
        # If attention reaches the last token, vLLM drops the load and computes from the state without asking again.
        is_dropped = agreed < attention == last
        return None if (is_agreed or is_completed) and not is_dropped else min(agreed, local_hit)

    def preempted(self, request: Request) -> None:
        """On vLLM 0.23 a victim cannot wait while its last step is in flight, so it gets no hit to correct."""
        if self._can_diverge and compat.LOSES_WAITING_REQUESTS:
            self._hide(request, 0)

    def _hide(self, request: Request, first: int) -> None:
        request.block_hashes[first:] = [os.urandom(len(real)) for real in request.block_hashes[first:]]
        self._hidden_from[request] = min(first, self._hidden_from.get(request, first))
