"""Streams and events. Work that is launched on a stream is held back until something waits for it.

NPU_EMULATOR_LAG is the least time, in seconds, from a launch to its landing. It gives a thread that does not wait the
time to read stale memory before another thread's wait lands the work.
"""

import contextlib
import os
import threading
import time
import weakref
from collections import deque

import torch

from torch_npu import rules

_streams = weakref.WeakSet()


class _Thread(threading.local):
    stream = None
    is_landing = False


_thread = _Thread()


class Stream(torch.Stream):
    """A queue of functions. A position on it is the number of them that had been launched by then."""

    npu_stream = cuda_stream = 0
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, torch.device("npu"))

    def __init__(self, *args, **kwargs):
        self.lock = threading.RLock()
        self.launched = 0
        self._work = deque()
        _streams.add(self)

    def launch(self, work):
        if _thread.is_landing:  # Part of other work, whose turn it is.
            return work()
        with self.lock:
            self._work.append((time.monotonic() + float(os.environ.get("NPU_EMULATOR_LAG", 0)), work))
            self.launched += 1

    def has_reached(self, position):
        return self._next_due(position) is None

    def _next_due(self, position):
        with self.lock:
            return self._work[0][0] if self.launched - len(self._work) < position else None

    def land(self, position=None):
        """Run the work before `position`, by default all."""
        position = self.launched if position is None else position
        while not _thread.is_landing and (due := self._next_due(position)) is not None:
            if (wait := due - time.monotonic()) > 0:
                time.sleep(wait)
            with self.lock, torch._C.DisableTorchFunction(), torch.inference_mode():
                if self._next_due(position) == due:  # Or another thread has run it.
                    _thread.is_landing = True
                    try:
                        self._work.popleft()[1]()
                    finally:
                        _thread.is_landing = False

    def synchronize(self):
        rules.require_device("Stream.synchronize")
        self.land()

    def query(self):
        return self.has_reached(self.launched)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    # Most operators run when they are called, so for one stream to wait for another, the host has to.

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        other.land()


class SyncLaunchStream(Stream):
    """A stream whose work bypasses the queue of launches that all ordinary streams share on the host."""


class Event:
    """A position on a stream. Asking about it lands nothing."""

    def __init__(self, *args, **kwargs):
        self.reset()

    def reset(self, stream=None):
        self._stream, self._position, self._time = None, 0, 0.0

    def record(self, stream=None):
        self._stream = stream if isinstance(stream, Stream) else current_stream()
        self._position, self._time = self._stream.launched, time.monotonic()

    def wait(self, stream=None):
        if self._stream is not None:
            self._stream.land(self._position)

    def synchronize(self):
        rules.require_device("Event.synchronize")
        if self._stream is None:
            rules.violate("Event.synchronize: the event was never recorded")
        self.wait()

    def query(self):
        rules.require_device("Event.query")
        return self._stream is None or self._stream.has_reached(self._position)

    def elapsed_time(self, end):
        return (end._time - self._time) * 1000


default = Stream()


def default_stream(device=None):
    return default


def current():
    """For the emulator itself, whose operators run on any thread."""
    return default if _thread.stream is None else _thread.stream


def current_stream(device=None):
    rules.require_device("current_stream")
    return current()


def set_stream(chosen):
    if isinstance(chosen, Stream):
        _thread.stream = chosen


@contextlib.contextmanager
def stream(chosen):
    rules.require_device("stream")
    previous = _thread.stream
    set_stream(chosen)
    try:
        yield
    finally:
        _thread.stream = previous


def synchronize(device=None):
    rules.violate("synchronize: waiting for the whole device stalls behind the model and any dead peer")
    for each in list(_streams):
        each.land()
