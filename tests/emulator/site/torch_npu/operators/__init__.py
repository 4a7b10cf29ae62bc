"""Fused operators in plain PyTorch. Each takes only the options that it implements, so any other is a TypeError."""

import torch

from torch_npu import absent
from torch_npu.operators import attention, cache, dense, gdn, moe  # noqa: F401 (importing fills the tables)
from torch_npu.operators.tables import CANN, EXTENSION, FLA, KERNELS
from torch_npu.operators.tables import TORCH_NPU as TORCH_NPU

_library = torch.library.Library("_C_ascend", "FRAGMENT")


def install():
    for name in ("device_print", "device_print_tensor", "get_masked_input_and_mask", "bgmv_expand", "sgmv_expand"):
        _library.define(f"{name}(Tensor tensor) -> ()")  # Only looked up.
    for name, function in EXTENSION.items():
        setattr(torch.ops._C_ascend, name, function)
    for module, table in (("fla_npu.ops.ascendc", FLA), ("cann_ops_transformer", CANN)):
        absent.WORKING.update({f"{module}.{name}": function for name, function in table.items()})
    for module in ("rope", "fla.chunk", "fla.fused_gdn_prepare"):
        absent.REPLACED[f"vllm_ascend.ops.triton.{module}"] = KERNELS
