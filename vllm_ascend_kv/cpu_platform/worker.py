"""vLLM's CPU worker, patched to need no compiled kernel and to give connectors Ascend's layouts."""

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip  (first: it replaces PyTorch's streams and events)

import importlib.util
from typing import Any

import torch
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.worker.gpu_worker import Worker

from vllm_ascend_kv.cpu_platform import chosen_layout, kernels
from vllm_ascend_kv.cpu_platform.layouts import lay_out
from vllm_ascend_kv.cpu_platform.platform import DEFAULT_CACHE_BYTES
from vllm_ascend_kv.cpu_platform.releases import naming_supported_releases

# Activation layers look these up when they are built, even though they go on to use plain PyTorch.
_UNUSED_KERNELS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick")


class HostWorker(CPUWorker):
    @naming_supported_releases()
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        Worker.__init__(self, *args, **kwargs)  # CPUWorker's own needs a kernel, for NUMA binding.
        self.parallel_config.disable_custom_all_reduce = True
        torch.compiler.set_stance("force_eager")  # The sampler would otherwise run a C++ compiler mid-request.
        torch.accelerator.current_device_index = lambda: 0  # vLLM's MooncakeConnector asks for it.
        mla_attention.get_mla_prefill_backend = lambda config: dict  # Built for each MLA layer, and never used.
        for kernel in _UNUSED_KERNELS:
            setattr(torch.ops._C, kernel, None)
        if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            layer_utils.cpu_unquantized_gemm = _widened_linear

        if importlib.util.find_spec("vllm.v1.worker.cpu.standalone_model_runner"):
            owner, name = _patch_standalone_runner()
        else:
            owner, name = _patch_runner_v1()
        allocate = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: self._lay_out(allocate(*args, **kwargs)))

    @naming_supported_releases()
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)

    @naming_supported_releases()
    def init_device(self) -> None:
        super().init_device()

    def _lay_out(self, caches: dict[str, Any]) -> dict[str, Any]:
        layout = chosen_layout()
        if layout != "fused":
            for name, fused in caches.items():
                layer = self.compilation_config.static_forward_context[name]
                caches[name] = layer.kv_cache = lay_out(fused, layer.impl.first_dim, layout)
        return caches

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or DEFAULT_CACHE_BYTES

    @naming_supported_releases()
    def compile_or_warm_up_model(self) -> Any:
        """Run one token, so that a model which needs a missing kernel fails now and not on its first request."""
        self.model_runner._dummy_run(1)
        if hasattr(self.vllm_config.kernel_config, "enable_jit_warmup"):
            self.vllm_config.kernel_config.enable_jit_warmup = False
        return super().compile_or_warm_up_model()


def _widened_linear(layer: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """On a CPU without bfloat16 instructions, PyTorch multiplies many rows eight times faster in float32."""
    if x.dtype != torch.bfloat16 or len(x) <= 2 or not weight.numel():
        return layer.cpu_linear(x, weight, bias)
    return torch.nn.functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).bfloat16()


def _patch_standalone_runner() -> tuple[Any, str]:
    """Patch vLLM 0.35's runner. Returns the place of the function that allocates the KV cache."""
    from vllm import _cpu_ops
    from vllm.v1.worker.cpu import standalone_model_runner

    for name, kernel in vars(kernels).items():
        if name.endswith("_cpu"):
            setattr(_cpu_ops, name, kernel)
    return standalone_model_runner, "init_kv_cache"


def _patch_runner_v1() -> tuple[Any, str]:
    """Patch vLLM 0.23's runner. Returns the place of the function that allocates the KV cache."""
    from vllm.v1.worker import cpu_worker

    from vllm_ascend_kv.cpu_platform.runner_v1 import HostRunnerV1

    torch.ops._C.compute_slot_mapping_kernel_impl = kernels.compute_slot_mapping_v1
    torch.cuda.stream = lambda stream: stream
    cpu_worker.CPUModelRunner = HostRunnerV1
    return HostRunnerV1, "initialize_kv_cache_tensors"
