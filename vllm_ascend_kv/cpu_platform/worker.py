"""vLLM's CPU worker, patched to need no compiled kernel and to give connectors Ascend's layouts."""

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip  (It replaces PyTorch's streams, so it goes first.)

from typing import Any

import torch
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_ascend_kv.cpu_platform import chosen_layout, compat
from vllm_ascend_kv.cpu_platform.layouts import LayerCache, lay_out
from vllm_ascend_kv.cpu_platform.platform import DEFAULT_CACHE_BYTES

# Activation layers look these kernels up when they are built, even though they go on to use plain PyTorch.
_UNUSED_KERNELS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick")


class HostWorker(CPUWorker):
    """The worker of the CPU platform. It patches vLLM as it starts, and views the KV cache in the chosen layout."""

    @compat.naming_supported_releases()
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        Worker.__init__(self, *args, **kwargs)  # Skips CPUWorker.__init__, whose NUMA binding needs a kernel.
        self.parallel_config.disable_custom_all_reduce = True
        torch.compiler.set_stance("force_eager")  # The sampler would otherwise run a C++ compiler mid-request.
        torch.accelerator.current_device_index = lambda: 0  # vLLM's MooncakeConnector calls this, even on a CPU.
        # Each MLA layer builds a GPU prefill backend. Our attention never calls it, so any class will do.
        mla_attention.get_mla_prefill_backend = lambda config: dict
        for kernel in _UNUSED_KERNELS:
            setattr(torch.ops._C, kernel, None)
        if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            layer_utils.cpu_unquantized_gemm = _widened_linear

        owner, name = compat.patch_model_runner()
        allocate = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: self._lay_out(allocate(*args, **kwargs)))

    @compat.naming_supported_releases()
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)

    @compat.naming_supported_releases()
    def init_device(self) -> None:
        super().init_device()

    def _lay_out(self, caches: dict[str, LayerCache]) -> dict[str, LayerCache]:
        layout = chosen_layout()
        if layout != "fused":
            for name, fused in caches.items():
                layer = self.compilation_config.static_forward_context[name]
                caches[name] = layer.kv_cache = lay_out(fused, layer.impl.first_dim, layout)
        return caches

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or DEFAULT_CACHE_BYTES

    @compat.naming_supported_releases()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Run one token, so that a model which needs a missing kernel fails now and not on its first request."""
        self.model_runner._dummy_run(1)
        compat.disable_jit_warmup(self.vllm_config)
        return super().compile_or_warm_up_model()


def _widened_linear(
    layer: torch.nn.Module, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """On a CPU without bfloat16 instructions, PyTorch multiplies many rows eight times faster in float32."""
    if x.dtype != torch.bfloat16 or len(x) <= 2 or not weight.numel():
        return layer.cpu_linear(x, weight, bias)
    return torch.nn.functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).bfloat16()
