"""vLLM's cache groups and layer specs. 0.23 describes a group by its spec, and 0.35 by its manager."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

from vllm.v1 import kv_cache_interface

from vllm_ascend_kv.memory.layout import CacheGroup, Unsupported

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec


# 0.23's `KVCacheGroupSpec` or 0.35's `KVCacheGroup`.
VllmCacheGroup = Any

# Kinds of cache that cannot move. They are matched against class names,
# so that vllm-ascend's subclasses count and absent classes do no harm.
_UNSUPPORTED_KINDS = ("RSWA", "Sink", "HiSparse", "Cross", "HiddenState")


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
    ratio = getattr(spec, "tokens_per_state", getattr(spec, "compress_ratio", 1))  # 0.35's name, and 0.23's.
    if ratio != int(ratio):
        raise Unsupported(f"a cache with {ratio} tokens for each entry is not supported")
    return max(1, int(ratio))


def counts_blocks_in_rows(spec: KVCacheSpec) -> bool:
    """Whether a compressed cache's block size is in rows, as in 0.23, and not in tokens."""
    return not hasattr(spec, "tokens_per_state")


def is_tp_replicated(spec: KVCacheSpec) -> bool:
    """Whether every rank holds the whole recurrent state. In 0.23 it is always split."""
    return getattr(spec, "tp_replicated", False)


def max_tp_shards(spec: KVCacheSpec) -> int | None:
    """Into how many parts TP can split a layer's cache, if the spec says so. In 0.23 none does."""
    return getattr(spec, "max_tp_shards", None)


def is_ring(spec: KVCacheSpec) -> bool:
    """vLLM has a class for circular buffers, and vllm-ascend also marks a window's spec as one."""
    return is_a(spec, "CircularBuffer") or getattr(spec, "is_circular", False)


def indexer_shards(spec: KVCacheSpec) -> int:
    """Among how many TP ranks a sparse indexer's tokens are split. Only vllm-ascend 0.35 can do so."""
    return getattr(spec, "indexer_cp_size", 1)


def replicates_indexer(spec: KVCacheSpec) -> bool:
    """Whether every context-parallel rank holds a sparse indexer whole. In 0.23 it shares its layer with sharded KV."""
    return getattr(spec, "sfa_dcp_replicated_indexer_size", 1) > 1


def context_shards(group: VllmCacheGroup, parallel: ParallelConfig) -> int:
    """Among how many ranks context parallelism splits the group's tokens. In 0.35, PCP alone splits none."""
    if hasattr(group, "dcp_sharded"):
        return parallel.decode_context_parallel_size if group.dcp_sharded else 1
    if is_a(_kind_of_old(group), "Mamba"):
        return 1
    return parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size


def context_shard(parallel: ParallelConfig) -> int:
    """Which of those shards this worker holds."""
    tp_size, pcp_size = parallel.tensor_parallel_size, parallel.prefill_context_parallel_size
    dcp_size = parallel.decode_context_parallel_size
    pcp_rank, tp_rank = divmod(parallel.rank % (pcp_size * tp_size), tp_size)
    # 0.23 has PCP times DCP shards. 0.35 has DCP of them, which span the PCP ranks first.
    within_tp = dcp_size // pcp_size if hasattr(kv_cache_interface, "KVCacheGroup") else dcp_size
    return pcp_rank * within_tp + tp_rank % within_tp


def keeps_boundary_states(group: VllmCacheGroup) -> bool:
    """Whether a recurrent group moves on to a new block at each block boundary, and leaves that state behind."""
    if hasattr(group, "manager_config"):
        return group.manager_config.params.enable_prefix_caching
    return _kind_of_old(group).mamba_cache_mode == "align"


def convolution_has_channels_first() -> bool:
    return os.getenv("VLLM_SSM_CONV_STATE_LAYOUT") == "DS"


def is_draft_layer(vllm_config: VllmConfig, name: str) -> bool:
    """0.35 marks a draft's modules. In 0.23 they have a prefix, or are numbered on from the target's layers."""
    if vllm_config.speculative_config is None:
        return False
    module = vllm_config.compilation_config.static_forward_context.get(name)
    if hasattr(module, "is_draft_layer"):
        return module.is_draft_layer
    number = re.search(r"\blayers\.(\d+)\.", name)
    is_later = number is not None and int(number[1]) >= vllm_config.model_config.get_total_num_hidden_layers()
    return is_later or not {"draft_model", "mtp"}.isdisjoint(name.split("."))


def cache_groups(kv_cache_config: KVCacheConfig, vllm_config: VllmConfig) -> list[CacheGroup]:
    """Our description of each cache group. Raises `Unsupported` for a kind of cache that cannot move."""
    return [_cache_group(group, vllm_config) for group in kv_cache_config.kv_cache_groups]


def _kind_of_old(group: VllmCacheGroup) -> KVCacheSpec:
    """Not from `layer_specs`, which is empty on a pipeline stage that has no layer of this group."""
    return next(iter(getattr(group.kv_cache_spec, "kv_cache_specs", {}).values()), group.kv_cache_spec)


def _cache_group(group: VllmCacheGroup, vllm_config: VllmConfig) -> CacheGroup:
    specs, row_tokens = list(layer_specs(group).values()), 1
    if hasattr(group, "manager_config"):
        kind, settings, block_size = group.manager_cls, group.manager_config.params, group.block_size
    else:
        kind = settings = _kind_of_old(group)
        row_tokens = tokens_per_row(kind)  # vllm-ascend 0.23 counts a compressed cache's blocks in whole rows.
        block_size = group.kv_cache_spec.block_size * row_tokens
    block_size *= context_shards(group, vllm_config.parallel_config)
    for thing in (kind, *specs):
        if any(is_a(thing, name) for name in _UNSUPPORTED_KINDS):
            raise _unknown_kind(thing)
    for flag in ("host_resident", "store_on_host"):
        if any(getattr(thing, flag, False) for thing in (group, *specs)):
            raise Unsupported(f"KV caches with {flag} cannot move")
    if not getattr(group, "enable_kv_transfer", True):
        raise Unsupported("this model has a KV cache group that opts out of transfers")
    if is_a(kind, "Mamba"):
        return CacheGroup(block_size, recurrent=True)
    if is_a(kind, "CircularBuffer"):  # Like a state, its one block serves the whole request and cannot step back.
        return CacheGroup(vllm_config.model_config.max_model_len, recurrent=True)
    if is_a(kind, "SlidingWindow"):
        reach = settings.sliding_window - 1 + getattr(settings, "extra_retained_tokens", 0)
        is_mla = any(is_a(spec, "MLA") for spec in getattr(group, "distinct_specs", (kind,)))
        return CacheGroup(block_size, reach, replayed=not getattr(group, "prefix_cacheable", True), is_exact=is_mla)
    if is_a(kind, "ChunkedLocal"):
        return CacheGroup(block_size, reach=settings.attention_chunk_size)
    if is_a(kind, "FullAttention"):
        return CacheGroup(block_size, row_tokens=row_tokens)
    raise _unknown_kind(kind)


def _unknown_kind(thing: object) -> Unsupported:
    return Unsupported(f"KV caches of the kind {getattr(thing, '__name__', type(thing).__name__)} cannot move")
