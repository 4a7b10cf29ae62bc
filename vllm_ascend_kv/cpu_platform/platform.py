"""vLLM's CPU platform without its compiled kernels, which the stock wheel lacks."""

import sys
from argparse import ArgumentParser
from typing import TYPE_CHECKING, Any

from vllm.exceptions import VLLMValidationError
from vllm.platforms.cpu import CpuPlatform

from vllm_ascend_kv.cpu_platform import chosen_layout, drop_accelerator_costs

if TYPE_CHECKING:  # vLLM loads its platform while these modules are still being imported.
    from vllm import PoolingParams, SamplingParams
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

DEFAULT_CACHE_BYTES = 2**30
# The most tokens that a request may list in each field. vLLM's CPU sampler has buffers of a fixed size, and raises
# beyond it. The limit on stop tokens leaves room for the model's own.
_TOKEN_LIST_LIMITS = {"allowed_token_ids": 1024, "logit_bias": 1024, "stop_token_ids": 120}


class HostPlatform(CpuPlatform):
    """The platform that ASCEND_KV_CPU selects: it picks our worker and attention, and refuses what they cannot run."""

    _vocab_size = sys.maxsize

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def pre_register_and_update(cls, parser: ArgumentParser | None = None) -> None:
        drop_accelerator_costs()

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: object, attn_selector_config: "AttentionSelectorConfig", *args: Any, **kwargs: Any
    ) -> str:
        if attn_selector_config.use_sparse:
            raise ValueError("The CPU platform does not support sparse attention")
        return f"{__package__}.attention.{'HostLatentBackend' if attn_selector_config.use_mla else 'HostBackend'}"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        chosen_layout()
        _refuse_unsupported(vllm_config)
        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.custom_ops = ["none"]
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.HostWorker"
        if vllm_config.model_config is not None:
            cls._vocab_size = vllm_config.model_config.get_vocab_size()

    @classmethod
    def validate_request(cls, processed_inputs: object, params: "SamplingParams | PoolingParams") -> None:
        """Refuse, in the API server, what would raise in the sampler and so end the engine."""
        for name, limit in _TOKEN_LIST_LIMITS.items():
            if len(getattr(params, name, None) or ()) > limit:
                raise VLLMValidationError(f"The CPU platform takes at most {limit} tokens in {name}")
        for name in (*_TOKEN_LIST_LIMITS, "logprob_token_ids"):
            if not all(0 <= token < cls._vocab_size for token in getattr(params, name, None) or ()):
                raise VLLMValidationError(f"{name} has a token outside the vocabulary")


def _refuse_unsupported(config: "VllmConfig") -> None:
    model, parallel = config.model_config, config.parallel_config
    features = {
        "speculative decoding": config.speculative_config is not None,
        "a quantised KV cache": config.cache_config.cache_dtype != "auto",
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "models with recurrent state": model is not None and (model.is_hybrid or model.is_attention_free),
    }
    if used := [name for name, present in features.items() if present]:
        raise ValueError(f"The CPU platform does not support {' or '.join(used)}")
