"""What the connectors learn from vLLM's configuration: the cache's layout, and whether it can move."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, lcm
from typing import TYPE_CHECKING, TypeAlias

import torch
from vllm.config import KVTransferConfig, get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.utils.network_utils import get_ip

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.memory.device import Device, device_of
from vllm_ascend_kv.memory.layout import CacheGroup, LayerSpec, Layout, Unsupported, describe, regions_of, tensors_of
from vllm_ascend_kv.memory.plan import Region
from vllm_ascend_kv.options.connectors import Options, StoreOptions

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheSpec


# What a model runner registers for one layer: a tensor, or several such as K and V.
LayerCache: TypeAlias = torch.Tensor | Sequence[torch.Tensor]

# Keys of a model's configuration that count the KV heads of some of its layers, such as `swa_num_key_value_heads`.
_OTHER_HEAD_COUNTS = re.compile(r"(?!num_key_value_heads$).*(kv_heads|key_value_heads|attention_groups)")


@dataclass(frozen=True)
class LocalCache:
    """One worker's KV cache: its tensors, their layout, and the memory regions that hold them."""

    layout: Layout
    device: Device
    regions: list[Region]
    tensors: list[torch.Tensor]
    tp_rank: int


def host_address(options: Options) -> str:
    return options.address(options.host or get_ip())


def supported_groups(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> list[CacheGroup]:
    """The cache groups. Raises `Unsupported` for a configuration that none of our connectors supports."""
    for setting in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if (size := getattr(vllm_config.parallel_config, setting)) > 1:
            raise Unsupported(f"context parallelism is not supported: {setting} is {size}")
    if vllm_config.model_config.enable_sleep_mode:
        raise Unsupported("--enable-sleep-mode is not supported: sleep remaps memory that peers may be reading")
    groups = compat.cache_groups(kv_cache_config)
    if any(group.recurrent for group in groups) and compat.caches_all_mamba_states(vllm_config.cache_config):
        raise Unsupported("--mamba-cache-mode all is not supported; use align or none")
    _refuse_unsupported_settings(vllm_config)
    return groups


def _refuse_unsupported_settings(vllm_config: VllmConfig) -> None:
    model, cache = vllm_config.model_config, vllm_config.cache_config
    ascend = vllm_config.additional_config or {}
    for is_set, name, why in (
        (model.pooler_config and not model.is_prefix_caching_supported, "this model's pooling", "it reads every token"),
        (compat.calculates_kv_scales(cache), "--calculate-kv-scales", "each engine would scale differently"),
        (cache.kv_sharing_fast_prefill, "--kv-sharing-fast-prefill", "it skips layers for most of the prompt"),
        (compat.uses_replayssm(cache), "--use-replayssm", "part of the state lies outside the cache"),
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


def uses_nz(vllm_config: VllmConfig) -> bool:
    """Whether vllm-ascend keeps the cache in Ascend's NZ byte order."""
    value = (vllm_config.additional_config or {}).get("enable_kv_nz", False)
    if value not in (True, False):  # vllm-ascend's releases disagree about what "false" means.
        raise Unsupported(f"enable_kv_nz must be true or false, not {value!r}")
    return bool(value)


def connector_classes(vllm_config: VllmConfig) -> list[type]:
    """On a worker: the engine's connector, or its children in order if that is a `MultiConnector`."""
    config = (get_current_vllm_config_or_none() or vllm_config).kv_transfer_config
    children = [KVTransferConfig(**child) for child in config.kv_connector_extra_config.get("connectors", ())]
    return [KVConnectorFactory.get_connector_class(each) for each in children or [config]]


def hashes_media(vllm_config: VllmConfig) -> bool:
    """Whether vLLM names media by content. With both its caches off it only numbers them, from one in each engine."""
    media = vllm_config.model_config.multimodal_config
    return not media or bool(media.mm_processor_cache_gb) or vllm_config.cache_config.enable_prefix_caching


def local_cache(
    vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, caches: Mapping[str, LayerCache]
) -> LocalCache:
    """Describe the tensors that the model runner registers."""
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


def host_bytes(vllm_config: VllmConfig, layout: Layout, options: StoreOptions) -> int:
    """The size of this worker's host tier. Some options give it for the whole engine, or in the engine's blocks."""
    block_size = min(group.block_size for group in layout.groups)
    return options.host_bytes(vllm_config.parallel_config.world_size, layout.num_blocks, block_size, layout.block_bytes)


def _layer_spec(vllm_config: VllmConfig, spec: KVCacheSpec, group: int, cache: LayerCache, tp_rank: int) -> LayerSpec:
    tp_size = vllm_config.parallel_config.tensor_parallel_size
    if compat.is_a(spec, "Mamba"):
        shards = 1 if compat.is_tp_replicated(spec) else tp_size
        return LayerSpec(group, shard=tp_rank * shards // tp_size, shards=shards, variant=_kernel_variant())
    tensors = tensors_of(cache)
    shards = _head_shards(vllm_config, spec, tp_size)
    nz = uses_nz(vllm_config) and compat.is_a(spec, "MLA")
    if nz and (len(tensors) != 2 or hasattr(vllm_config.model_config.hf_text_config, "index_topk")):
        raise Unsupported("enable_kv_nz is supported for plain MLA caches only")
    variant = []
    if any(tensor.element_size() == 1 for tensor in tensors):
        # Several quantised formats share a dtype and a shape.
        variant = sorted(name for name, is_set in vars(spec).items() if name.startswith("cache_sparse_") and is_set)
        if nz:
            variant.append("NZ")
        variant.append(_kernel_variant())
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
def _kernel_variant() -> str:
    """Only the kernels know the order within a quantised block or a state, and another release may change it."""
    return f"of {compat.kernel_release()}"


def _head_shards(vllm_config: VllmConfig, spec: AttentionSpec, tp_size: int) -> int:
    """Into how many different parts TP splits a layer's heads. Ranks share a head if there are fewer heads than ranks.

    A layer does not say how many heads it has in all, so ranks count as sharing only if they do under every count
    that the configuration mentions. Too many shards get unequal TP refused; too few would mix heads up.
    """
    if spec.num_kv_heads > 1:
        return tp_size
    if limit := compat.max_tp_shards(spec):
        return min(tp_size, limit)
    if compat.is_a(spec, "MLA"):
        return 1
    totals = set()
    for model in (vllm_config.model_config, getattr(vllm_config.speculative_config, "draft_model_config", None)):
        if model is not None:
            totals |= {model.get_total_num_kv_heads(), *_head_counts(model.hf_text_config.to_dict())}
    fitting = [total for total in totals if 0 < total <= tp_size]
    return gcd(lcm(*fitting), tp_size) if fitting else tp_size


def _head_counts(setting: object, name: str = "") -> Iterator[int]:
    """Every further count of KV heads in a model's configuration, at any depth."""
    if isinstance(setting, dict):
        for key, value in setting.items():
            yield from _head_counts(value, f"{name}.{key}" if name else str(key))
    elif isinstance(setting, list | tuple):
        for value in setting:
            yield from _head_counts(value, f"{name}[]")
    elif isinstance(setting, int) and _OTHER_HEAD_COUNTS.match(name):
        yield setting
