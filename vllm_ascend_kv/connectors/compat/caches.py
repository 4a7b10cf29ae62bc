"""vLLM's cache groups and layer specs. 0.23 describes a group by its spec, and 0.35 by its manager."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm_ascend_kv.connectors.compat.connector_api import CAN_FAIL_REQUESTS
from vllm_ascend_kv.memory.layout import CacheGroup, Unsupported

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec


# 0.23's `KVCacheGroupSpec` or 0.35's `KVCacheGroup`.
VllmCacheGroup = Any

# Kinds of cache that cannot move. They are matched against class names,
# so that vllm-ascend's subclasses count and absent classes do no harm.
_UNSUPPORTED_KINDS = ("RSWA", "DFlash", "CircularBuffer", "KPoolTail", "Sink", "HiSparse", "Cross", "HiddenState")


def is_a(thing: object, name: str) -> bool:
    """Whether the name of a class of `thing`, or of `thing` if it is a class, contains `name`."""
    return any(name in cls.__name__ for cls in (thing if isinstance(thing, type) else type(thing)).__mro__)


def layer_specs(group: VllmCacheGroup) -> dict[str, KVCacheSpec]:
    """vLLM's spec for each layer of a cache group."""
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    per_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: per_layer.get(name, group.kv_cache_spec) for name in group.layer_names}


def tokens_per_row(spec: KVCacheSpec) -> int:
    """How many tokens share one row of the cache: more than one only if it is compressed."""
    if not hasattr(spec, "tokens_per_state") and getattr(spec, "compress_ratio", 1) > 1:
        # On 0.23, vllm-ascend counts such a cache's blocks in rows, and vLLM counts them in tokens.
        raise Unsupported("compressed KV caches (DeepSeek V4) need vLLM 0.35")
    ratio = getattr(spec, "tokens_per_state", 1)
    if ratio != int(ratio):
        raise Unsupported(f"a cache with {ratio} tokens for each entry is not supported")
    return max(1, int(ratio))


def is_tp_replicated(spec: KVCacheSpec) -> bool:
    """Whether every rank holds the whole recurrent state. In 0.23 it is always split."""
    return getattr(spec, "tp_replicated", False)


def max_tp_shards(spec: KVCacheSpec) -> int | None:
    """Into how many parts TP can split a layer's cache, if the spec says so. In 0.23 none does."""
    return getattr(spec, "max_tp_shards", None)


def cache_groups(kv_cache_config: KVCacheConfig) -> list[CacheGroup]:
    """Our description of each cache group. Raises `Unsupported` for a kind of cache that cannot move."""
    return [_cache_group(group) for group in kv_cache_config.kv_cache_groups]


def _cache_group(group: VllmCacheGroup) -> CacheGroup:
    specs = list(layer_specs(group).values())
    if hasattr(group, "manager_config"):
        kind, settings, block_size = group.manager_cls, group.manager_config.params, group.block_size
    else:
        # Not from `specs`, which is empty on a pipeline stage that has no layer of this group.
        per_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
        kind = settings = next(iter(per_layer.values()), group.kv_cache_spec)
        block_size = group.kv_cache_spec.block_size
    for thing in (kind, *specs):
        if any(is_a(thing, name) for name in _UNSUPPORTED_KINDS):
            raise _unknown_kind(thing)
    for flag in ("host_resident", "prefix_replay_tokens", "store_on_host"):
        if any(getattr(thing, flag, False) for thing in (group, *specs)):
            raise Unsupported(f"KV caches with {flag} cannot move")
    for setting in ("indexer_cp_size", "sfa_dcp_replicated_indexer_size"):
        if (size := max((getattr(spec, setting, 1) for spec in specs), default=1)) > 1:
            raise Unsupported(f"context parallelism is not supported: {setting} is {size}")
    if not getattr(group, "enable_kv_transfer", True):
        raise Unsupported("this model has a KV cache group that opts out of transfers")
    if is_a(kind, "Mamba"):
        return CacheGroup(block_size, recurrent=True)
    if is_a(kind, "SlidingWindow"):
        return CacheGroup(block_size, reach=settings.sliding_window - 1 + getattr(settings, "extra_retained_tokens", 0))
    if is_a(kind, "ChunkedLocal"):
        return CacheGroup(block_size, reach=settings.attention_chunk_size)
    if is_a(kind, "FullAttention"):
        return CacheGroup(block_size)
    raise _unknown_kind(kind)


def _unknown_kind(thing: object) -> Unsupported:
    return Unsupported(f"KV caches of the kind {getattr(thing, '__name__', type(thing).__name__)} cannot move")


def require_load_errors(groups: list[CacheGroup]) -> None:
    """Refuse a model whose failed loads this vLLM could not survive."""
    if len(groups) > 1 and not CAN_FAIL_REQUESTS:
        recurrent = any(group.recurrent for group in groups)
        raise Unsupported(
            "this vLLM crashes on a KV load error when a model has several cache groups; "
            + ("use vLLM 0.35" if recurrent else "pass --disable-hybrid-kv-cache-manager, or use vLLM 0.35")
        )
