"""What the connectors learn from vLLM's configuration: the cache's layout, and whether it can move."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from vllm.config import KVTransferConfig, get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.utils.network_utils import get_ip

from vllm_ascend_kv.connectors import compat, kvpp, recoverssm
from vllm_ascend_kv.connectors.layers import LayerCache, layer_spec, tp_rank, written_tensors
from vllm_ascend_kv.memory.describing import describe, regions_of, tensors_of
from vllm_ascend_kv.memory.device import Device, device_of
from vllm_ascend_kv.memory.layout import CacheGroup, Layout, Unsupported
from vllm_ascend_kv.memory.plan import Region
from vllm_ascend_kv.options.connectors import Options, StoreOptions
from vllm_ascend_kv.store.host_memory import HostMemory, Replicas

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig


@dataclass(frozen=True)
class LocalCache:
    """One worker's KV cache: its tensors, their layout, and the memory regions that hold them."""

    layout: Layout
    device: Device
    regions: list[Region]
    tensors: list[torch.Tensor]
    tp_rank: int
    by_layer: dict[str, list[torch.Tensor]]  # Without static scales, which must never be zeroed.


def host_address(options: Options) -> str:
    return options.address(options.host or get_ip())


def supported_groups(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> list[CacheGroup]:
    """The cache groups. Raises `Unsupported` for a configuration that none of our connectors supports."""
    if vllm_config.model_config.enable_sleep_mode and not compat.ANNOUNCES_SLEEP:
        raise Unsupported(
            "--enable-sleep-mode needs vLLM 0.35: this release unmaps the cache without telling connectors"
        )
    groups = compat.cache_groups(kv_cache_config, vllm_config)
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
        (
            kvpp.is_on(vllm_config) and vllm_config.kv_transfer_config.kv_role == "kv_consumer",
            "enable_kvpp on a kv_consumer",
            "a rank keeps only some of the layers",
        ),
        ((ascend.get("hamming_sparse") or {}).get("enabled"), "hamming_sparse", "its hashes lie outside the cache"),
        (
            str((ascend.get("sparse_kv_offload_config") or {}).get("enabled")).lower() in ("true", "1"),
            "sparse_kv_offload_config",
            "it keeps the cache in host memory that only vllm-ascend's own connectors fill",
        ),
    ):
        if is_set:
            raise Unsupported(f"{name} is not supported: {why}")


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
    specs, caches = {}, dict(caches)
    for index, group in enumerate(kv_cache_config.kv_cache_groups):
        shards = compat.context_shards(group, vllm_config.parallel_config)
        for name, spec in compat.layer_specs(group).items():
            if name in caches:
                spec, caches[name] = recoverssm.without_records(vllm_config.cache_config, spec, caches[name])
            specs[name] = layer_spec(vllm_config, name, spec, index, shards, caches.get(name, ()))
    for name in kvpp.layers_of_other_ranks(vllm_config, specs):
        del specs[name]
    layout = describe(caches, specs, supported_groups(vllm_config, kv_cache_config), kv_cache_config.num_blocks)
    by_layer = {layer.name: written_tensors(vllm_config, layer.name, caches[layer.name]) for layer in layout.layers}
    tensors = [tensor for layer in layout.layers for tensor in tensors_of(caches[layer.name])]
    if len(places := {tensor.device for tensor in tensors}) != 1:
        raise Unsupported(f"the KV cache must lie on one device, not on {sorted(map(str, places))}")
    device = device_of(tensors[0].device)
    return LocalCache(
        layout, device, regions_of(tensors, device.kind != "cpu"), tensors, tp_rank(vllm_config), by_layer
    )


def host_memory(vllm_config: VllmConfig, cache: LocalCache, options: StoreOptions) -> HostMemory:
    """The memory of this worker's host tier. Some options give its size for the whole engine, or in blocks."""
    parallel, layout = vllm_config.parallel_config, cache.layout
    block_size = min(group.block_size for group in layout.groups)
    nbytes = options.host_bytes(parallel.world_size, layout.num_blocks, block_size, layout.block_bytes)
    # Which heads and tokens of each layer this rank holds.
    shares = [(each.name, each.shard, each.shards, [view.token_shard for view in each.views]) for each in layout.layers]
    stage_ranks = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    finest_split = max(layer.shards * view.token_shard.count for layer in layout.layers for view in layer.views)
    replicas = None
    if stage_ranks // finest_split > 1 and options.share_host_tier is not False:
        transfer = vllm_config.kv_transfer_config
        engine = vllm_config.instance_id, os.getppid(), parallel.data_parallel_index, transfer.engine_id
        name = repr((engine, transfer.kv_connector, nbytes, layout.num_blocks, shares))
        replicas = Replicas(name, stage_ranks, needs_pinning=not options.share_host_tier)
    return HostMemory(cache.device, nbytes, layout.block_bytes, parallel.rank, replicas)
