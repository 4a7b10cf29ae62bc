"""The thread that waits for a worker's device to finish layers, so that the model thread never has to."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm_ascend_kv.handoff.announcer import PrefillChunk
from vllm_ascend_kv.memory.device import Device, Event
from vllm_ascend_kv.threads import ErrorLatch

# Waking the thread would be most of a layer hook's cost, so during a step it polls at this interval instead.
# Layers that finish within one interval are announced together.
COLLECT_SECONDS = 0.01
# Each announcement costs both engines about a millisecond of CPU. So fast layers are held back for up to this long,
# and ever fewer towards the end of the step, when their transfer could no longer hide behind the remaining layers.
HOLD_SECONDS = 0.025
REMAINING_LAYERS_PER_HELD = 4
# This many tokens, summed over layers, keep a fast link busy for longer than that millisecond. They never wait.
HOLD_TOKENS = 32768


class _Call(NamedTuple):
    """A job: call a function once the device has passed `event`, or at once if there is none."""

    event: Event | None
    call: Callable[[], None]


class _Layers(NamedTuple):
    """A job: announce these layers of a step's chunks once the device has passed `event`."""

    event: Event
    chunks: list[PrefillChunk]
    layers: Sequence[int]
    tokens: int  # What each layer holds, for all the chunks.


class LayerWatcher:
    """Runs jobs in the order of the device's stream, each once the device has reached the point where it was queued.

    Only the model thread may call the public methods, and only `close` blocks. `announce` and the functions given to
    `call` run on the watcher's own thread, and their exceptions are kept in its `ErrorLatch`.
    """

    def __init__(
        self, device: Device, num_layers: int, announce: Callable[[list[PrefillChunk], list[int]], None]
    ) -> None:
        self.errors = ErrorLatch()
        self._device = device
        self._num_layers = num_layers
        self._announce = announce
        self._announced_at = 0.0
        self._jobs: deque[_Call | _Layers] = deque()
        self._chunks: list[PrefillChunk] = []
        self._tokens = 0  # In `_chunks`.
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="kv-layers", daemon=True)
        self._thread.start()

    def call(self, call: Callable[[], None], after_device: bool) -> None:
        """Queue `call` behind the earlier jobs, and with `after_device` also behind the device's work so far."""
        self._jobs.append(_Call(self._device.record_event() if after_device else None, call))
        self._wake.set()

    def expect(self, chunks: list[PrefillChunk]) -> None:
        """Set the prefill chunks of the step that begins. An empty list ends the step."""
        before, self._chunks = self._chunks, chunks
        self._tokens = sum(chunk.table.tokens for chunk in chunks)
        if before or chunks:
            self._wake.set()

    def computed(self, layers: Sequence[int]) -> None:
        """The model thread has launched these layers. They are announced when the device has finished them."""
        if self._chunks:
            self._jobs.append(_Layers(self._device.record_event(), self._chunks, layers, self._tokens))
            if self._tokens >= HOLD_TOKENS:
                self._wake.set()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        with self.errors.guard():
            self._device.enter_thread()
        while not self._closed:
            self._wake.wait(COLLECT_SECONDS if self._chunks else None)
            self._wake.clear()
            self._do_jobs()

    def _do_jobs(self) -> None:
        while self._jobs:
            with self.errors.guard():
                self._do(self._jobs.popleft())

    def _do(self, job: _Call | _Layers) -> None:
        if job.event is not None:
            job.event.synchronize()
        if isinstance(job, _Call):
            return job.call()
        # Later layers of the same step that have finished too join this announcement.
        layers = set(job.layers)
        while self._jobs and isinstance(later := self._jobs[0], _Layers):
            if later.chunks is not job.chunks:
                break
            if not later.event.query():
                if not self._may_hold(layers, job.tokens):
                    break
                later.event.synchronize()
            layers.update(later.layers)
            self._jobs.popleft()
        self._announced_at = time.monotonic()
        self._announce(job.chunks, sorted(layers))

    def _may_hold(self, layers: set[int], tokens: int) -> bool:
        """Whether these finished layers may wait for the next one."""
        remaining = self._num_layers - 1 - max(layers, default=0)
        is_soon = time.monotonic() < self._announced_at + HOLD_SECONDS
        return is_soon and len(layers) * tokens < HOLD_TOKENS and len(layers) * REMAINING_LAYERS_PER_HELD <= remaining
