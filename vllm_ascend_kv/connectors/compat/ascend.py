"""How the releases of vllm-ascend differ. These go by version number, since a configuration does not show them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from importlib import import_module, metadata
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def ascend_release() -> str:
    """vllm-ascend's version, or nothing if it is not installed."""
    return next((found.version for found in metadata.distributions(name="vllm-ascend")), "")


def kernel_release() -> str:
    """Whose kernels write the cache, as "vllm-ascend 0.23". Without vllm-ascend they are vLLM's own."""
    name = "vllm-ascend" if ascend_release() else "vllm"
    return f"{name} {'.'.join(metadata.version(name).split('.')[:2])}"


def has_ascend() -> bool:
    return bool(ascend_release())


def mlapo_default() -> str | bool:
    """The default of `enable_mlapo`. 0.23 takes it from a variable, and later releases turn it on."""
    return os.getenv("VLLM_ASCEND_ENABLE_MLAPO", "1") if _is_023() else True


def can_keep_mlapo_prefill_weights() -> bool:
    """0.23 does not know the option `mlapo_keep_prefill_weights`."""
    return not _is_023()


def sparse_c8_drops_prefill_weights() -> bool:
    """Under `enable_sparse_sfa_c8`, only 0.23 frees the weights that a prefill needs."""
    return _is_023()


def has_faulty_sparse_pcp() -> bool:
    """With PCP, 0.23's sparse attention miscounts the tokens before a chunk, and lays a batch out for MLAPO."""
    return _is_023()


def kvpp_owners(vllm_config: VllmConfig, layers: Iterable[str]) -> dict[str, int]:
    """Which rank of a pipeline stage keeps each layer under `enable_kvpp`. 0.23 does not know that option."""
    if not has_ascend() or _is_023():
        return {}
    return import_module("vllm_ascend.core.kv_cache_placement").map_kvpp_layers_to_owners(vllm_config, layers)


def fa_quant_is_int8(vllm_config: VllmConfig) -> bool:
    """Whether a decoder's FA-quant cache is int8, and not A5's fp8. 0.23 goes by the chip, and 0.35 by a flag."""
    if _is_023():
        return import_module("vllm_ascend.utils").get_ascend_device_type().name != "A5"
    return vllm_config.cache_config.cache_dtype == "int8"


def _is_023() -> bool:
    return ascend_release().startswith("0.23.")
