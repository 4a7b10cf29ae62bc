"""The store's scheduler half. It owns the host tier's index, and decides what workers fetch, load and save.

A hit is claimed only once its blocks are in the host tier, checked and held, so a load cannot fail.
"""

import time
from concurrent.futures import wait
from functools import partial
from typing import Any

from vllm_ascend_kv.config import StoreOptions
from vllm_ascend_kv.connectors import compat, engine
from vllm_ascend_kv.connectors.store_events import Events
from vllm_ascend_kv.connectors.store_request import Tracked
from vllm_ascend_kv.connectors.store_step import Step, WorkerDescription
from vllm_ascend_kv.memory.layout import NULL_BLOCK, Group
from vllm_ascend_kv.metrics import Recorder
from vllm_ascend_kv.store.index import Entry, HostIndex
from vllm_ascend_kv.store.jobs import Copy, Item, Move, Report, Transfer
from vllm_ascend_kv.store.keys import Key, fresh_epoch
from vllm_ascend_kv.store.ledger import Ledger
from vllm_ascend_kv.store.lookup import Finder, Found
from vllm_ascend_kv.store.objects import Catalog
from vllm_ascend_kv.store.pool import Pool
from vllm_ascend_kv.store.settings import pool_settings

# A healthy pool answers within a millisecond. Waiting this long in a step saves a new request a whole step.
LOOKUP_GRACE_SECONDS = 0.005


class StoreScheduler:
    block_pool: Any

    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, groups: list[Group], options: StoreOptions, recorder: Recorder
    ) -> None:
        self._groups, self._options, self._recorder = groups, options, recorder
        self._counted_group = next((index for index, group in enumerate(groups) if group.reach is None), 0)
        self._lookahead = compat.draft_lookahead(vllm_config)
        self._settings = pool_settings(options)
        if self._settings:
            self._fingerprint, self._host = engine.fingerprint(vllm_config, options), engine.host_address(options)
        self.events = Events(vllm_config, kv_cache_config)
        self._finder: Finder | None = None
        self._epoch = ""
        self._requests: dict[str, Tracked] = {}
        self._loading: dict[str, Any] = {}  # Requests that hold blocks for our load and have not run yet.
        self._running: set[Tracked] = set()
        self._leaving: set[Tracked] = set()  # Preempted or finished while a save reads their blocks.
        self._step = Step()
        self._grace = LOOKUP_GRACE_SECONDS

    def describe_workers(self, workers: list[WorkerDescription]) -> None:
        self._index = HostIndex(min(worker.capacity for worker in workers), self.events.evicted)
        self._ledger = Ledger(self._index, len(workers))
        if self._settings:
            self._step.catalog = Catalog(self._fingerprint, [worker.layout for worker in workers])
            self._finder = Finder(Pool(self._settings, self._host), self._step.catalog, self._options.lookup_seconds)
            if self._options.load:
                self._finder.pool.open()

    @property
    def has_work(self) -> bool:
        return bool(self._ledger)

    @property
    def will_free_blocks(self) -> bool:
        return bool(self._leaving)

    def close(self) -> None:
        if self._finder:
            self._finder.close()

    def reset(self) -> None:
        """Nothing stored so far is found again, and what running requests have computed is not saved."""
        self._epoch = fresh_epoch()
        self._index.clear()
        for state in self._requests.values():
            self._stop_running(state)
            self._release(state)
            state.rekey(self._epoch)
            state.lookup = None
            state.has_keys &= not state.request.num_computed_tokens

    def _state(self, request: Any) -> Tracked:
        """Made on first use, because not all of vllm-ascend's schedulers announce new requests."""
        if request.request_id not in self._requests:
            self._requests[request.request_id] = Tracked(request, self._groups, self._lookahead, self._epoch)
        return self._requests[request.request_id]

    # Loading.

    def may_load(self, request: Any) -> bool:
        wanted = self._options.load or (self._options.restore and request.num_preemptions)
        return bool(wanted) and not compat.skips_external_kv(request)

    def match(self, request: Any, local: int) -> int | None:
        state = self._state(request)
        self._preempted(state)
        if state.saves or (state.awaited and state.awaited.filling):
            return None
        if compat.would_block_loads(request, self.block_pool, self._groups, list(self._loading.values())):
            return None
        if not state.has_keys or not self.may_load(request):
            return 0
        state.local = local
        # A prefill engine supplies the whole prompt, so only what host memory has in full is worth taking from here.
        params = request.kv_transfer_params
        has_supplier = isinstance(params, dict) and params.get("do_remote_prefill") and not request.num_preemptions
        if self._finder and not state.asked_pool and not has_supplier and not self._ask_pool(state, self._finder):
            return None
        tokens = state.longest_hit(self._index.get)
        if tokens <= local or (has_supplier and tokens < state.longest_hit(lambda key: True)):
            return 0
        state.awaited = next((entry for _, entry in self._entries(state, tokens) if entry.filling), None)
        return None if state.awaited else tokens - local

    def _entries(self, state: Tracked, tokens: int) -> list[tuple[int, Entry]]:
        return [(position, entry) for position, key in state.needed(tokens) if (entry := self._index.get(key))]

    def _ask_pool(self, state: Tracked, finder: Finder) -> bool:
        """Look up what the host tier lacks, and start fetching it. False means that the request must ask again."""
        if state.lookup is None:
            lacking = [
                [key for key in state.keys(index)[state.local // group.block_size :] if not self._index.get(key)]
                for index, group in enumerate(self._groups)
            ]
            if not any(lacking) or not finder.pool.available:
                return True
            state.lookup, started = finder.start(lacking), time.monotonic()
            wait([state.lookup.answer], max(0, self._grace))
            self._grace -= time.monotonic() - started
        answer, overdue = state.lookup.answer, time.monotonic() - state.lookup.deadline
        if not answer.done():
            if overdue < 0:
                return False
            answer.cancel()
            self._recorder.record("failures_total", 1, "pool_lookup")
            finder.pool.suspend("a lookup took longer than 'lookup_seconds'")
        elif not answer.exception() and not self._fetch(state, answer.result(), overdue < self._options.fetch_seconds):
            return False
        state.asked_pool, state.lookup = True, None
        return True

    def _fetch(self, state: Tracked, found: Found, may_wait: bool) -> bool:
        """False means that room for the whole hit is worth waiting for."""

        def has(key: Key) -> bool:
            return key in found or self._index.get(key) is not None

        tokens = state.longest_hit(has) if found else state.local
        while tokens > state.local:
            needed, present = list(state.needed(tokens)), [entry for _, entry in self._entries(state, tokens)]
            room = self._index.capacity - self._index.held + sum(entry.holds > 0 for entry in present)
            if len(needed) <= room:
                break
            if may_wait and self._ledger:
                return False
            tokens = state.longest_hit(has, state.local + (tokens + 1 - state.local) * room // len(needed))
        else:
            return True

        self._index.hold_again(present)
        new, parent = [], None
        for position, key in needed:
            is_new = not self._index.get(key)
            parent = self._hold(state, position, key, parent)
            if parent is None:
                break
            state.held.append(parent)
            if is_new:
                new.append(parent)
                if state.fetched_from is None and key.group == self._counted_group:
                    state.fetched_from = position * self._groups[key.group].block_size
        self._index.release(present)
        if new:
            items = [Item(entry.key, entry.slot, found[entry.key]) for entry in new]
            self._step.fetches.append(Transfer(self._ledger.open(new, partial(self._fetched, new)), items))
        return True

    def _hold(self, state: Tracked, position: int, key: Key, previous: Entry | None) -> Entry | None:
        """A window's blocks are of use without the ones before them, so they have no parent."""
        group, is_new = self._groups[key.group], not self._index.get(key)
        continues = previous is not None and previous.key.group == key.group and group.reach is None
        entry = self._index.hold(key, previous if continues else None)
        if entry and is_new:
            self.events.describe(entry, state.request, position * group.block_size, (position + 1) * group.block_size)
        return entry

    def _fetched(self, entries: list[Entry], failed_slots: set[int]) -> None:
        for entry in entries:
            entry.filling, entry.pooled = False, True
            if entry.slot in failed_slots:
                self._index.forget(entry)
            else:
                self.events.filled(entry)

    def allocated(self, request: Any, blocks: Any, external: int) -> None:
        state = self._state(request)
        if external:
            tokens, tables = state.local + external, blocks.get_block_ids()
            found = self._entries(state, tokens)
            moves = [Move(entry.key.group, tables[entry.key.group][at], entry.slot) for at, entry in found]
            job = self._ledger.open([entry for _, entry in found])
            waiter = request.request_id if self._options.load_async else ""
            self._step.loads.append(Copy(job, [move for move in moves if move.block != NULL_BLOCK], waiter))
            self._loading[request.request_id] = request
            pooled = self.pooled_tokens(request, external)
            self._recorder.record("tokens_total", pooled, "pool")
            self._recorder.record("tokens_total", external - pooled, "host")
            if request.num_preemptions:
                self._recorder.record("restored_tokens_total", external)
        self._release(state)

    def pooled_tokens(self, request: Any, external: int) -> int:
        state = self._state(request)
        return 0 if state.fetched_from is None else min(external, max(0, state.local + external - state.fetched_from))

    def _release(self, state: Tracked) -> None:
        held, state.held, state.awaited = state.held, [], None
        self._index.release(held)

    # Steps.

    def build(self, output: Any) -> Step:
        for request_id in output.preempted_req_ids or ():
            if request_id in self._requests:
                self._preempted(self._requests[request_id])
        runs_after_load = []
        for request_id, admitted, blocks, start, stop in compat.scheduled_requests(output):
            if (state := self._requests.get(request_id)) is None:
                continue
            if self._loading.pop(request_id, None) is not None:
                runs_after_load.append(stop - start)
            if admitted and blocks is not None:
                if state.stop > start and state.request.num_preemptions:
                    self._recorder.record("recomputed_tokens_total", min(state.stop, state.request.num_tokens) - start)
                state.tables, state.start, state.saved = [list(table) for table in blocks], 0, [0] * len(blocks)
                self._running.add(state)
            elif state.tables is not None and blocks is not None:
                for table, new in zip(state.tables, blocks, strict=True):
                    table += new
            state.start, state.stop = max(state.start, start), stop
            # Later positions hold guesses: drafts, or a token that is not sampled yet.
            self._save(state, min(stop, state.request.num_tokens))
        step, self._step, self._grace = self._step, Step(), LOOKUP_GRACE_SECONDS
        step.longest_run = max(output.num_scheduled_tokens.values(), default=0)
        step.shortest_run_after_load = min(runs_after_load, default=0)
        step.idle = not self._running and not step.longest_run
        self._recorder.record("host_blocks", len(self._index))
        return step

    def receive(self, reports: list[Report]) -> None:
        self._ledger.receive(reports)

    def _preempted(self, state: Tracked) -> None:
        if state.tables is None:
            return
        self._count_unsaved(state, min(state.stop, state.request.num_tokens))
        self._stop_running(state)
        state.local, state.asked_pool, state.fetched_from = 0, False, None
        if self._options.restore and state.has_keys and (tokens := state.longest_hit(self._index.get)):
            state.held = [entry for _, entry in self._entries(state, tokens)]
            self._index.hold_again(state.held)

    def _stop_running(self, state: Tracked) -> None:
        state.tables = None
        self._running.discard(state)
        if state.saves:
            self._leaving.add(state)

    def finished(self, request: Any, tables: Any) -> bool:
        """Whether vLLM must keep the blocks. It then keeps stepping too, which a pin alone would not make it do."""
        self._loading.pop(request.request_id, None)
        if (state := self._requests.pop(request.request_id, None)) is None:
            return False
        if state.tables is not None:
            state.tables = [list(table) for table in tables]
            tokens = min(state.stop, max(request.num_prompt_tokens, request.num_tokens - 1))
            self._save(state, tokens)
            self._count_unsaved(state, tokens)
        self._stop_running(state)
        self._release(state)
        if state.lookup:
            state.lookup.answer.cancel()
        state.delays_free = state.saves > 0  # Never so during a load, since `match` waits for a request's saves.
        return state.delays_free

    # Saving.

    def _savable(self, state: Tracked, tokens: int) -> tuple[int, int]:
        """Of the first `tokens` tokens, how many go to the host tier, and how many on to the pool."""
        options, tokens = self._options, max(0, tokens - self._lookahead) if state.has_keys else 0
        shared = tokens if options.save_decode_cache else min(tokens, state.request.num_prompt_tokens)
        shared = shared if options.save else 0
        return tokens if options.restore else shared, shared if self._finder else 0

    def _save(self, state: Tracked, tokens: int) -> None:
        """If the tier is full, the rest is tried again in the request's next step."""
        if state.tables is None:
            return
        kept, shared = self._savable(state, tokens)
        held, new, moves, published = [], [], [], []
        for index, (group, table) in enumerate(zip(self._groups, state.tables, strict=True)):
            # vLLM may have given the blocks behind a window to another request.
            first = max(state.saved[index], group.needed_blocks(state.start).start)
            if not (positions := range(first, min(kept // group.block_size, len(table)))):
                continue
            keys = state.keys(index)
            if entry := self._index.get(keys[first - 1]) if first else None:
                self._index.hold_again([entry])
                held.append(entry)
            for position in positions:
                if table[position] != NULL_BLOCK:
                    is_new = not self._index.get(keys[position])
                    if (entry := self._hold(state, position, keys[position], entry)) is None:
                        break
                    held.append(entry)
                    if is_new:
                        new.append(entry)
                        moves.append(Move(index, table[position], entry.slot))
                    if position < shared // group.block_size and (is_new or not entry.filling):
                        published.append(entry)
                state.saved[index] = position + 1
        if new:
            blocks = [self.block_pool.blocks[move.block] for move in moves]
            self.block_pool.touch(blocks)
            state.saves += 1
            self._step.saves.append(Copy(self._ledger.open(new, partial(self._saved, state, new, blocks)), moves))
        if published and self._finder:
            own_cuts = self._finder.catalog.own_cuts
            items = [Item(entry.key, entry.slot, own_cuts(entry.key.group)) for entry in published]
            job = self._ledger.open(published, partial(self._published, published))
            self._step.publishes.append(Transfer(job, items))
        self._index.release(held)

    def _saved(self, state: Tracked, entries: list[Entry], blocks: list[Any], _: set[int]) -> None:
        self.block_pool.free_blocks(reversed(blocks))
        for entry in entries:
            entry.filling = False
            self.events.filled(entry)
        self._count("saved_tokens_total", entries, "host")
        state.saves -= 1
        if not state.saves:
            self._leaving.discard(state)
            if state.delays_free:
                self._step.saved_requests.append(state.request.request_id)

    def _published(self, entries: list[Entry], failed_slots: set[int]) -> None:
        new = [entry for entry in entries if not entry.pooled]
        for entry in new:
            entry.pooled = entry.slot not in failed_slots
        self._count("saved_tokens_total", [entry for entry in new if entry.pooled], "pool")
        self._count("dropped_tokens_total", [entry for entry in new if not entry.pooled], "pool")

    def _count(self, metric: str, entries: list[Entry], path: str) -> None:
        blocks = sum(entry.key.group == self._counted_group for entry in entries)
        self._recorder.record(metric, blocks * self._groups[self._counted_group].block_size, path)

    def _count_unsaved(self, state: Tracked, tokens: int) -> None:
        block_size = self._groups[self._counted_group].block_size
        for path, savable in zip(("host", "pool"), self._savable(state, tokens), strict=True):
            if (blocks := savable // block_size - state.saved[self._counted_group]) > 0:
                self._recorder.record("dropped_tokens_total", blocks * block_size, path)
