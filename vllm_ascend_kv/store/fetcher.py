"""Decides what a waiting request fetches from the pool into the host tier."""

import logging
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

logger = logging.getLogger("vllm.ascend_kv")

# How long one step may wait for lookups. A healthy pool answers within a millisecond, so this short wait saves a new
# request a whole step.
LOOKUP_GRACE_SECONDS = 0.005


class Fetcher:
    """Starts waiting requests' lookups, and turns their answers into fetch jobs.

    For the scheduler's thread only, which it blocks for at most `LOOKUP_GRACE_SECONDS` a step.
    """

    def __init__(self, tier: HostTierState, finder: PoolFinder, options: StoreOptions, recorder: Recorder) -> None:
        self._tier, self.finder, self._options, self._recorder = tier, finder, options, recorder
        self._grace_left = LOOKUP_GRACE_SECONDS
        self._has_warned = False
        # Requests that hold fetched slots, which they give back once vLLM admits them.
        self._awaiting_admission: set[StoreRequest] = set()

    def next_step(self) -> None:
        self._awaiting_admission = {store_request for store_request in self._awaiting_admission if store_request.held}
        self._grace_left = LOOKUP_GRACE_SECONDS

    def poll_lookup(self, store_request: StoreRequest) -> bool:
        """Look up what the host tier lacks, and start to fetch it. True once the lookup is over, if not the fetch."""
        if store_request.lookup is None:
            lacking = [[key for key in keys if not self._tier.index.get(key)] for keys in store_request.wanted()]
            if not any(lacking) or not self.finder.pool.available:
                return True
            store_request.lookup = self.finder.start(lacking)
            started = time.monotonic()
            wait([store_request.lookup.answer], max(0, self._grace_left))
            self._grace_left -= time.monotonic() - started
        lookup = store_request.lookup
        if not lookup.answer.done():
            if not self.finder.gives_up(lookup):
                return False
            lookup.answer.cancel()
            self._recorder.record("failures_total", 1, "pool_lookup")
        elif lookup.answer.exception():
            self._recorder.record("failures_total", 1, "pool_lookup")
        else:
            expects_room = bool(self._tier.jobs or self._awaiting_admission)
            may_wait = expects_room and time.monotonic() < lookup.deadline + self._options.fetch_seconds
            # Finding the hit takes time in proportion to the prompt, so it is repeated only when the host tier's room
            # has changed.
            is_still_full = may_wait and lookup.held_when_full == self._tier.index.num_held
            if is_still_full or not self._fetch(store_request, lookup.answer.result(), may_wait):
                lookup.held_when_full = self._tier.index.num_held
                return False
        store_request.asked_pool, store_request.lookup = True, None
        return True

    def _fetch(self, store_request: StoreRequest, found: Found, may_wait: bool) -> bool:
        """Give slots to the longest hit that fits the host tier, and queue a fetch of the blocks that it lacks.

        If the whole hit does not fit and the request `may_wait` for room, do nothing and return False.
        """

        def has(key: BlockKey) -> bool:
            return key in found or self._tier.index.get(key) is not None

        longest = tokens = store_request.longest_hit(has) if found else store_request.local
        while tokens > store_request.local:
            needed = list(store_request.needed(tokens))
            present = [entry for _, entry in self._tier.entries(store_request, tokens)]
            room = self._tier.index.capacity - self._tier.index.num_held + sum(entry.holds > 0 for entry in present)
            if len(needed) <= room:
                break
            if may_wait:  # For room, but not for more than the whole tier.
                room = self._tier.index.capacity
                if len(needed) <= room:
                    return False
            # Shorten the hit in proportion to the room, and try again.
            limit = store_request.local + (tokens + 1 - store_request.local) * room // len(needed)
            tokens = store_request.longest_hit(has, limit)
        if tokens < longest:
            self._note_shortened(longest, tokens)
        if tokens <= store_request.local:
            return True

        self._tier.index.hold_again(present)  # Otherwise the hit's new blocks could evict its present ones.
        new, parent = [], None
        for position, key in needed:
            is_new = not self._tier.index.get(key)
            parent = self._tier.hold(store_request, position, key, parent)
            if parent is None:
                break
            store_request.held.append(parent)
            if is_new:
                parent.is_fetched = True
                new.append(parent)
                if store_request.fetched_from is None and key.group == self._tier.counted_group:
                    store_request.fetched_from = position * self._tier.groups[key.group].block_size
        self._tier.index.release(present)
        if new:
            self._awaiting_admission.add(store_request)
            items = [PoolBlock(entry.key, entry.slot, found[entry.key], entry.is_fetched) for entry in new]
            job = self._tier.jobs.open(new, partial(self._fetched, new))
            self._tier.step.fetches.append(PoolJob(job, items))
        return True

    def _note_shortened(self, longest: int, tokens: int) -> None:
        self._recorder.record("shortened_hits_total")
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A hit of %d tokens in the KV pool was cut to %d, for lack of room in the host tier. "
                "Raise 'host_size'. ascend_kv_shortened_hits_total counts further such hits.",
                longest,
                tokens,
            )

    def _fetched(self, entries: list[Entry], failed_slots: set[int]) -> None:
        for entry in entries:
            entry.filling, entry.pooled = False, True
            if entry.slot in failed_slots:
                self._tier.index.forget(entry)
            else:
                self._tier.events.filled(entry)
