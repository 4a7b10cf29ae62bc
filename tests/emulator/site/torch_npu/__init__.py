"""An emulated `torch_npu`. PyTorch imports it by itself, as it does the real one."""

import importlib
import os

import torch

torch.utils.rename_privateuse1_backend("npu")
torch.ops.load_library(os.environ["NPU_EMULATOR_DEVICE"])

from torch_npu import absent, hccl, held, npu, operators, pools, triton_ascend  # noqa: E402 (they need the device)
from torch_npu.operators import compressed, hyper_connections, zeroing  # noqa: E402, F401 (these fill the tables)

__version__ = "2.13.0"
float4_e2m1fn_x2, float8_e8m0fnu, hifloat8 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, object()
npu_fusion_attention = absent.placeholder("torch_npu.npu_fusion_attention")  # Transformers imports it.

torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend()
npu.answer_for_accelerator()
absent.install()
hccl.install()
held.install()
operators.install()
pools.install()
triton_ascend.install()
globals().update(operators.TORCH_NPU)


def loaded():
    """The entry point; importing did the work."""


def __getattr__(name):
    if name in ("_C", "profiler", "op_plugin"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"the emulated torch_npu has no {name}")  # vllm-ascend often has another way.
