"""Faults that a test switches on in the workers of an engine on the emulated NPU, for negative controls."""

import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from harness.serving.engines import post

FLAGS = ("--worker-extension-cls", f"{__name__}.WorkerFaults")
ENV = {"VLLM_SERVER_DEV_MODE": "1"}  # For /collective_rpc.


@contextmanager
def faults(engine, *names):
    """The engine must have been started with FLAGS and ENV. The names are those in `_FAULTS`."""
    post(f"{engine.url}/collective_rpc", {"method": "set_faults", "args": names})
    try:
        yield
    finally:
        post(f"{engine.url}/collective_rpc", {"method": "set_faults"})


def _slow_device():
    return patch.dict(os.environ, NPU_EMULATOR_LAG="1")


def _no_events():
    """The connectors behave as on a CPU, and wait for nothing."""
    from vllm_ascend_kv.memory.device import Device, Npu

    return patch.object(Npu, "record_event", Device.record_event)


def _one_wrong_block():
    """The next write to the KV cache negates its first block of tokens."""
    from torch_npu import held

    def write_once(tensor, index, values, write=held.write):
        held.write, values = write, values.clone()
        values[:128] *= -1
        write(tensor, index, values)

    return patch.object(held, "write", write_once)


_FAULTS = {"slow device": _slow_device, "no events": _no_events, "one wrong block": _one_wrong_block}
_active = ExitStack()


class WorkerFaults:
    """vLLM mixes this into its worker class."""

    def set_faults(self, *names):
        _active.close()
        for name in names:
            _active.enter_context(_FAULTS[name]())
