"""Which of the device's blocks the connectors hold, and how many the admitted requests may still take.

vLLM admits a request if it fits now. That is not enough in three cases, in which requests would wait for each other:

- D takes blocks once P has promised a prefill. If P then ran out, it could be waiting for blocks that it holds for
  requests which stand behind that one on D.
- vLLM stops at the first waiting request that does not fit, though those behind it hold blocks for their loads.
- A prefill engine of vllm-ascend 0.23 never preempts, so running requests that fill its cache stay stuck.

So while there is such a prefill, load or request, a request is admitted only if all can still get their blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from vllm.utils.math_utils import cdiv
from vllm.v1.request import RequestStatus

from vllm_ascend_kv.memory.layout import NULL_BLOCK, CacheGroup

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


Pins = list["KVCacheBlock"]  # Blocks whose reference count we have raised.


class BlockLedger:
    """Pins blocks, and decides whether a further request has room. For the scheduler's thread only.

    1. `has_room` lets a waiting request in, and `admitted` counts it from the moment that vLLM gives it blocks.
    2. A hand-off's prefill also passes `begin_prefill`, `promise` once it is sure to finish, and `end_prefill`.
    3. `finished` ends the count. Pinned blocks outlive their request, until `unpin`.
    """

    block_pool: BlockPool  # vLLM binds it after it has made the connector.

    def __init__(self, vllm_config: VllmConfig, groups: list[CacheGroup], preempts: Callable[[], bool]) -> None:
        self._groups, self._preempts = groups, preempts
        self._model_config = vllm_config.model_config
        drafts = vllm_config.speculative_config
        self._lookahead = drafts.num_speculative_tokens + 1 if drafts else 0
        self._step_tokens = vllm_config.scheduler_config.max_num_batched_tokens * vllm_config.max_concurrent_batches
        self._admitted: dict[str, Request] = {}  # Also preempted requests, which hold nothing.
        self._loads: set[str] = set()  # Requests that got blocks for a load, and have not run since.
        self._prefills: set[str] = set()  # Requests that P computes for a hand-off, until their last chunk.
        self._promises: set[str] = set()  # Those of the prefills that D has been told of.
        self._held_back: Request | None = None  # The request that has waited for room the longest.

    def pin(self, block_ids: Iterable[int]) -> Pins:
        """The blocks keep their contents until `unpin`, whatever becomes of their request."""
        pins = [self.block_pool.blocks[block] for block in block_ids if block != NULL_BLOCK]
        self.block_pool.touch(pins)
        return pins

    def unpin(self, pins: Pins) -> None:
        self.block_pool.free_blocks(reversed(pins))  # As vLLM frees them, so that a prefix is evicted from its end.

    def has_room(self, request: Request) -> bool:
        """Whether the request may be admitted. Once one is held back so are the rest, lest small ones starve it."""
        # The requests that must not run out of blocks, by the three cases at the top of this file.
        protected = self._prefills | self._loads if self._preempts() else self._admitted.keys()
        if not any(_holds_blocks(self._admitted[name]) for name in protected if name != request.request_id):
            self._held_back = None
            return True
        first = self._held_back
        if first is not None and first is not request and not first.is_finished() and not _holds_blocks(first):
            return False
        # The estimate is high: blocks of the request's local hit may or may not come off the free list.
        to_the_end = bool(self._promises) or not self._preempts()
        needed = self._needs(request, 0, to_the_end) + len(self._groups) + self._reserved({}, to_the_end)
        self._held_back = request if needed > self.block_pool.get_num_free_blocks() else None
        return self._held_back is None

    def admitted(self, request: Request, loads: bool) -> None:
        self._admitted[request.request_id] = request
        if loads:
            self._loads.add(request.request_id)

    def begin_prefill(self, request: Request) -> None:
        self._admitted[request.request_id] = request
        self._prefills.add(request.request_id)

    def promise(self, request_ids: Iterable[str], output: SchedulerOutput) -> bool:
        """Whether these prefills are now sure to finish, since no admitted request can run out of blocks."""
        if self._reserved(output.num_scheduled_tokens, to_the_end=True) > self.block_pool.get_num_free_blocks():
            return False
        self._promises.update(request_ids)
        return True

    def end_prefill(self, request_id: str) -> None:
        self._prefills.discard(request_id)
        self._promises.discard(request_id)

    def scheduled(self, output: SchedulerOutput) -> None:
        if self._loads:
            self._loads.difference_update(output.num_scheduled_tokens)

    def finished(self, request_id: str) -> None:
        self._admitted.pop(request_id, None)
        self._loads.discard(request_id)
        self.end_prefill(request_id)

    def _reserved(self, scheduled: dict[str, int], to_the_end: bool) -> int:
        """At most how many more blocks the admitted requests take, beyond those for the `scheduled` tokens."""
        return sum(
            self._needs(request, request.num_computed_tokens + scheduled.get(name, 0), to_the_end)
            for name, request in self._admitted.items()
            if _holds_blocks(request)
        )

    def _needs(self, request: Request, has_tokens: int, to_the_end: bool) -> int:
        """At most how many more blocks it takes for its known tokens or, `to_the_end`, for its longest answer."""
        tokens = request.num_prompt_tokens + request.max_tokens - 1 if to_the_end else request.num_tokens
        if tokens <= has_tokens:
            return 0
        tokens = min(tokens + self._lookahead, self._model_config.max_model_len)
        blocks = 0
        for group in self._groups:
            growth = cdiv(tokens, group.block_size) - cdiv(has_tokens, group.block_size)
            if group.recurrent:  # Only the newest states are kept.
                growth = min(growth, 3) + self._lookahead
            elif group.reach is not None:  # The blocks behind the window are freed as it moves.
                growth = min(growth, (group.reach + self._step_tokens) // group.block_size + 3)
            blocks += growth
        return blocks


def _holds_blocks(request: Request) -> bool:
    """The status counts too: after a failed load a request has no tokens, but blocks until vLLM next looks at it."""
    has_blocks = request.status in (RequestStatus.RUNNING, RequestStatus.WAITING_FOR_REMOTE_KVS)
    return has_blocks or request.num_computed_tokens > 0
