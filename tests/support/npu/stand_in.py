"""A test's view of the emulated NPU in its own process: the calls that were made, and the rules that were broken.

Tests that use it carry the mark `emulated`.
"""

import gc
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from tests.support.npu.acl import COPY_CALLS, load_acl
from vllm_ascend_kv.memory import device as device_module

_LAUNCHES = (
    torch.Tensor.to,
    torch.Tensor.copy_,
    torch.Tensor.index_select,
    torch.index_select,
    torch.Tensor.index_copy_,
)


class Probe(TorchFunctionMode):
    """While it is entered, it counts PyTorch's operations that would be device calls."""

    def __init__(self, acl):
        super().__init__()
        self.acl, self.torch_calls = acl, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.torch_calls += function in _LAUNCHES
        if function is torch.Tensor.to and not (kwargs or {}).get("non_blocking"):
            torch.npu.violate("a blocking upload waits for its stream")
        return function(*args, **(kwargs or {}))

    def device_calls(self):
        return self.torch_calls + self.acl.calls(*COPY_CALLS)

    def device_tasks(self):
        return self.torch_calls + self.acl.tasks()

    def take_violations(self):
        return self.acl.take_violations()


@contextmanager
def stand_in_npu(index=3, old_cann=False):
    """Yields a probe, with this thread on NPU `index`. Fails on leaving if a rule was broken on any thread."""
    from torch_npu import npu, rules, streams

    probe = Probe(load_acl(old_cann))

    @contextmanager
    def counted_stream(stream):
        if not isinstance(stream, streams.SyncLaunchStream):
            rules.violate("work on an ordinary stream waits behind the model's launches")
        with streams.stream(stream), probe:
            yield

    with ExitStack() as stack:
        stack.enter_context(patch.object(rules, "acl", probe.acl.library))
        stack.enter_context(patch.object(device_module, "ACL_LIBRARY", str(probe.acl.path)))
        stack.enter_context(patch.object(streams, "default", streams.Stream()))
        stack.enter_context(patch.object(torch.npu, "stream", counted_stream))
        device_module.device_of.cache_clear()
        stack.callback(device_module.device_of.cache_clear)
        if npu._index != index:
            gc.collect()  # Freeing an earlier test's pinned memory enters that test's device: do it first.
        torch.npu.set_device(index)
        yield probe
    violations = probe.take_violations()
    assert not violations, violations
    assert probe.acl.queued() == 0, "copies were left in flight"
