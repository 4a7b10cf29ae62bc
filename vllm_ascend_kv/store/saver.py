"""Decides which of a running request's blocks are saved, and pins them until they are."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Protocol

from vllm_ascend_kv.memory.layout import NULL_BLOCK
from vllm_ascend_kv.metrics import Recorder
from vllm_ascend_kv.options.connectors import StoreOptions
from vllm_ascend_kv.store.index import Entry
from vllm_ascend_kv.store.jobs import CopyJob, DeviceBlock, PoolBlock, PoolJob
from vllm_ascend_kv.store.pool.objects import ObjectCatalog
from vllm_ascend_kv.store.request import StoreRequest
from vllm_ascend_kv.store.tier import HostTierState


class BlockPins(Protocol):
    """Keeps device blocks from being reused while a save reads them."""

    def pin(self, block_ids: Iterable[int]) -> list[Any]: ...

    def unpin(self, pins: list[Any]) -> None: ...


class Saver:
    def __init__(
        self,
        tier: HostTierState,
        blocks: BlockPins,
        catalog: ObjectCatalog | None,
        options: StoreOptions,
        recorder: Recorder,
    ) -> None:
        self._tier, self._blocks, self._catalog = tier, blocks, catalog
        self._options, self._recorder = options, recorder
        self.leaving: set[StoreRequest] = set()  # Preempted or finished while a save reads their blocks.

    def save(self, state: StoreRequest, tokens: int) -> None:
        """If the tier is full, the rest is tried again in the request's next step."""
        if state.tables is None:
            return
        kept, shared = self._savable(state, tokens)
        held, new, moves, published = [], [], [], []
        for index, (group, table) in enumerate(zip(self._tier.groups, state.tables, strict=True)):
            # vLLM may have given the blocks behind a window to another request.
            first = max(state.saved[index], group.needed_blocks(state.start).start)
            if not (positions := range(first, min(kept // group.block_size, len(table)))):
                continue
            keys = state.keys(index)
            if entry := self._tier.index.get(keys[first - 1]) if first else None:
                self._tier.index.hold_again([entry])
                held.append(entry)
            for position in positions:
                if table[position] != NULL_BLOCK:
                    is_new = not self._tier.index.get(keys[position])
                    if (entry := self._tier.hold(state, position, keys[position], entry)) is None:
                        break
                    held.append(entry)
                    if is_new:
                        new.append(entry)
                        moves.append(DeviceBlock(index, table[position], entry.slot))
                    if position < shared // group.block_size and (is_new or not entry.filling):
                        published.append(entry)
                state.saved[index] = position + 1
        if new:
            blocks = self._blocks.pin(move.block for move in moves)
            state.saves += 1
            self._tier.step.saves.append(
                CopyJob(self._tier.ledger.open(new, partial(self._saved, state, new, blocks)), moves)
            )
        if published and self._catalog:
            own_cuts = self._catalog.own_cuts
            items = [PoolBlock(entry.key, entry.slot, own_cuts(entry.key.group)) for entry in published]
            job = self._tier.ledger.open(published, partial(self._published, published))
            self._tier.step.publishes.append(PoolJob(job, items))
        self._tier.index.release(held)

    def _savable(self, state: StoreRequest, tokens: int) -> tuple[int, int]:
        """Of the first `tokens` tokens, how many go to the host tier, and how many on to the pool."""
        options, tokens = self._options, max(0, tokens - state.lookahead) if state.has_keys else 0
        shared = tokens if options.save_decode_cache else min(tokens, state.request.num_prompt_tokens)
        shared = shared if options.save else 0
        return tokens if options.restore else shared, shared if self._catalog else 0

    def _saved(self, state: StoreRequest, entries: list[Entry], blocks: list[Any], _: set[int]) -> None:
        self._blocks.unpin(blocks)
        for entry in entries:
            entry.filling = False
            self._tier.events.filled(entry)
        self._count("saved_tokens_total", entries, "host")
        state.saves -= 1
        if not state.saves:
            self.leaving.discard(state)

    def _published(self, entries: list[Entry], failed_slots: set[int]) -> None:
        new = [entry for entry in entries if not entry.pooled]
        for entry in new:
            entry.pooled = entry.slot not in failed_slots
        self._count("saved_tokens_total", [entry for entry in new if entry.pooled], "pool")
        self._count("dropped_tokens_total", [entry for entry in new if not entry.pooled], "pool")

    def _count(self, metric: str, entries: list[Entry], path: str) -> None:
        blocks = sum(entry.key.group == self._tier.counted_group for entry in entries)
        self._recorder.record(metric, blocks * self._tier.groups[self._tier.counted_group].block_size, path)

    def count_unsaved(self, state: StoreRequest, tokens: int) -> None:
        block_size = self._tier.groups[self._tier.counted_group].block_size
        for path, savable in zip(("host", "pool"), self._savable(state, tokens), strict=True):
            if (blocks := savable // block_size - state.saved[self._tier.counted_group]) > 0:
                self._recorder.record("dropped_tokens_total", blocks * block_size, path)
