"""Every difference between the vLLM releases that the CPU platform supports. Importing this does not import vLLM."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheLayout

SUPPORTED = ("0.23", "0.35")


@contextmanager
def naming_supported_releases() -> Iterator[None]:
    """On an unsupported vLLM, which may well work, make the error for a missing kernel or name say so."""
    try:
        yield
    except (AttributeError, ImportError, NotImplementedError, TypeError) as error:
        version = metadata.version("vllm")
        if ".".join(version.split(".")[:2]) in SUPPORTED:
            raise
        raise RuntimeError(
            f"The CPU platform cannot run this on vLLM {version} ({error}). It supports vLLM {' and '.join(SUPPORTED)}"
        ) from error


class DeclaresCacheShape:
    """How an attention backend tells vLLM the form of its cache. Each release asks one of the two methods."""

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple["KVCacheLayout", ...]:
        """vLLM 0.35 asks for orders of axes. Layers stay outermost, so that each can be viewed in an Ascend layout."""
        from vllm.v1.kv_cache_interface import KVCacheLayout

        return KVCacheLayout.LBNHC, KVCacheLayout.LBHNC

    @classmethod
    def get_kv_cache_shape(
        cls, blocks: int, block_size: int, heads: int, head_size: int, **_: object
    ) -> tuple[int, ...]:
        """vLLM 0.23 asks for one layer's shape."""
        return (blocks, block_size, head_size) if cls.is_mla() else (blocks, heads, block_size, 2 * head_size)

    @classmethod
    def is_mla(cls) -> bool:
        return False


def disable_jit_warmup(config: "VllmConfig") -> None:
    """vLLM 0.35 compiles kernels as it warms up, unless told not to. 0.23 has no such setting."""
    if hasattr(config.kernel_config, "enable_jit_warmup"):
        config.kernel_config.enable_jit_warmup = False


def has_standalone_runner() -> bool:
    """vLLM 0.35 has a model runner of its own for CPUs. 0.23 adapts the GPU's model runner V1."""
    return importlib.util.find_spec("vllm.v1.worker.cpu.standalone_model_runner") is not None


def patch_model_runner() -> tuple[ModuleType | type, str]:
    """Give the runner our kernels. Returns the owner and the name of the function that allocates the KV cache."""
    return _patch_standalone_runner() if has_standalone_runner() else _patch_runner_v1()


def _patch_standalone_runner() -> tuple[ModuleType | type, str]:
    """vLLM 0.35's runner takes its kernels from `vllm._cpu_ops`."""
    from vllm import _cpu_ops
    from vllm.v1.worker.cpu import standalone_model_runner

    from vllm_ascend_kv.cpu_platform import kernels

    for name, kernel in vars(kernels).items():
        if name.endswith("_cpu"):
            setattr(_cpu_ops, name, kernel)
    return standalone_model_runner, "init_kv_cache"


def _patch_runner_v1() -> tuple[ModuleType | type, str]:
    """vLLM 0.23's runner needs one kernel, from `torch.ops`, and the additions of `HostRunnerV1`."""
    import torch
    from vllm.v1.worker import cpu_worker

    from vllm_ascend_kv.cpu_platform import kernels
    from vllm_ascend_kv.cpu_platform.runner_v1 import HostRunnerV1

    torch.ops._C.compute_slot_mapping_kernel_impl = kernels.compute_slot_mapping_v1
    torch.cuda.stream = lambda stream: stream
    cpu_worker.CPUModelRunner = HostRunnerV1
    return HostRunnerV1, "initialize_kv_cache_tensors"
