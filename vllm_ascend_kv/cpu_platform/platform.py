"""vLLM's CPU platform without its compiled kernels, which the stock wheel lacks."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform

from vllm_ascend_kv.cpu_platform import chosen_layout

DEFAULT_CACHE_BYTES = 2**30


class HostPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any) -> str:
        if attn_selector_config.use_sparse:
            raise ValueError("The CPU platform does not support sparse attention")
        return f"{__package__}.attention.{'HostLatentBackend' if attn_selector_config.use_mla else 'HostBackend'}"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        chosen_layout()
        _refuse_unsupported(vllm_config)
        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.custom_ops = ["none"]
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.HostWorker"


def _refuse_unsupported(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    features = {
        "speculative decoding": config.speculative_config is not None,
        "a quantised KV cache": config.cache_config.cache_dtype != "auto",
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "models with recurrent state": model is not None and (model.is_hybrid or model.is_attention_free),
    }
    if used := [name for name, present in features.items() if present]:
        raise ValueError(f"The CPU platform does not support {' or '.join(used)}")
