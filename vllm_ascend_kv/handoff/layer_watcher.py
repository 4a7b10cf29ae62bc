"""The thread that follows a worker's device, so that the model thread never waits for it."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm_ascend_kv.handoff.announcer import PrefillChunk
from vllm_ascend_kv.memory.device import Device, Event
from vllm_ascend_kv.threads import ErrorLatch

# Waking a thread would be most of a hook's cost, so during a step it looks for itself. Fast layers then move together.
COLLECT_SECONDS = 0.01


class _Call(NamedTuple):
    event: Event | None
    call: Callable[[], None]


class _Layers(NamedTuple):
    event: Event
    chunks: list[PrefillChunk]
    layers: Sequence[int]


class LayerWatcher:
    """Acts in the order of the device's stream, each time once the device has got that far. For the model thread."""

    def __init__(self, device: Device, announce: Callable[[list[PrefillChunk], list[int]], None]) -> None:
        self._device, self._announce, self.alarm = device, announce, ErrorLatch()
        self._jobs: deque[_Call | _Layers] = deque()
        self._chunks: list[PrefillChunk] = []
        self._wake, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="kv-layers", daemon=True)
        self._thread.start()

    def call(self, call: Callable[[], None], after_device: bool) -> None:
        self._jobs.append(_Call(self._device.record_event() if after_device else None, call))
        self._wake.set()

    def expect(self, chunks: list[PrefillChunk]) -> None:
        """The chunks of the step that begins, or none when it ends."""
        before, self._chunks = self._chunks, chunks
        if before or chunks:
            self._wake.set()

    def computed(self, layers: Sequence[int]) -> None:
        if self._chunks:
            self._jobs.append(_Layers(self._device.record_event(), self._chunks, layers))

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        with self.alarm.guard():
            self._device.enter_thread()
        while not self._closed:
            self._wake.wait(COLLECT_SECONDS if self._chunks else None)
            self._wake.clear()
            self._do_jobs()

    def _do_jobs(self) -> None:
        while self._jobs:
            with self.alarm.guard():
                self._do(self._jobs.popleft())

    def _do(self, job: _Call | _Layers) -> None:
        if job.event is not None:
            job.event.synchronize()
        if isinstance(job, _Call):
            return job.call()
        layers = set(job.layers)
        while self._jobs and isinstance(later := self._jobs[0], _Layers):
            if later.chunks is not job.chunks or not later.event.query():
                break
            layers.update(later.layers)
            self._jobs.popleft()
        self._announce(job.chunks, sorted(layers))
