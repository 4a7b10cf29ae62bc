"""Runs one suite on the CPU, on the emulated NPU and, under `pytest -m npu`, on hardware."""

from contextlib import contextmanager, nullcontext

import pytest
import torch

from tests.support.npu.stand_in import stand_in_npu
from vllm_ascend_kv.memory.device import device_of, npu_count, open_device

HARDWARE = pytest.param("npu", marks=pytest.mark.npu)


def emulated(*values, **settings):
    """A parameter whose test needs the emulated NPU."""
    return pytest.param(*values, marks=pytest.mark.emulated, **settings)


@contextmanager
def device_named(name):
    """`name` is "cpu", "stand-in", "stand-in-old-cann" or "npu"."""
    if name == "npu" and not npu_count():
        pytest.skip("needs torch-npu and an Ascend NPU")
    with stand_in_npu(old_cann=name.endswith("old-cann")) if name.startswith("stand-in") else nullcontext():
        yield device_of(torch.device("cpu")) if name == "cpu" else open_device(0 if name == "npu" else 3)
