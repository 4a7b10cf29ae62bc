"""The jobs that workers have not finished yet, and the memory that each keeps from reuse."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from vllm_ascend_kv.store.index import Entry, HostIndex
from vllm_ascend_kv.store.jobs import JobReport


@dataclass
class _OpenJob:
    """A job that some worker has yet to report."""

    entries: list[Entry]
    then: Callable[[set[int]], None]
    missing_reports: int
    failed_slots: set[int] = field(default_factory=set)


class JobLedger:
    """Holds each job's entries until every worker has reported it. True while any job is open.

    For the scheduler's thread only.
    """

    def __init__(self, index: HostIndex, workers: int) -> None:
        self._index, self._workers = index, workers
        self._jobs: dict[int, _OpenJob] = {}
        self._numbers = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def open(self, entries: list[Entry], then: Callable[[set[int]], None] = lambda failed_slots: None) -> int:
        """Return a new job's number. Once every worker has reported it, call `then` and release `entries`."""
        self._index.hold_again(entries)
        number = next(self._numbers)
        self._jobs[number] = _OpenJob(entries, then, self._workers)
        return number

    def receive(self, reports: Iterable[JobReport]) -> None:
        for number, failed_slots in reports:
            job = self._jobs[number]
            job.failed_slots |= failed_slots
            job.missing_reports -= 1
            if not job.missing_reports:
                del self._jobs[number]
                job.then(job.failed_slots)
                self._index.release(job.entries)
