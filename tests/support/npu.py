"""A stand-in for `torch.npu`, under which CPU tensors count as NPU memory.

It holds code to the rules of the real one: a thread sets its device before anything else, and queued work lands only
when its stream, or an event recorded after it, is synchronised.
"""

import ctypes
import sys
import threading
from collections import deque
from contextlib import ExitStack, contextmanager
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support.acl import COPY_CALLS, load_acl
from vllm_ascend_kv.memory import device as device_module


class Stream:
    def __init__(self, npu):
        self._npu = npu
        self._work = deque()
        self._lock = threading.RLock()
        self.launched = 0

    def launch(self, work):
        with self._lock:
            self._work.append(work)
            self.launched += 1

    def has_reached(self, position):
        with self._lock:
            return self.launched - len(self._work) >= position

    def run_until(self, position):
        with self._lock, torch._C.DisableTorchFunction():
            while not self.has_reached(position):
                self._work.popleft()()

    def synchronize(self):
        self._npu.require_device("Stream.synchronize")
        self.run_until(self.launched)


class Event:
    def __init__(self, npu):
        self._npu = npu
        self._stream = None

    def record(self, stream=None):
        self._stream = stream or self._npu.current_stream()
        self._position = self._stream.launched

    def synchronize(self):
        self._npu.require_device("Event.synchronize")
        if self._stream is None:
            self._npu.violate("Event.synchronize: the event was never recorded")
        self._stream.run_until(self._position)

    def query(self):
        self._npu.require_device("Event.query")
        return self._stream is None or self._stream.has_reached(self._position)


class QueuedWrites(TorchFunctionMode):
    """Queues PyTorch's scatters on a stream, and counts the operations that would be device calls."""

    def __init__(self, npu, stream):
        self._npu, self._stream = npu, stream

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.to, torch.Tensor.index_select, torch.Tensor.index_copy_):
            self._npu.torch_calls += 1
        if function is not torch.Tensor.index_copy_:
            return function(*args, **(kwargs or {}))
        in_this_mode = torch.inference_mode(torch.is_inference_mode_enabled())(function)
        self._stream.launch(lambda: in_this_mode(*args, **(kwargs or {})))
        return args[0]


class StandInNpu:
    """What `torch.npu` is replaced with. Tests queue the model's writes with `model_stream.launch`."""

    def __init__(self, acl):
        self.acl = acl
        self.model_stream = Stream(self)
        self.torch_calls = 0
        self._violations = []
        self._thread = threading.local()

    def violate(self, rule):
        self._violations.append(f"{rule} (thread {threading.current_thread().name})")
        raise RuntimeError(rule)

    def take_violations(self):
        taken, self._violations = self._violations, []
        return taken + self.acl.take_violations()

    def require_device(self, call):
        index = ctypes.c_int32()
        if self.acl.library.aclrtGetDevice(ctypes.byref(index)):
            self.violate(f"{call}: this thread has set no device")
        return index.value

    def device_calls(self):
        return self.torch_calls + self.acl.calls(*COPY_CALLS)

    def device_count(self):
        return 8

    def get_device_name(self, index):
        return "Ascend stand-in"

    def set_device(self, index):
        self.acl.library.aclrtSetDevice(index)

    def current_device(self):
        return self.require_device("current_device")

    def current_stream(self):
        self.require_device("current_stream")
        return getattr(self._thread, "stream", self.model_stream)

    def synchronize(self):
        self.violate("synchronize: waiting for the whole device stalls behind the model and any dead peer")

    def Stream(self, index=None):
        return Stream(self)

    def Event(self):
        return Event(self)

    @contextmanager
    def stream(self, stream):
        previous, self._thread.stream = self.current_stream(), stream
        try:
            with QueuedWrites(self, stream):
                yield
        finally:
            self._thread.stream = previous


@contextmanager
def stand_in_npu(index=3, old_cann=False):
    """Yields the stand-in, with this thread on NPU `index`. Fails on leaving if a rule was broken on any thread."""
    npu = StandInNpu(load_acl(old_cann))
    npu.set_device(index)
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setitem(sys.modules, "torch_npu", ModuleType("torch_npu"))
        stack.enter_context(patch.object(torch, "npu", npu, create=True))
        stack.enter_context(
            patch.multiple(
                device_module,
                ACL_LIBRARY=str(npu.acl.path),
                _is_npu=lambda device: True,
                _npu_device=lambda index: torch.device("cpu", index),
            )
        )
        device_module.device_of.cache_clear()
        stack.callback(device_module.device_of.cache_clear)
        yield npu
    violations = npu.take_violations()
    assert not violations, violations
    assert npu.acl.queued() == 0, "copies were left in flight"
