"""Moves one worker's share of blocks between the host tier and the pool.

Mooncake only ever sees staging buffers. So a job can be given up at any time, however long the pool then takes.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.device import Buffer, Device
from vllm_ascend_kv.memory.layout import Layout
from vllm_ascend_kv.memory.plan import Plan
from vllm_ascend_kv.metrics import Recorder
from vllm_ascend_kv.options.mooncake_json import PoolSettings
from vllm_ascend_kv.store.host import HostTier
from vllm_ascend_kv.store.jobs import JobReport, PoolBlock, PoolJob
from vllm_ascend_kv.store.pool.mooncake import FULL, MISSING, MooncakePool
from vllm_ascend_kv.store.pool.objects import CHECKSUM_BYTES, ObjectCatalog, Section, checksum, packing
from vllm_ascend_kv.threads import DaemonExecutor

logger = logging.getLogger("vllm.ascend_kv")

STAGING_BYTES = 33 << 20  # For each thread. A power of two of KV fits with its checksums.
FETCH_THREADS = 2  # One verifies while the other receives.
MAX_BATCH_OBJECTS = 256
PUBLISH_SECONDS = 10.0
REST_SECONDS = 10.0  # How long the master takes to notice that a segment's owner is gone.


class _Object(NamedTuple):
    name: str
    size: int
    slot: int
    packing: list[Plan]


class _JobProgress:
    """One job's state. Its slots are touched only under `lock`, and not once it is `over`."""

    def __init__(self, transfer: PoolJob, catalog: ObjectCatalog, seconds: float, is_fetch: bool) -> None:
        self.transfer, self.catalog, self.is_fetch = transfer, catalog, is_fetch
        self.lock = threading.RLock()
        self.over = False
        self.failing = False  # What follows a gap in a prefix is of no use, so no more of it is started.
        self.started = time.monotonic()
        self.deadline = self.started + seconds
        self.pending: dict[int, int] = {item.slot: 1 for item in transfer.items}  # Each slot's unfinished objects.
        self.tasks = 1


class PoolTransfers:
    def __init__(
        self,
        settings: PoolSettings,
        address: str,
        device: Device,
        layout: Layout,
        host: HostTier,
        rank: tuple[int, int],
        fetch_seconds: float,
        recorder: Recorder,
        on_progress: Callable[[], None],
    ) -> None:
        """`rank` is this worker's tensor-parallel rank and their number."""
        self.catalog: ObjectCatalog  # It takes every rank's layout, so it comes with a step. New weights bring another.
        self._layers = {layer.name: layer for layer in layout.layers}
        self._host, self._rank, self._fetch_seconds = host, rank, fetch_seconds
        self._recorder, self._on_progress = recorder, on_progress
        self._jobs: list[_JobProgress] = []
        self._last_moved = 0.0
        self._receiving = threading.Lock()  # Mooncake spins while it waits, so two reads at once are slower than one.
        self._share = cache(self._share_of)

        size = max(STAGING_BYTES, 2 * host.slot_bytes)
        self._publish_buffer, *fetch_buffers = buffers = [device.allocate_host(size) for _ in range(1 + FETCH_THREADS)]
        self._fetch_buffers: queue.SimpleQueue[Buffer] = queue.SimpleQueue()
        for buffer in fetch_buffers:
            self._fetch_buffers.put(buffer)
        self._staging_bytes = size
        self._copier = Copier(device, [host.memory.region, *(buffer.region for buffer in buffers)])
        self.pool = MooncakePool(settings, address, device, [buffer.region for buffer in buffers])
        self._fetching = DaemonExecutor("fetch", FETCH_THREADS, device.enter_thread)
        self._publishing = DaemonExecutor("publish", 1, device.enter_thread)

    # The model thread's calls. None of them waits.

    def fetch(self, transfer: PoolJob) -> None:
        job = _JobProgress(transfer, self.catalog, self._fetch_seconds, is_fetch=True)
        self._jobs.append(job)
        self._submit(self._fetching, job, partial(self._start_fetch, job))

    def publish(self, transfer: PoolJob, saves: list[Future[None]]) -> None:
        """Store the items that the pool lacks, once `saves` have put them in their slots."""
        backlog = sum(len(job.pending) for job in self._jobs if not job.is_fetch)
        job = _JobProgress(transfer, self.catalog, PUBLISH_SECONDS, is_fetch=False)
        job.over = backlog > self._host.capacity // 2  # A slow pool must not tie up the whole tier.
        self._jobs.append(job)
        self._submit(self._publishing, job, partial(self._publish, job, saves))

    @property
    def is_fetching(self) -> bool:
        return any(job.is_fetch for job in self._jobs)

    def take_reports(self) -> list[JobReport]:
        reports, now = [], time.monotonic()
        for job in list(self._jobs):
            ends = job.over or not job.tasks or now > job.deadline or not self.pool.available
            if ends and job.lock.acquire(blocking=False):
                job.over, failed = True, frozenset(slot for slot, objects in job.pending.items() if objects)
                job.lock.release()
                self._jobs.remove(job)
                reports.append(JobReport(job.transfer.job, failed))
                if job.is_fetch:
                    self._recorder.record("transfer_seconds", now - job.started, "pool")
                if failed and now > job.deadline and job.tasks:
                    self._recorder.record("failures_total", 1, "pool_timeout")
                    if self._last_moved < job.started:
                        self.pool.suspend("a transfer made no progress", REST_SECONDS)
        return reports

    def close(self) -> None:
        for job in self._jobs:
            job.over = True
        self._fetching.close()
        self._publishing.close()
        self.pool.close()

    def _submit(self, lane: DaemonExecutor, job: _JobProgress, task: Callable[[], None]) -> None:
        def run() -> None:
            try:
                if not job.over and not job.failing:
                    task()
            finally:
                with job.lock:
                    job.tasks -= 1
                if not job.tasks:
                    self._on_progress()

        lane.submit(run)

    # The lanes' work.

    def _start_fetch(self, job: _JobProgress) -> None:
        for batch in self._batches(self._plan(job, writing=False)):
            with job.lock:
                job.tasks += 1
            self._submit(self._fetching, job, partial(self._fetch, job, batch))

    def _fetch(self, job: _JobProgress, batch: list[_Object]) -> None:
        buffer = self._fetch_buffers.get()
        try:
            placed = list(_placed(batch, buffer))
            with self._receiving:
                statuses = self.pool.get(*_columns(placed))
            for (thing, address, data), status in zip(placed, statuses, strict=True):
                if status == MISSING:
                    return self._fail(job, "pool_evicted")
                if status < 0:
                    self._remove_wrong_sizes(each for each, its in zip(batch, statuses, strict=True) if its < 0)
                    return self._fail(job, "pool_read")
                with job.lock:
                    if job.over:
                        return None
                    slot = self._host.address(thing.slot)
                    self._copier.copy([plan.shifted(slot, address).reversed() for plan in thing.packing])
                # Checked after the copy, since an earlier read that failed may still be writing to this buffer.
                if status != thing.size or checksum(thing.name, data[:-CHECKSUM_BYTES]) != data[-CHECKSUM_BYTES:]:
                    logger.warning("Removing %s from the KV pool: its checksum is wrong", thing.name)
                    self.pool.remove(thing.name)
                    return self._fail(job, "pool_checksum")
                with job.lock:
                    job.pending[thing.slot] -= 1
                self._last_moved = time.monotonic()
                self._recorder.record("bytes_total", thing.size - CHECKSUM_BYTES, "pool")
        finally:
            self._fetch_buffers.put(buffer)

    def _remove_wrong_sizes(self, unread: Iterable[_Object]) -> None:
        """Mooncake refuses to read such an object, and while it exists no engine writes a good one."""
        for thing in unread:
            if 0 <= (size := self.pool.size(thing.name)) != thing.size:
                logger.warning("Removing %s from the KV pool: it has %d bytes, not %d", thing.name, size, thing.size)
                self.pool.remove(thing.name)

    def _publish(self, job: _JobProgress, saves: list[Future[None]]) -> None:
        for save in saves:
            save.result()
        objects = self._plan(job, writing=True)
        lacking = []
        for thing, exists in zip(objects, self.pool.exist([thing.name for thing in objects]), strict=True):
            if exists:
                job.pending[thing.slot] -= 1
            else:
                lacking.append(thing)
        for batch in self._batches(lacking):
            placed = list(_placed(batch, self._publish_buffer))
            for thing, address, data in placed:
                with job.lock:
                    if job.over:
                        return None
                    self._copier.copy([plan.shifted(self._host.address(thing.slot), address) for plan in thing.packing])
                data[-CHECKSUM_BYTES:] = checksum(thing.name, data[:-CHECKSUM_BYTES])
            for thing, status in zip(batch, self.pool.put(*_columns(placed)), strict=True):
                if status:
                    return self._fail(job, "pool_full" if status == FULL else "pool_write")
                job.pending[thing.slot] -= 1
                self._last_moved = time.monotonic()
                self._recorder.record("pool_written_bytes_total", thing.size - CHECKSUM_BYTES)

    def _fail(self, job: _JobProgress, cause: str) -> None:
        self._recorder.record("failures_total", 1, cause)
        job.failing = True

    def _plan(self, job: _JobProgress, writing: bool) -> list[_Object]:
        by_slot = {item.slot: list(self._objects(job.catalog, item, writing)) for item in job.transfer.items}
        with job.lock:
            job.pending = {slot: len(objects) for slot, objects in by_slot.items()}
        return [thing for objects in by_slot.values() for thing in objects]

    def _objects(self, catalog: ObjectCatalog, item: PoolBlock, writing: bool) -> Iterator[_Object]:
        for index, (section, cuts) in enumerate(zip(catalog.sections[item.key.group], item.cuts, strict=True)):
            for first, stop in pairwise(cuts):
                size = section.offsets[stop] - section.offsets[first] + CHECKSUM_BYTES
                replica, replicas, heads = self._share(item.key.group, index, first, stop)
                if not writing or item.key.digest[0] % replicas == replica:
                    for head, plans in heads.items():
                        yield _Object(section.name(item.key, head, first, stop), size, item.slot, plans)

    def _share_of(self, group: int, index: int, first: int, stop: int) -> tuple[int, int, dict[int, list[Plan]]]:
        """Which of how many ranks with the same heads this one is, and how it packs each of its heads."""
        section: Section = self.catalog.sections[group][index]
        layer = next((self._layers[name] for name in section.layers[first:stop] if name in self._layers), None)
        if layer is None:
            return 0, 1, {}
        rank, ranks = self._rank
        replicas, heads = ranks // layer.shards, section.heads // layer.shards
        plans = {
            layer.shard * heads + head: packing(section, first, stop, self._host.parts, head) for head in range(heads)
        }
        return rank % replicas, replicas, plans

    def _batches(self, objects: Sequence[_Object]) -> Iterator[list[_Object]]:
        batch: list[_Object] = []
        room = self._staging_bytes
        for thing in objects:
            if batch and (_padded(thing.size) > room or len(batch) == MAX_BATCH_OBJECTS):
                yield batch
                batch, room = [], self._staging_bytes
            if thing.size > room:  # Only an engine with far fewer pipeline stages can have written it.
                self._recorder.record("failures_total", 1, "pool_read")
                return
            batch.append(thing)
            room -= _padded(thing.size)
        if batch:
            yield batch


def _padded(size: int) -> int:
    return -(-size // 64) * 64


def _placed(batch: list[_Object], buffer: Buffer) -> Iterator[tuple[_Object, int, memoryview]]:
    memory, offset = buffer.tensor.numpy().data, 0
    for thing in batch:
        yield thing, buffer.region.start + offset, memory[offset : offset + thing.size]
        offset += _padded(thing.size)


def _columns(placed: list[tuple[_Object, int, memoryview]]) -> tuple[list[str], list[int], list[int]]:
    return [row[0].name for row in placed], [row[1] for row in placed], [row[0].size for row in placed]
