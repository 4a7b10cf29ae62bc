"""Finds blocks in the pool for the scheduler, on a thread of its own.

Lookups that are open at the same time share their calls to the master, the oldest first, and none may fill a call.
So a burst needs few round trips, and one long prompt does not hold up the rest.
"""

import logging
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import compress, islice, product
from typing import TypeVar

from vllm_ascend_kv.store.jobs import Cuts
from vllm_ascend_kv.store.keys import BlockKey
from vllm_ascend_kv.store.pool.backend import PoolBackend
from vllm_ascend_kv.store.pool.objects import ObjectCatalog
from vllm_ascend_kv.threads import DaemonExecutor

logger = logging.getLogger("vllm.ascend_kv")

Found = dict[BlockKey, Cuts]
MAX_WRITER_SHAPES = 4  # How many ways of cutting the layers into pipeline stages one lookup tries.
# The names in one call, which a healthy master answers in milliseconds however many lookups wait.
MAX_CALL_NAMES = 4096
MAX_SHARE_NAMES = MAX_CALL_NAMES // 4  # One lookup's share of a call.

T = TypeVar("T")
Search = Generator[list[str], list[bool], T]  # Yields object names, and is sent whether each of them exists.


@dataclass
class Lookup:
    """One request's search of the pool.

    1. `PoolFinder.start` queues it.
    2. On the finder's thread, `search` yields `names`. The pool's replies collect in `exists`, over several calls if
       need be, and are sent back to `search`. This repeats until the search returns.
    3. `answer` gets the blocks that were found, or an error. The scheduler ends a lookup early by cancelling `answer`.

    `search`, `names` and `exists` belong to the finder's thread, and `held_when_full` to the scheduler's.
    """

    search: Search[Found]
    deadline: float
    calls_before: int  # How many calls the master had answered when it began.
    answer: Future[Found] = field(default_factory=Future)
    names: list[str] | None = None  # What the search has last asked.
    exists: list[bool] = field(default_factory=list)  # As much of the reply as has come.
    held_when_full: int | None = None  # The host tier's held blocks when it last had no room for the hit.


class PoolFinder:
    """Runs lookups on a thread of its own. Only the scheduler's thread calls its public methods."""

    def __init__(self, pool: PoolBackend, catalog: ObjectCatalog, seconds: float) -> None:
        self.pool, self.catalog, self._seconds = pool, catalog, seconds
        self._open: deque[Lookup] = deque()
        self._calls = 0
        self._calling_since: float | None = None
        self._executor = DaemonExecutor("lookup")

    def start(self, groups: Sequence[list[BlockKey]]) -> Lookup:
        """`groups` has the wanted keys of each cache group, in the prompt's order."""
        lookup = Lookup(self._find_all(groups), time.monotonic() + self._seconds, self._calls)
        self._open.append(lookup)
        self._executor.submit(self._serve)
        return lookup

    def gives_up(self, lookup: Lookup) -> bool:
        """Whether an unanswered lookup has waited enough.

        A lookup may be late only because it queued behind our others. So the pool is suspended only if a single call to
        the master is late.
        """
        now, since = time.monotonic(), self._calling_since
        if since is not None and now - since >= self._seconds:
            self.pool.suspend("its master took longer than 'lookup_seconds' to answer")
            return True
        # If no call has been answered since the lookup began, the master may be frozen. The call started just after the
        # lookup, so wait past the deadline to see it become late, which suspends the pool.
        is_silent = self._calls == lookup.calls_before
        return now >= lookup.deadline + (self._seconds if is_silent else 0)

    def _serve(self) -> None:
        """Call the pool until no lookup is open, filling each call with shares of the oldest ones."""
        while self._open:
            shares: list[tuple[Lookup, int]] = []
            names: list[str] = []
            while self._open and len(names) < MAX_CALL_NAMES:
                lookup = self._open.popleft()
                if share := self._next_names(lookup, min(MAX_SHARE_NAMES, MAX_CALL_NAMES - len(names))):
                    shares.append((lookup, len(share)))
                    names += share
            if not names:
                continue
            try:
                exists = iter(self._call(names))
            except Exception as error:
                for lookup, _ in shares:
                    _fail(lookup, error)
                continue
            for lookup, count in shares:
                lookup.exists += islice(exists, count)
            unfinished = [lookup for lookup, _ in reversed(shares) if self._next_names(lookup, 1)]
            self._open.extendleft(unfinished)  # Back at the front, in their old order.

    def _next_names(self, lookup: Lookup, most: int) -> list[str]:
        """Advance the search, and return up to `most` names to ask next. An empty list means that it has ended."""
        try:
            while not lookup.answer.done():
                if lookup.names is None:
                    lookup.names = next(lookup.search)
                elif (known := len(lookup.exists)) < len(lookup.names):
                    return lookup.names[known : known + most]
                else:
                    lookup.names, lookup.exists = lookup.search.send(lookup.exists), []
        except StopIteration as end:
            if lookup.answer.set_running_or_notify_cancel():
                lookup.answer.set_result(end.value)
        except Exception as error:
            _fail(lookup, error)
        return []

    def _call(self, names: list[str]) -> list[bool]:
        self._calling_since = time.monotonic()
        try:
            return self.pool.exist(names)
        finally:
            self._calling_since, self._calls = None, self._calls + 1

    def _find_all(self, groups: Sequence[list[BlockKey]]) -> Search[Found]:
        found: Found = {}
        for keys in groups:
            found |= yield from self._find(keys)
        return found

    def _find(self, keys: list[BlockKey]) -> Search[Found]:
        """Look for one cache group's blocks, first as cut into objects by this engine's pipeline stages.

        If some are missing, learn how their writer cut its layers, and look for the rest that way.
        """
        found: Found = {}
        tried: list[Cuts] = []
        cuts = self.catalog.own_cuts(keys[0].group) if keys else None
        while cuts is not None and cuts not in tried and len(tried) < MAX_WRITER_SHAPES:
            tried.append(cuts)
            names = [self.catalog.names(key, cuts) for key in keys]
            exists = iter((yield [name for block in names for name in block]))
            for key, block in zip(keys, names, strict=True):
                replies = list(islice(exists, len(block)))  # In full, or `all` would leave some to the next block.
                if all(replies):
                    found[key] = cuts
            keys = [key for key in keys if key not in found]
            cuts = (yield from self._writers_cuts(keys)) if keys else None
        return found

    def _writers_cuts(self, keys: list[BlockKey]) -> Search[Cuts | None]:
        """How the writer of the first of these blocks cut its layers into objects, or None if the pool lacks it.

        It follows head 0 from the first layer to the last, asking for every range of layers that could come next.
        Only some boundaries have a snapshot, so of those it asks for all, and takes the latest that exists.
        """
        group = keys[0].group
        pages = [key.pages[0] for key in (keys if self.catalog.groups[group].recurrent else keys[:1])]
        all_cuts = []
        for section in self.catalog.sections[group]:
            cuts = [0]
            while candidates := list(product(pages, range(cuts[-1] + 1, len(section.layers) + 1))):
                exists = yield [section.name(page, 0, cuts[-1], stop) for page, stop in candidates]
                if not any(exists):
                    return None
                page, stop = list(compress(candidates, exists))[-1]
                pages = [page]
                cuts.append(stop)
            all_cuts.append(tuple(cuts))
        return tuple(all_cuts)

    def close(self) -> None:
        self.pool.close()
        self._executor.close()


def _fail(lookup: Lookup, error: Exception) -> None:
    logger.error("A lookup in the KV pool failed", exc_info=error)
    if lookup.answer.set_running_or_notify_cancel():
        lookup.answer.set_exception(error)
