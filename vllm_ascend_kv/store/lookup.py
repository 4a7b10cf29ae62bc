"""Finds blocks in the pool for the scheduler, on a thread of its own."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice

from vllm_ascend_kv.lanes import Lane
from vllm_ascend_kv.store.jobs import Cuts
from vllm_ascend_kv.store.keys import Key
from vllm_ascend_kv.store.objects import Catalog
from vllm_ascend_kv.store.pool import Pool

Found = dict[Key, Cuts]
MAX_WRITER_SHAPES = 4


@dataclass(frozen=True)
class Lookup:
    answer: Future[Found]
    deadline: float


class Finder:
    def __init__(self, pool: Pool, catalog: Catalog, seconds: float) -> None:
        self.pool, self.catalog, self._seconds = pool, catalog, seconds
        self._lane = Lane("lookup")

    def start(self, groups: Sequence[list[Key]]) -> Lookup:
        """`groups` has the wanted keys of each cache group, in the prompt's order."""
        answer = self._lane.submit(lambda: {key: cuts for keys in groups for key, cuts in self._find(keys).items()})
        return Lookup(answer, time.monotonic() + self._seconds)

    def _find(self, keys: list[Key]) -> Found:
        """Look for blocks as this engine would write them, then as did the writer of the first one still missing."""
        found: Found = {}
        tried: list[Cuts] = []
        cuts = self.catalog.own_cuts(keys[0].group) if keys else None
        while cuts is not None and cuts not in tried and len(tried) < MAX_WRITER_SHAPES:
            tried.append(cuts)
            names = [self.catalog.names(key, cuts) for key in keys]
            exists = iter(self.pool.exist([name for block in names for name in block]))
            found |= {key: cuts for key, block in zip(keys, names, strict=True) if all([*islice(exists, len(block))])}
            keys = [key for key in keys if key not in found]
            cuts = self._writers_cuts(keys[0]) if keys else None
        return found

    def _writers_cuts(self, key: Key) -> Cuts | None:
        """Follow the block's first head from the first layer to the last, asking for every run that could come next."""
        all_cuts = []
        for section in self.catalog.sections[key.group]:
            cuts = [0]
            while stops := range(cuts[-1] + 1, len(section.layers) + 1):
                exists = self.pool.exist([section.name(key, 0, cuts[-1], stop) for stop in stops])
                if not any(exists):
                    return None
                cuts.append(max(stop for stop, present in zip(stops, exists, strict=True) if present))
            all_cuts.append(tuple(cuts))
        return tuple(all_cuts)

    def close(self) -> None:
        self.pool.close()
        self._lane.close()
