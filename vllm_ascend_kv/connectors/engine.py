"""What the connectors learn from vLLM's configuration: the cache's layout, and whether it can move."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from math import gcd, lcm
from typing import Any

from vllm.config import KVTransferConfig, get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.utils.network_utils import get_ip

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.memory.device import Device, device_of
from vllm_ascend_kv.memory.layout import CacheGroup, LayerSpec, Layout, Unsupported, describe, regions_of, tensors_of
from vllm_ascend_kv.memory.plan import Region
from vllm_ascend_kv.options.connectors import Options, StoreOptions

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


def supported_groups(vllm_config: Any, kv_cache_config: Any) -> list[CacheGroup]:
    """The cache groups, once nothing in the configuration is found that no connector here supports."""
    for setting in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if (size := getattr(vllm_config.parallel_config, setting, 1)) > 1:
            raise Unsupported(f"context parallelism is not supported: {setting} is {size}")
    if vllm_config.model_config.enable_sleep_mode:
        raise Unsupported("--enable-sleep-mode is not supported: sleep remaps memory that peers may be reading")
    groups = compat.cache_groups(kv_cache_config)
    if any(group.recurrent for group in groups) and getattr(vllm_config.cache_config, "mamba_cache_mode", "") == "all":
        raise Unsupported("--mamba-cache-mode all is not supported; use align or none")
    model, cache, ascend = vllm_config.model_config, vllm_config.cache_config, vllm_config.additional_config or {}
    for is_set, name, why in (
        (model.pooler_config and not model.is_prefix_caching_supported, "this model's pooling", "it reads every token"),
        (getattr(cache, "calculate_kv_scales", False), "--calculate-kv-scales", "each engine would scale differently"),
        (cache.kv_sharing_fast_prefill, "--kv-sharing-fast-prefill", "it skips layers for most of the prompt"),
        (getattr(cache, "use_replayssm", False), "--use-replayssm", "part of the state lies outside the cache"),
        (ascend.get("enable_kvpp"), "enable_kvpp", "a rank's cache holds only some of the layers that it names"),
        ((ascend.get("hamming_sparse") or {}).get("enabled"), "hamming_sparse", "its hashes lie outside the cache"),
        (
            str((ascend.get("sparse_kv_offload_config") or {}).get("enabled")).lower() in ("true", "1"),
            "sparse_kv_offload_config",
            "it keeps the cache in host memory that only vllm-ascend's own connectors fill",
        ),
    ):
        if is_set:
            raise Unsupported(f"{name} is not supported: {why}")
    return groups


def uses_nz(vllm_config: Any) -> bool:
    value = (vllm_config.additional_config or {}).get("enable_kv_nz", False)
    if value not in (True, False):  # vllm-ascend's releases disagree about what "false" means.
        raise Unsupported(f"enable_kv_nz must be true or false, not {value!r}")
    return bool(value)


def connector_classes(vllm_config: Any) -> list[type]:
    """On a worker: the engine's connector, or its children in order if that is a `MultiConnector`."""
    config = (get_current_vllm_config_or_none() or vllm_config).kv_transfer_config
    children = [KVTransferConfig(**child) for child in config.kv_connector_extra_config.get("connectors", ())]
    return [KVConnectorFactory.get_connector_class(each) for each in children or [config]]


def hashes_media(vllm_config: Any) -> bool:
    """With both its caches off, vLLM only numbers images and sounds, and every engine counts from one."""
    media = vllm_config.model_config.multimodal_config
    return not media or bool(media.mm_processor_cache_gb) or vllm_config.cache_config.enable_prefix_caching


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


def host_bytes(vllm_config: Any, layout: Layout, options: StoreOptions) -> int:
    """The size of this worker's host tier, which the host-offload connectors' options give relative to the engine."""
    block_size = min(group.block_size for group in layout.groups)
    return options.host_bytes(vllm_config.parallel_config.world_size, layout.num_blocks, block_size, layout.block_bytes)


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
