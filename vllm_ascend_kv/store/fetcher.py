"""Decides what a waiting request fetches from the pool into the host tier."""

import time
from concurrent.futures import wait
from functools import partial

from vllm_ascend_kv.metrics import Recorder
from vllm_ascend_kv.options.connectors import StoreOptions
from vllm_ascend_kv.store.index import Entry
from vllm_ascend_kv.store.jobs import PoolBlock, PoolJob
from vllm_ascend_kv.store.keys import BlockKey
from vllm_ascend_kv.store.pool.lookup import Found, PoolFinder
from vllm_ascend_kv.store.request import StoreRequest
from vllm_ascend_kv.store.tier import HostTierState

# A healthy pool answers within a millisecond. Waiting this long in a step saves a new request a whole step.
LOOKUP_GRACE_SECONDS = 0.005


class Fetcher:
    """The scheduler's side of lookups and fetches. It blocks for at most `LOOKUP_GRACE_SECONDS` a step."""

    def __init__(self, tier: HostTierState, finder: PoolFinder, options: StoreOptions, recorder: Recorder) -> None:
        self._tier, self.finder, self._options, self._recorder = tier, finder, options, recorder
        self._grace = LOOKUP_GRACE_SECONDS
        self._fetched_for: set[StoreRequest] = set()  # They give their slots back once vLLM admits them.

    def next_step(self) -> None:
        self._fetched_for = {state for state in self._fetched_for if state.held}
        self._grace = LOOKUP_GRACE_SECONDS

    def ask(self, state: StoreRequest) -> bool:
        """Look up what the host tier lacks, and start fetching it. False means that the request must ask again."""
        if state.lookup is None:
            lacking = [
                [key for key in state.keys(index)[state.local // group.block_size :] if not self._tier.index.get(key)]
                for index, group in enumerate(self._tier.groups)
            ]
            if not any(lacking) or not self.finder.pool.available:
                return True
            state.lookup, started = self.finder.start(lacking), time.monotonic()
            wait([state.lookup.answer], max(0, self._grace))
            self._grace -= time.monotonic() - started
        lookup = state.lookup
        if not lookup.answer.done():
            if not self.finder.gives_up(lookup):
                return False
            lookup.answer.cancel()
            self._recorder.record("failures_total", 1, "pool_lookup")
        elif not lookup.answer.exception():
            expects_room = bool(self._tier.ledger or self._fetched_for)
            may_wait = expects_room and time.monotonic() < lookup.deadline + self._options.fetch_seconds
            # Measuring the hit takes as long as the prompt is, so it is repeated only when the room has changed.
            is_still_full = may_wait and lookup.held_when_full == self._tier.index.held
            if is_still_full or not self._fetch(state, lookup.answer.result(), may_wait):
                lookup.held_when_full = self._tier.index.held
                return False
        state.asked_pool, state.lookup = True, None
        return True

    def _fetch(self, state: StoreRequest, found: Found, may_wait: bool) -> bool:
        """False means that room for the whole hit is worth waiting for."""

        def has(key: BlockKey) -> bool:
            return key in found or self._tier.index.get(key) is not None

        tokens = state.longest_hit(has) if found else state.local
        while tokens > state.local:
            needed, present = list(state.needed(tokens)), [entry for _, entry in self._tier.entries(state, tokens)]
            room = self._tier.index.capacity - self._tier.index.held + sum(entry.holds > 0 for entry in present)
            if len(needed) <= room:
                break
            if may_wait:
                return False
            tokens = state.longest_hit(has, state.local + (tokens + 1 - state.local) * room // len(needed))
        else:
            return True

        self._tier.index.hold_again(present)
        new, parent = [], None
        for position, key in needed:
            is_new = not self._tier.index.get(key)
            parent = self._tier.hold(state, position, key, parent)
            if parent is None:
                break
            state.held.append(parent)
            if is_new:
                new.append(parent)
                if state.fetched_from is None and key.group == self._tier.counted_group:
                    state.fetched_from = position * self._tier.groups[key.group].block_size
        self._tier.index.release(present)
        if new:
            self._fetched_for.add(state)
            items = [PoolBlock(entry.key, entry.slot, found[entry.key]) for entry in new]
            self._tier.step.fetches.append(PoolJob(self._tier.ledger.open(new, partial(self._fetched, new)), items))
        return True

    def _fetched(self, entries: list[Entry], failed_slots: set[int]) -> None:
        for entry in entries:
            entry.filling, entry.pooled = False, True
            if entry.slot in failed_slots:
                self._tier.index.forget(entry)
            else:
                self._tier.events.filled(entry)
