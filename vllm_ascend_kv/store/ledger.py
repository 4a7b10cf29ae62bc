"""The jobs that workers have not finished yet, and the memory that each keeps from reuse."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from vllm_ascend_kv.store.index import Entry, HostIndex
from vllm_ascend_kv.store.jobs import JobReport


@dataclass
class _Job:
    entries: list[Entry]
    then: Callable[[set[int]], None]
    silent_workers: int
    failed_slots: set[int] = field(default_factory=set)


class JobLedger:
    def __init__(self, index: HostIndex, workers: int) -> None:
        self._index, self._workers = index, workers
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def open(self, entries: list[Entry], then: Callable[[set[int]], None] = lambda failed_slots: None) -> int:
        """Hold `entries` until every worker has reported the returned job, and then call `then`."""
        self._index.hold_again(entries)
        number = next(self._numbers)
        self._jobs[number] = _Job(entries, then, self._workers)
        return number

    def receive(self, reports: Iterable[JobReport]) -> None:
        for number, failed_slots in reports:
            job = self._jobs[number]
            job.failed_slots |= failed_slots
            job.silent_workers -= 1
            if not job.silent_workers:
                del self._jobs[number]
                job.then(job.failed_slots)
                self._index.release(job.entries)
