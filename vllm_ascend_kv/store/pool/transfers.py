"""Moves one worker's share of blocks between the host tier and the pool.

The back end only ever sees staging buffers, never a slot. So a job can be given up and its slots reused at any time,
however long the pool then takes.
"""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial

from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.metrics import Recorder
from vllm_ascend_kv.options.mooncake_json import PoolSettings
from vllm_ascend_kv.store.host import HostTier
from vllm_ascend_kv.store.jobs import JobReport, PoolJob
from vllm_ascend_kv.store.pool.backend import FULL, MISSING, PoolBackend
from vllm_ascend_kv.store.pool.buffers import ObjectBuffer, PlacedObject, padded, placed
from vllm_ascend_kv.store.pool.mooncake import MooncakePool
from vllm_ascend_kv.store.pool.objects import CHECKSUM_BYTES, ObjectCatalog
from vllm_ascend_kv.store.pool.served_names import note_key
from vllm_ascend_kv.store.pool.share import PoolObject, RankShare
from vllm_ascend_kv.threads import DaemonExecutor

logger = logging.getLogger("vllm.ascend_kv")

STAGING_BYTES = 33 << 20  # Each thread's buffer: 32 MiB of KV, and room for its checksums.
FETCH_THREADS = 2  # One receives while the other's batch is verified.
MAX_CHECK_THREADS = 8  # Ascend's links bring bytes several times as fast as one core verifies them.
MAX_BATCH_OBJECTS = 256
PUBLISH_SECONDS = 10.0
# The pause after a stalled transfer: as long as the master takes to notice that a segment's owner is gone.
REST_SECONDS = 10.0


class _JobProgress:
    """How far one worker has come with a `PoolJob`.

    1. Queued: it has one task, and every slot is `pending`.
    2. Running: that task lists the objects. A publish writes them itself; a fetch adds a task for each batch.
    3. Failing: an object has failed, so tasks that have not begun are skipped.
    4. Over: no task is left, the deadline has passed, or the pool is suspended. The model thread reports the slots that
       are still pending as failed. A publish that finds too long a backlog starts here.

    Nothing starts to use the job's slots once it is `over`, and it is not reported while anything does. So a task that
    is still inside a call to the pool does no harm.
    """

    def __init__(self, transfer: PoolJob, share: RankShare, seconds: float, is_fetch: bool) -> None:
        self.transfer, self.share, self.is_fetch = transfer, share, is_fetch
        self.lock = threading.Lock()
        self.over = False
        self.copies = 0  # Under way, each with its checksum.
        self.failing = False  # The blocks after a gap in a prefix are of no use, so no more of the job is started.
        self.started = time.monotonic()
        self.deadline = self.started + seconds
        self.pending: dict[int, int] = {item.slot: 1 for item in transfer.items}  # Each slot's unfinished objects.
        self.tasks = 1  # Queued or running.

    @contextmanager
    def using_slots(self) -> Iterator[bool]:
        """Gives False if the job is over. Otherwise its slots stay its own until the block ends."""
        with self.lock:
            may = not self.over
            self.copies += may
        try:
            yield may
        finally:
            with self.lock:
                self.copies -= may


class PoolTransfers:
    """Runs one worker's pool jobs, on `FETCH_THREADS` threads that fetch, some that verify, and one that publishes.

    Only the model thread calls its public methods. `on_progress` is called on those other threads, when a job's last
    task ends.
    """

    def __init__(
        self,
        settings: PoolSettings,
        address: str,
        device: Device,
        host: HostTier,
        fetch_seconds: float,
        recorder: Recorder,
        on_progress: Callable[[], None],
        served_name: str,
    ) -> None:
        self._host, self._fetch_seconds = host, fetch_seconds
        self._recorder, self._on_progress, self._served_name = recorder, on_progress, served_name
        self._jobs: list[_JobProgress] = []
        self._last_progress = 0.0
        self._receiving = threading.Lock()  # Mooncake spins while it waits, so two reads at once are slower than one.

        size = max(STAGING_BYTES, 2 * host.memory.slot_bytes)
        buffers = [ObjectBuffer(device, size, host) for _ in range(1 + FETCH_THREADS)]
        self._publish_buffer = buffers[0]
        self._fetch_buffers: queue.SimpleQueue[ObjectBuffer] = queue.SimpleQueue()
        for buffer in buffers[1:]:
            self._fetch_buffers.put(buffer)
        self._staging_bytes = size
        self.pool: PoolBackend = MooncakePool(settings, address, device, [buffer.exposed.region for buffer in buffers])
        self._fetching = DaemonExecutor("fetch", FETCH_THREADS, device.enter_thread)
        # Two for each core, since on an NPU they spend half their time waiting for copies.
        self._check_threads = min(MAX_CHECK_THREADS, 2 * len(os.sched_getaffinity(0)))
        self._checking = DaemonExecutor("check", self._check_threads, device.enter_thread)
        self._publishing = DaemonExecutor("publish", 1, device.enter_thread)

    # The model thread's calls. None of them waits.

    def use(self, catalog: ObjectCatalog) -> None:
        """It comes with a step, since only the scheduler has every rank's layout. New weights bring another."""
        self._share = RankShare(catalog, self._host)
        self._host.fetched_loads = self._share.fetched_loads

    def fetch(self, transfer: PoolJob) -> None:
        job = _JobProgress(transfer, self._share, self._fetch_seconds, is_fetch=True)
        self._jobs.append(job)
        self._submit(self._fetching, job, partial(self._start_fetch, job))

    def publish(self, transfer: PoolJob, saves: list[Future[None]]) -> None:
        """Store the items that the pool lacks, once `saves` have put them in their slots."""
        backlog = sum(len(job.pending) for job in self._jobs if not job.is_fetch)
        job = _JobProgress(transfer, self._share, PUBLISH_SECONDS, is_fetch=False)
        job.over = backlog > self._host.memory.capacity // 2  # A slow pool must not tie up the whole tier.
        self._jobs.append(job)
        self._submit(self._publishing, job, partial(self._publish, job, saves))

    @property
    def is_fetching(self) -> bool:
        return any(job.is_fetch for job in self._jobs)

    def take_reports(self) -> list[JobReport]:
        """End and report the jobs that are over. One whose slots are being copied is left for the next call."""
        reports, now = [], time.monotonic()
        for job in list(self._jobs):
            with job.lock:
                job.over = job.over or not job.tasks or now > job.deadline or not self.pool.available
                has_ended = job.over and not job.copies
            if has_ended:
                failed = frozenset(slot for slot, objects in list(job.pending.items()) if objects)
                self._jobs.remove(job)
                reports.append(JobReport(job.transfer.job, failed))
                if job.is_fetch:
                    self._recorder.record("transfer_seconds", now - job.started, "pool")
                if failed and now > job.deadline and job.tasks:
                    self._recorder.record("failures_total", 1, "pool_timeout")
                    if self._last_progress < job.started:
                        self.pool.suspend("a transfer made no progress", REST_SECONDS)
        return reports

    def close(self) -> None:
        for job in self._jobs:
            job.over = True
        self._fetching.close()
        self._checking.close()
        self._publishing.close()
        self.pool.close()

    def _submit(self, executor: DaemonExecutor, job: _JobProgress, task: Callable[[], None]) -> None:
        def run() -> None:
            try:
                if not job.over and not job.failing:
                    task()
            finally:
                with job.lock:
                    job.tasks -= 1
                if not job.tasks:
                    self._on_progress()

        executor.submit(run)

    # The work of the other threads.

    def _start_fetch(self, job: _JobProgress) -> None:
        for batch in self._batches(self._plan(job, writing=False)):
            with job.lock:
                job.tasks += 1
            self._submit(self._fetching, job, partial(self._fetch, job, batch))

    def _fetch(self, job: _JobProgress, objects: list[PoolObject]) -> None:
        buffer = self._fetch_buffers.get()
        try:
            batch = placed(objects)
            with self._receiving:
                statuses = self.pool.get(*buffer.columns(batch))
            arrived = next((index for index, status in enumerate(statuses) if status < 0), len(batch))
            step = max(1, -(-arrived // self._check_threads))
            parts = (slice(first, min(first + step, arrived)) for first in range(0, arrived, step))
            wait([self._checking.submit(partial(self._unpack, job, buffer, batch[at], statuses[at])) for at in parts])
        finally:
            self._fetch_buffers.put(buffer)
        if arrived < len(batch):
            if statuses[arrived] == MISSING:
                return self._fail(job, "pool_evicted")
            self._remove_wrong_sizes(obj for obj, status in zip(objects, statuses, strict=True) if status < 0)
            self._fail(job, "pool_read")

    def _unpack(self, job: _JobProgress, buffer: ObjectBuffer, batch: list[PlacedObject], sizes: list[int]) -> None:
        """Copy fetched objects to their slots, and verify them."""
        for each, size in zip(batch, sizes, strict=True):
            with job.using_slots() as may:
                if not may:
                    return None
                is_whole = size == each.obj.size and buffer.unpack(each)
            obj = each.obj
            if not is_whole:
                logger.warning("Removing %s from the KV pool: its checksum is wrong", obj.name)
                self.pool.remove(obj.name)
                return self._fail(job, "pool_checksum")
            self._finish(job, obj)
            self._recorder.record("bytes_total", obj.size - CHECKSUM_BYTES, "pool")

    def _finish(self, job: _JobProgress, obj: PoolObject) -> None:
        with job.lock:
            job.pending[obj.slot] -= 1
        self._last_progress = time.monotonic()

    def _remove_wrong_sizes(self, unread: Iterable[PoolObject]) -> None:
        """Remove those of the objects whose length is wrong.

        Mooncake refuses to read such an object, and while it exists no engine writes a good one.
        """
        for obj in unread:
            size = self.pool.size(obj.name)
            if size >= 0 and size != obj.size:
                logger.warning("Removing %s from the KV pool: it has %d bytes, not %d", obj.name, size, obj.size)
                self.pool.remove(obj.name)

    def _publish(self, job: _JobProgress, saves: list[Future[None]]) -> None:
        for save in saves:
            save.result()
        objects = self._plan(job, writing=True)
        if objects:  # Each time, since the pool may have been cleared or restarted.
            self.pool.note(note_key(objects[0].name, self._served_name))
        lacking = []
        for obj, exists in zip(objects, self.pool.exist([obj.name for obj in objects]), strict=True):
            if exists:
                job.pending[obj.slot] -= 1
            else:
                lacking.append(obj)
        for batch in map(placed, self._batches(lacking)):
            for each in batch:
                with job.using_slots() as may:
                    if not may:
                        return None
                    self._publish_buffer.pack(each)
            for (obj, _), status in zip(batch, self.pool.put(*self._publish_buffer.columns(batch)), strict=True):
                if status:
                    return self._fail(job, "pool_full" if status == FULL else "pool_write")
                self._finish(job, obj)
                self._recorder.record("pool_written_bytes_total", obj.size - CHECKSUM_BYTES)

    def _fail(self, job: _JobProgress, cause: str) -> None:
        self._recorder.record("failures_total", 1, cause)
        job.failing = True

    def _plan(self, job: _JobProgress, writing: bool) -> list[PoolObject]:
        by_slot = {item.slot: list(job.share.objects(item, writing)) for item in job.transfer.items}
        with job.lock:
            job.pending = {slot: len(objects) for slot, objects in by_slot.items()}
        return [obj for objects in by_slot.values() for obj in objects]

    def _batches(self, objects: Sequence[PoolObject]) -> Iterator[list[PoolObject]]:
        """Group the objects, in order, into batches that fit a staging buffer. Stop at one that fits none."""
        batch: list[PoolObject] = []
        room = self._staging_bytes
        for obj in objects:
            if batch and (padded(obj.size) > room or len(batch) == MAX_BATCH_OBJECTS):
                yield batch
                batch, room = [], self._staging_bytes
            if obj.size > room:  # Only an engine with far fewer pipeline stages can have written it.
                self._recorder.record("failures_total", 1, "pool_read")
                return
            batch.append(obj)
            room -= padded(obj.size)
        if batch:
            yield batch
