"""Whose the device's blocks are, and which are spoken for.

vLLM admits a request if it fits now. That is not enough in three cases, in which requests would wait for each other:

- D takes blocks once P has promised a prefill. If P then ran out, it could be waiting for blocks that it holds for
  requests which stand behind that one on D.
- vLLM 0.23 stops at the first waiting request that does not fit, before it looks at loads that have ended.
- A prefill engine of vllm-ascend 0.23 never preempts, so running requests that fill its cache stay stuck.

So while there is such a prefill, load or request, a request is admitted only if all can still get their blocks.
"""

from collections.abc import Callable, Iterable
from typing import Any

from vllm.v1.request import RequestStatus

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.memory.layout import NULL_BLOCK, CacheGroup

Pins = list[Any]  # vLLM's block objects.


class BlockLedger:
    """One for each engine, shared by our connectors. For the scheduler's thread only."""

    block_pool: Any

    def __init__(self, vllm_config: Any, groups: list[CacheGroup], preempts: Callable[[], bool]) -> None:
        self._groups, self._preempts = groups, preempts
        self._model_config, drafts = vllm_config.model_config, vllm_config.speculative_config
        self._lookahead = drafts.num_speculative_tokens + 1 if drafts else 0
        self._step_tokens = vllm_config.scheduler_config.max_num_batched_tokens * vllm_config.max_concurrent_batches
        self._admitted: dict[str, Any] = {}  # Also preempted requests, which hold nothing.
        self._loads: set[str] = set()  # They have blocks for a load, and have not run since.
        self._prefills: set[str] = set()  # For a hand-off, and with more to compute.
        self._promises: set[str] = set()  # Those of the prefills that D has been told of.
        self._held_back: Any = None  # The request that has waited for room the longest.

    def pin(self, block_ids: Iterable[int]) -> Pins:
        """The blocks keep their contents until `unpin`, whatever becomes of their request."""
        pins = [self.block_pool.blocks[block] for block in block_ids if block != NULL_BLOCK]
        self.block_pool.touch(pins)
        return pins

    def unpin(self, pins: Pins) -> None:
        self.block_pool.free_blocks(reversed(pins))  # As vLLM frees them, so that a prefix is evicted from its end.

    def has_room(self, request: Any) -> bool:
        """Once one request is held back so are the rest, or small ones would overtake it for ever."""
        waiters: Iterable[str] = self._prefills
        if not self._preempts():
            waiters = self._admitted
        elif compat.FAILED_ALLOCATION_BLOCKS_LOADS:
            waiters = self._prefills | self._loads
        if not any(_holds_blocks(self._admitted[name]) for name in waiters if name != request.request_id):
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

    def admitted(self, request: Any, loads: bool) -> None:
        self._admitted[request.request_id] = request
        if loads:
            self._loads.add(request.request_id)

    def begin_prefill(self, request: Any) -> None:
        self._admitted[request.request_id] = request
        self._prefills.add(request.request_id)

    def promise(self, request_ids: Iterable[str], output: Any) -> bool:
        """Whether these prefills are now sure to finish, since no admitted request can run out of blocks."""
        if self._reserved(output.num_scheduled_tokens, to_the_end=True) > self.block_pool.get_num_free_blocks():
            return False
        self._promises.update(request_ids)
        return True

    def end_prefill(self, request_id: str) -> None:
        self._prefills.discard(request_id)
        self._promises.discard(request_id)

    def scheduled(self, output: Any) -> None:
        if self._loads:
            self._loads.difference_update(output.num_scheduled_tokens)

    def finished(self, request_id: str) -> None:
        self._admitted.pop(request_id, None)
        self._loads.discard(request_id)
        self.end_prefill(request_id)

    def _reserved(self, scheduled: dict[str, int], to_the_end: bool) -> int:
        return sum(
            self._needs(request, request.num_computed_tokens + scheduled.get(name, 0), to_the_end)
            for name, request in self._admitted.items()
            if _holds_blocks(request)
        )

    def _needs(self, request: Any, has_tokens: int, to_the_end: bool) -> int:
        """At most how many more blocks it takes for its known tokens or, `to_the_end`, for its longest answer."""
        tokens = request.num_prompt_tokens + request.max_tokens - 1 if to_the_end else request.num_tokens
        if tokens <= has_tokens:
            return 0
        tokens, blocks = min(tokens + self._lookahead, self._model_config.max_model_len), 0
        for group in self._groups:
            growth = -(-tokens // group.block_size) + has_tokens // -group.block_size
            if group.recurrent:  # Only the newest states are kept.
                growth = min(growth, 3) + self._lookahead
            elif group.reach is not None:  # The blocks behind the window are freed as it moves.
                growth = min(growth, (group.reach + self._step_tokens) // group.block_size + 3)
            blocks += growth
        return blocks


def _holds_blocks(request: Any) -> bool:
    """A failed load counts no tokens, but keeps its blocks until vLLM next looks at it."""
    has_blocks = request.status in (RequestStatus.RUNNING, RequestStatus.WAITING_FOR_REMOTE_KVS)
    return has_blocks or request.num_computed_tokens > 0
