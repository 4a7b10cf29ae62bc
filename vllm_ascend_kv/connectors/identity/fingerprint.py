"""What, beside the prompt and the layout, decides the values in the cache. Pool keys depend on it."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.config.quantization import resolve_quantization_config

from vllm_ascend_kv.connectors import compat, quantised
from vllm_ascend_kv.identity.adapters import CONFIG_FILE
from vllm_ascend_kv.identity.settings import Effect, deciding
from vllm_ascend_kv.identity.weights import config_identity, json_identity, weights_identity
from vllm_ascend_kv.options.connectors import Options
from vllm_ascend_kv.options.parsing import OptionError

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.lora.request import LoRARequest


# Beyond this `--max-model-len`, vLLM turns on a model's `attn_temperature_tuning`.
_UNTUNED_TOKENS = 32768


def fingerprint(vllm_config: VllmConfig, options: Options) -> dict[str, str]:
    """The weights and settings in which two engines must agree to share any KV."""
    model, cache_dtype = vllm_config.model_config, vllm_config.cache_config.cache_dtype
    dtype = str(model.dtype).removeprefix("torch.")
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
    return {
        "model": ",".join(model.architectures),
        "dtype": dtype,
        "kv_cache_dtype": dtype if cache_dtype == "auto" else cache_dtype,
        "quantization": str(model.quantization),
        "hf_overrides": json.dumps(overrides, sort_keys=True, default=str),
        "sliding_window": str(model.get_sliding_window()),
        "weights": options.weights_id or _weights_id(vllm_config),
        **_model_specific_settings(model),
        **deciding("ModelConfig", Effect.ALL, vars(model) | {"quantization_config": _own_quantization(model)}),
        **deciding("AttentionConfig", Effect.ALL, vars(vllm_config.attention_config)),
        **deciding("additional_config", Effect.ALL, vllm_config.additional_config or {}),
        **options.namespace(),
    }


def handoff_fingerprint(vllm_config: VllmConfig, options: Options) -> dict[str, str]:
    """As `fingerprint`, but an int8 cache with static scales counts as the dtype from which D quantises it."""
    found = fingerprint(vllm_config, options)
    if found["kv_cache_dtype"] == "int8" and (quantised.uses_c8(vllm_config) or quantised.uses_fa_quant(vllm_config)):
        found["kv_cache_dtype"] = found["dtype"]
    return found


def adapter_settings(vllm_config: VllmConfig, lora_request: LoRARequest) -> dict[str, str]:
    """What decides the effect of an adapter, beside its files."""
    values = dict(vars(vllm_config.lora_config)) if vllm_config.lora_config else {}
    if values.get("lora_dtype") == vllm_config.model_config.dtype:
        del values["lora_dtype"]
    values["target_modules"] = sorted(values.get("target_modules") or ())
    settings = deciding("LoRAConfig", Effect.ADAPTED, values)
    if "enable_mixed_moe_lora_format" in settings:
        settings["is_3d_lora_weight"] = str(lora_request.is_3d_lora_weight)
    return settings


def processor_settings(vllm_config: VllmConfig) -> dict[str, str]:
    """The checkpoint's files that say how media are scaled and normalised. vLLM's names for media leave them out."""
    try:
        files = sorted(checkpoint(vllm_config).glob("*processor_config.json"))
    except (OSError, ValueError, ImportError):  # The weights are not in local files, so `weights_id` vouches for all.
        return {}
    return {file.name: json_identity(file) for file in files}


def expects_weight_updates(vllm_config: VllmConfig) -> bool:
    """Whether the engine has one of the settings through which other code can reach its weights."""
    return bool(
        envs.VLLM_SERVER_DEV_MODE
        or envs.VLLM_ALLOW_INSECURE_SERIALIZATION  # `apply_model`, and `collective_rpc` with a function.
        or not envs.VLLM_ENABLE_V1_MULTIPROCESSING  # The model lives in the caller's process.
        or vllm_config.weight_transfer_config
        or vllm_config.parallel_config.worker_extension_cls
        or (vllm_config.additional_config or {}).get("rl_config")
    )


def checkpoint(vllm_config: VllmConfig) -> Path:
    """The model's files on this host: its path, or its folder in the download cache."""
    model = vllm_config.model_config
    if os.path.exists(model.model):
        return Path(model.model)
    names = "model.safetensors", "model.safetensors.index.json", "config.json"
    return _downloaded(model.model, names, revision=model.revision, cache_dir=vllm_config.load_config.download_dir)


def adapter_folder(lora_request: LoRARequest) -> Path | None:
    """Where vLLM reads the adapter from, if that can be told without the network."""
    if compat.is_tensorized(lora_request):
        return None
    try:
        path = os.path.expanduser(lora_request.lora_path)
        return Path(path) if os.path.isabs(path) or os.path.exists(path) else _downloaded(path, [CONFIG_FILE])
    except Exception:  # The hubs raise errors of their own for a name that is no repository's.
        return None


def _own_quantization(model: ModelConfig) -> object:
    """The model's `quantization_config`, or None if that only spells out `--quantization`."""
    config = model.quantization_config
    return None if config is None or config == resolve_quantization_config(model.quantization, None) else config


def _model_specific_settings(model: ModelConfig) -> dict[str, str]:
    """Settings that matter for few models, and so are absent from the others' fingerprints."""
    config, found = model.hf_text_config, {}
    if path := model.hf_config_path:
        found["hf_config_path"] = config_identity(Path(path)) if os.path.isdir(path) else path
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # Some models have one for each kind of layer.
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            limit = each.get("original_max_position_embeddings") or config.original_max_position_embeddings
            found[f"max_model_len > {limit} (LongRoPE)"] = str(model.max_model_len > limit)
    if hasattr(config, "attn_temperature_tuning"):
        chosen = {**model.try_get_generation_config(), **model.override_generation_config}
        tuned = chosen.get("attn_temperature_tuning", model.max_model_len > _UNTUNED_TOKENS)
        found["attn_temperature_tuning"] = str(bool(tuned))
    return found


def _weights_id(vllm_config: VllmConfig) -> str:
    model = vllm_config.model_config
    try:
        if callable(model.hf_overrides):
            raise ValueError("hf_overrides is a function")
        if vllm_config.load_config.load_format == "dummy":
            return f"dummy-{config_identity(checkpoint(vllm_config))}"
        return weights_identity(checkpoint(vllm_config))
    except (OSError, ValueError, ImportError) as error:
        raise OptionError(
            f"cannot identify the weights of {model.model} ({error}); name them with the option 'weights_id'"
        ) from None


def _downloaded(repository: str, names: Sequence[str], **where: Any) -> Path:
    if os.getenv("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        from modelscope import snapshot_download

        return Path(snapshot_download(repository, local_files_only=True, **where))
    from huggingface_hub import try_to_load_from_cache

    for name in names:
        if isinstance(path := try_to_load_from_cache(repository, name, **where), str):
            return Path(path).parent
    raise FileNotFoundError("it is not in the download cache")
