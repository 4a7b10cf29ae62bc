"""Fused operators in plain PyTorch. Each takes only the options that it implements, so any other is a TypeError."""

from importlib import metadata

import torch

from torch_npu import absent
from torch_npu.operators import (  # noqa: F401 (they fill the tables)
    attention,
    block_sparse,
    cache,
    dense,
    gdn,
    gdn_prefill,
    kda,
    key_pool,
    mamba2,
    moe,
    quantised,
    qwen4_kernels,
    sparse_int8,
    token_groups,
)
from torch_npu.operators.tables import CANN, EXTENSION, FLA, KERNELS
from torch_npu.operators.tables import TORCH_NPU as TORCH_NPU

_library = torch.library.Library("_C_ascend", "FRAGMENT")
_aten = torch.library.Library("aten", "IMPL")


def install():
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # torch-npu lets a parameter's `data` be set to a CPU tensor.
        _aten.impl("_has_compatible_shallow_copy_type", lambda tensor, other: tensor.layout == other.layout, key)
    for name in ("device_print", "device_print_tensor", "get_masked_input_and_mask", "bgmv_expand", "sgmv_expand"):
        _library.define(f"{name}(Tensor tensor) -> ()")  # Only looked up.
    for name, function in EXTENSION.items():
        setattr(torch.ops._C_ascend, name, function)
    for module, table in (
        ("fla_npu.ops.ascendc", FLA),
        ("cann_ops_transformer", CANN),
        ("cann_ops_transformer.ops", CANN),
    ):
        absent.WORKING.update({f"{module}.{name}": function for name, function in table.items()})
    for module in ("rope", "fla.chunk", "fla.fused_gdn_prepare", "linearnorm.fused_eh_norm"):
        absent.REPLACED[f"vllm_ascend.ops.triton.{module}"] = KERNELS
    for module in ("ssd_combined", "mamba_ssm"):
        absent.REPLACED[f"vllm.model_executor.layers.mamba.ops.{module}"] = KERNELS
    if metadata.version("vllm").startswith("0.23."):  # Later, this kernel has other arguments.
        absent.REPLACED["vllm_ascend.ops.triton.linearnorm.split_qkv_rmsnorm_mrope"] = KERNELS
