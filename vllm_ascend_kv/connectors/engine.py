"""What the connectors learn from vLLM's configuration: the cache's layout, and what its bytes depend on."""

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from math import gcd, lcm
from pathlib import Path
from typing import Any

from vllm.utils.network_utils import get_ip

from vllm_ascend_kv.config import OptionError, Options
from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.memory.device import Device, device_of
from vllm_ascend_kv.memory.layout import Group, LayerSpec, Layout, Unsupported, describe, regions_of, tensors_of
from vllm_ascend_kv.memory.plan import Region
from vllm_ascend_kv.weights import config_identity, weights_identity

# Keys of a model's configuration that count the KV heads of some of its layers, such as `swa_num_key_value_heads`.
_OTHER_HEAD_COUNTS = re.compile(r"(?!num_key_value_heads$).*(kv_heads|key_value_heads|attention_groups)")


@dataclass(frozen=True)
class LocalCache:
    """One worker's KV cache."""

    layout: Layout
    device: Device
    regions: list[Region]
    tensors: list[Any]
    tp_rank: int


def host_address(options: Options) -> str:
    return options.address(options.host or get_ip())


def supported_groups(vllm_config: Any, kv_cache_config: Any) -> list[Group]:
    """The cache groups, once nothing in the configuration is found that no connector here supports."""
    for setting in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if (size := getattr(vllm_config.parallel_config, setting, 1)) > 1:
            raise Unsupported(f"context parallelism is not supported: {setting} is {size}")
    if vllm_config.model_config.enable_sleep_mode:
        raise Unsupported("--enable-sleep-mode is not supported: sleep remaps memory that peers may be reading")
    groups = compat.cache_groups(kv_cache_config)
    if any(group.recurrent for group in groups) and getattr(vllm_config.cache_config, "mamba_cache_mode", "") == "all":
        raise Unsupported("--mamba-cache-mode all is not supported; use align or none")
    cache, ascend = vllm_config.cache_config, vllm_config.additional_config or {}
    for is_set, name, why in (
        (getattr(cache, "calculate_kv_scales", False), "--calculate-kv-scales", "each engine would scale differently"),
        (cache.kv_sharing_fast_prefill, "--kv-sharing-fast-prefill", "it skips layers for most of the prompt"),
        (getattr(cache, "use_replayssm", False), "--use-replayssm", "part of the state lies outside the cache"),
        (ascend.get("enable_kvpp"), "enable_kvpp", "a rank's cache holds only some of the layers that it names"),
        ((ascend.get("hamming_sparse") or {}).get("enabled"), "hamming_sparse", "its hashes lie outside the cache"),
    ):
        if is_set:
            raise Unsupported(f"{name} is not supported: {why}")
    return groups


def uses_nz(vllm_config: Any) -> bool:
    value = (vllm_config.additional_config or {}).get("enable_kv_nz", False)
    if value not in (True, False):  # vllm-ascend's releases disagree about what "false" means.
        raise Unsupported(f"enable_kv_nz must be true or false, not {value!r}")
    return bool(value)


def cannot_prefill(vllm_config: Any) -> bool:
    """With `enable_kv_nz` a prefill writes plain order and decoding reads NZ, so every prompt must be loaded."""
    if not uses_nz(vllm_config):
        return False
    config = vllm_config.kv_transfer_config
    if config.is_kv_producer or config.kv_load_failure_policy == "recompute":
        raise Unsupported("enable_kv_nz cannot prefill: it needs kv_role kv_consumer and kv_load_failure_policy fail")
    return True


def local_cache(vllm_config: Any, kv_cache_config: Any, caches: Mapping[str, Any]) -> LocalCache:
    tp_rank = vllm_config.parallel_config.rank % vllm_config.parallel_config.tensor_parallel_size
    specs = {
        name: _layer_spec(vllm_config, spec, index, caches.get(name, ()), tp_rank)
        for index, group in enumerate(kv_cache_config.kv_cache_groups)
        for name, spec in compat.layer_specs(group).items()
    }
    layout = describe(caches, specs, supported_groups(vllm_config, kv_cache_config), kv_cache_config.num_blocks)
    tensors = [tensor for layer in layout.layers for tensor in tensors_of(caches[layer.name])]
    if len(places := {tensor.device for tensor in tensors}) != 1:
        raise Unsupported(f"the KV cache must lie on one device, not on {sorted(map(str, places))}")
    device = device_of(tensors[0].device)
    return LocalCache(layout, device, regions_of(tensors, device.kind != "cpu"), tensors, tp_rank)


def _layer_spec(vllm_config: Any, spec: Any, group: int, cache: Any, tp_rank: int) -> LayerSpec:
    tp_size = vllm_config.parallel_config.tensor_parallel_size
    if compat.is_a(spec, "Mamba"):
        shards = 1 if getattr(spec, "tp_replicated", False) else tp_size
        return LayerSpec(group, shard=tp_rank * shards // tp_size, shards=shards, variant=_kernel_release())
    tensors, shards = tensors_of(cache), _head_shards(vllm_config, spec, tp_size)
    nz = uses_nz(vllm_config) and compat.is_a(spec, "MLA")
    if nz and (len(tensors) != 2 or hasattr(vllm_config.model_config.hf_text_config, "index_topk")):
        raise Unsupported("enable_kv_nz is supported for plain MLA caches only")
    variant = []
    if any(tensor.element_size() == 1 for tensor in tensors):
        # Several quantised formats share a dtype and a shape.
        variant = sorted(name for name, is_set in vars(spec).items() if name.startswith("cache_sparse_") and is_set)
        variant += ["NZ"] * nz + [_kernel_release()]
    return LayerSpec(
        group,
        heads=spec.num_kv_heads,
        shard=tp_rank * shards // tp_size,
        shards=shards,
        tokens_per_row=compat.tokens_per_row(spec),
        head_major=not isinstance(cache, tuple | list) or compat.head_major_pairs(vllm_config.cache_config),
        nz=nz,
        variant=" ".join(variant),
    )


@functools.cache
def _kernel_release() -> str:
    """Only the kernels know the order within a quantised block or a state, and another release may change it."""
    name = "vllm-ascend" if any(metadata.distributions(name="vllm-ascend")) else "vllm"
    return f"of {name} {'.'.join(metadata.version(name).split('.')[:2])}"


def _head_shards(vllm_config: Any, spec: Any, tp_size: int) -> int:
    """Ranks share a head when there are fewer heads than ranks.

    A layer does not say how many heads it has in all, so ranks count as sharing only if they do under every count
    that the configuration mentions. Too many shards get unequal TP refused; too few would mix heads up.
    """
    if spec.num_kv_heads > 1:
        return tp_size
    if getattr(spec, "max_tp_shards", None):
        return min(tp_size, spec.max_tp_shards)
    if compat.is_a(spec, "MLA"):
        return 1
    totals = set()
    for model in (vllm_config.model_config, getattr(vllm_config.speculative_config, "draft_model_config", None)):
        if model is not None:
            totals |= {model.get_total_num_kv_heads(), *_head_counts(model.hf_text_config.to_dict())}
    fitting = [total for total in totals if 0 < total <= tp_size]
    return gcd(lcm(*fitting), tp_size) if fitting else tp_size


def _head_counts(setting: Any, name: str = "") -> Iterator[int]:
    if isinstance(setting, dict):
        for key, value in setting.items():
            yield from _head_counts(value, f"{name}.{key}" if name else str(key))
    elif isinstance(setting, list | tuple):
        for value in setting:
            yield from _head_counts(value, f"{name}[]")
    elif isinstance(setting, int) and _OTHER_HEAD_COUNTS.match(name):
        yield setting


def fingerprint(vllm_config: Any, options: Options) -> dict[str, str]:
    """What, beside the prompt and the layout, decides the values in the cache."""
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
    }


def _weights_id(vllm_config: Any) -> str:
    model = vllm_config.model_config
    try:
        checkpoint = Path(model.model) if os.path.exists(model.model) else _downloaded(vllm_config)
        if vllm_config.load_config.load_format == "dummy":
            return f"dummy-{config_identity(checkpoint)}"
        return weights_identity(checkpoint)
    except (OSError, ValueError, ImportError) as error:
        raise OptionError(
            f"cannot identify the weights of {model.model} ({error}); name them with the option 'weights_id'"
        ) from None


def _downloaded(vllm_config: Any) -> Path:
    model = vllm_config.model_config
    where = {"revision": model.revision, "cache_dir": vllm_config.load_config.download_dir}
    if os.getenv("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        from modelscope import snapshot_download

        return Path(snapshot_download(model.model, local_files_only=True, **where))
    from huggingface_hub import try_to_load_from_cache

    for name in ("model.safetensors", "model.safetensors.index.json", "config.json"):
        if isinstance(path := try_to_load_from_cache(model.model, name, **where), str):
            return Path(path).parent
    raise FileNotFoundError("it is not in the download cache")
