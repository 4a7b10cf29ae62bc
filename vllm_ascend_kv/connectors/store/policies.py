"""Gives each of vLLM's cache groups its hit policy, and refuses a cache whose prefixes cannot be reused."""

from __future__ import annotations

from math import lcm
from typing import TYPE_CHECKING

from vllm_ascend_kv.connectors import compat, engine
from vllm_ascend_kv.connectors.admission import decode_only
from vllm_ascend_kv.memory.layout import CacheGroup, Unsupported
from vllm_ascend_kv.options.connectors import StoreOptions
from vllm_ascend_kv.store.policies import HitPolicy, ReplayedWindow, Ring, Snapshot, Tail, Window

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig


def hit_policies(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> list[HitPolicy]:
    groups = compat.cache_groups(kv_cache_config, vllm_config)
    managers = [getattr(group, "manager_cls", None) for group in kv_cache_config.kv_cache_groups]
    is_ring = [compat.is_a(manager, "CircularBuffer") for manager in managers]
    alignment = lcm(*(group.block_size for group, ring in zip(groups, is_ring, strict=True) if not ring))

    def policy(group: CacheGroup, manager: type | None, ring: bool) -> HitPolicy:
        if ring:
            return Ring(group, alignment)
        if group.replayed:
            return ReplayedWindow(group, alignment)
        if group.recurrent:
            is_pipelined = vllm_config.parallel_config.pipeline_parallel_size > 1
            return Snapshot(group, alignment, vllm_config.speculative_config is not None, is_pipelined)
        if group.reach is None:
            return HitPolicy(group, alignment)
        return (Tail if compat.is_a(manager, "DFlash") else Window)(group, alignment)

    return list(map(policy, groups, managers, is_ring))


def is_keyed(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, options: StoreOptions) -> bool:
    """Whether the store finds and saves prefixes by their keys.

    False if this cache's prefixes cannot be reused and the store is only there for preempted requests. If it is there
    for more, that raises `Unsupported`.
    """
    if not engine.supported_groups(vllm_config, kv_cache_config):
        raise Unsupported("this model has no KV cache to store")
    reason = _why_not_reusable(vllm_config, kv_cache_config)
    if reason and (options.load or options.save or not decode_only.uses_recompute_scheduler(vllm_config)):
        raise Unsupported(f"the store needs {reason}")
    return not reason


def _why_not_reusable(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> str:
    """The flag that would let the store reuse prefixes, and why. Empty if it can already."""
    for policy, described in zip(
        hit_policies(vllm_config, kv_cache_config), kv_cache_config.kv_cache_groups, strict=True
    ):
        # A replayed window is only close to the exact one. With prefix caching the engine's own hits are like that too.
        if policy.group.replayed and not vllm_config.cache_config.enable_prefix_caching:
            return "--enable-prefix-caching or --no-swa-bounded-replay, since a hit would change this engine's answers"
        if isinstance(policy, Snapshot) and not compat.keeps_boundary_states(described):
            return "--enable-prefix-caching for recurrent state, which vLLM otherwise keeps only for the latest token"
        if (
            any(compat.is_a(spec, "ChunkedLocal") for spec in compat.layer_specs(described).values())
            and not policy.is_chain
        ):
            return "--disable-hybrid-kv-cache-manager for chunked local attention"
        if not policy.is_chain and compat.has_auxiliary_outputs(vllm_config):  # vLLM then shortens a connector's hits.
            return "an engine without auxiliary outputs or, with windows, --disable-hybrid-kv-cache-manager"
    return ""
