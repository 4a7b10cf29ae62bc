"""Decides which of a running request's blocks are saved, and pins them until they are."""

from collections.abc import Iterable
from functools import partial
from typing import Protocol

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

    def pin(self, block_ids: Iterable[int]) -> list[object]: ...

    def unpin(self, pins: list[object]) -> None: ...


class Saver:
    """Turns the blocks that a step fills into save jobs, for the host tier, and publish jobs, for the pool.

    For the scheduler's thread only.
    """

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

    def save(self, store_request: StoreRequest, tokens: int) -> None:
        """Queue the saves of the full blocks among the first `tokens` tokens.

        If the host tier is full, the rest is tried again in the request's next step.
        """
        if store_request.tables is None:
            return
        host_tokens, pool_tokens = self._savable(store_request, tokens)
        held: list[Entry] = []  # Kept from eviction until the jobs hold what they need.
        new: list[Entry] = []
        moves: list[DeviceBlock] = []
        published: list[Entry] = []
        for index, (policy, table) in enumerate(zip(self._tier.policies, store_request.tables, strict=True)):
            block_size = policy.group.block_size
            if not (full := range(store_request.saved[index], min(host_tokens // block_size, len(table)))):
                continue
            keys = store_request.keys(index)
            # The parent of the first new block.
            entry = self._tier.index.get(keys[full.start - 1]) if policy.is_chain and full.start else None
            if entry:
                self._tier.index.hold_again([entry])
                held.append(entry)
            for position in policy.savable(full, store_request.progress, store_request.request.num_tokens):
                if (block := table[position].block_id) != NULL_BLOCK:
                    is_new = not self._tier.index.get(keys[position])
                    if (entry := self._tier.hold(store_request, position, keys[position], entry)) is None:
                        break
                    held.append(entry)
                    if is_new:
                        new.append(entry)
                        moves.append(DeviceBlock(index, block, entry.slot))
                    if position < pool_tokens // block_size and (is_new or not entry.filling):
                        published.append(entry)
                store_request.saved[index] = position + 1
        if new:
            pins = self._blocks.pin(move.block for move in moves)
            store_request.saves += 1
            job = self._tier.jobs.open(new, partial(self._saved, store_request, new, pins))
            self._tier.step.saves.append(CopyJob(job, moves))
        if published and self._catalog:
            own_cuts = self._catalog.own_cuts
            items = [PoolBlock(each.key, each.slot, own_cuts(each.key.group), each.is_fetched) for each in published]
            job = self._tier.jobs.open(published, partial(self._published, published))
            self._tier.step.publishes.append(PoolJob(job, items))
        self._tier.index.release(held)

    def _savable(self, store_request: StoreRequest, tokens: int) -> tuple[int, int]:
        """Of the first `tokens` tokens, how many go to the host tier, and how many on to the pool."""
        options = self._options
        keyed = max(0, tokens - store_request.rules.lookahead) if store_request.has_keys else 0
        if not options.save:
            shared = 0
        elif options.save_decode_cache:
            shared = keyed
        else:
            shared = min(keyed, store_request.request.num_prompt_tokens)
        host_tokens = keyed if options.restore else shared
        pool_tokens = shared if self._catalog else 0
        return host_tokens, pool_tokens

    def _saved(self, store_request: StoreRequest, entries: list[Entry], pins: list[object], _: set[int]) -> None:
        self._blocks.unpin(pins)
        for entry in entries:
            entry.filling = False
            self._tier.events.filled(entry)
        self._count("saved_tokens_total", entries, "host")
        store_request.saves -= 1
        if not store_request.saves:
            self.leaving.discard(store_request)

    def _published(self, entries: list[Entry], failed_slots: set[int]) -> None:
        new = [entry for entry in entries if not entry.pooled]
        for entry in new:
            entry.pooled = entry.slot not in failed_slots
        self._count("saved_tokens_total", [entry for entry in new if entry.pooled], "pool")
        self._count("dropped_tokens_total", [entry for entry in new if not entry.pooled], "pool")

    def _count(self, metric: str, entries: list[Entry], path: str) -> None:
        blocks = sum(entry.key.group == self._tier.counted_group for entry in entries)
        self._recorder.record(metric, blocks * self._tier.groups[self._tier.counted_group].block_size, path)

    def count_unsaved(self, store_request: StoreRequest, tokens: int) -> None:
        """Count as dropped what a request that stops running should have saved, but has not."""
        policy, first = self._tier.policies[self._tier.counted_group], store_request.saved[self._tier.counted_group]
        block_size, length = policy.group.block_size, store_request.request.num_tokens
        for path, savable in zip(("host", "pool"), self._savable(store_request, tokens), strict=True):
            if blocks := policy.savable(range(first, savable // block_size), store_request.progress, length):
                self._recorder.record("dropped_tokens_total", len(blocks) * block_size, path)
