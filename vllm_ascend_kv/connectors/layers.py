"""What vLLM's specs and modules say about each layer's cache: which heads and tokens this rank holds, and how."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from math import gcd, lcm, prod
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from vllm_ascend_kv.connectors import compat, quantised
from vllm_ascend_kv.memory.describing import LayerSpec, Projection, tensors_of
from vllm_ascend_kv.memory.layout import TokenShard, Unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec


# What a model runner registers for one layer: a tensor, or several such as K and V.
LayerCache: TypeAlias = torch.Tensor | Sequence[torch.Tensor]

# Keys of a model's configuration that count the KV heads of some of its layers, such as `swa_num_key_value_heads`.
_OTHER_HEAD_COUNTS = re.compile(r"(?!num_key_value_heads$).*(kv_heads|key_value_heads|attention_groups)")


def uses_nz(vllm_config: VllmConfig) -> bool:
    """Whether vllm-ascend keeps the cache in Ascend's NZ byte order."""
    value = (vllm_config.additional_config or {}).get("enable_kv_nz", False)
    if value not in (True, False):  # vllm-ascend's releases disagree about what "false" means.
        raise Unsupported(f"enable_kv_nz must be true or false, not {value!r}")
    return bool(value)


def tp_rank(vllm_config: VllmConfig) -> int:
    return vllm_config.parallel_config.rank % vllm_config.parallel_config.tensor_parallel_size


def written_tensors(vllm_config: VllmConfig, name: str, cache: LayerCache) -> list[torch.Tensor]:
    """A layer's tensors, except those that vllm-ascend fills only once, such as an MXFP cache's V scales."""
    module = vllm_config.compilation_config.static_forward_context.get(name)
    static = getattr(module, "static_kv_cache_components", ())
    return [tensor for index, tensor in enumerate(tensors_of(cache)) if index not in static]


def layer_spec(
    vllm_config: VllmConfig, name: str, spec: KVCacheSpec, group: int, context_shards: int, cache: LayerCache
) -> LayerSpec:
    """`context_shards` is the number of ranks among which context parallelism splits the group's tokens."""
    module = vllm_config.compilation_config.static_forward_context.get(name)
    if compat.is_a(spec, "Mamba"):
        return _state_spec(vllm_config, spec, module, group)
    tp_size, tensors = vllm_config.parallel_config.tensor_parallel_size, tensors_of(cache)
    token_shard = _token_shard(vllm_config, spec, context_shards)
    is_split_by_tp = compat.indexer_shards(spec) > 1  # Its one head is split by token, so all ranks have that head.
    shards = 1 if is_split_by_tp else _head_shards(vllm_config, spec, tp_size)
    tokens_per_row = 1 if is_split_by_tp else compat.tokens_per_row(spec)
    if token_shard.count > 1 and tokens_per_row > 1 and compat.counts_blocks_in_rows(spec):
        raise Unsupported(f"on vLLM 0.23, context parallelism is not supported for the compressed cache of {name}")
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
        shard=tp_rank(vllm_config) * shards // tp_size,
        shards=shards,
        tokens_per_row=tokens_per_row,
        head_major=not isinstance(cache, tuple | list) or compat.head_major_pairs(vllm_config.cache_config),
        nz=nz,
        variant=" ".join(variant),
        token_shard=token_shard,
        has_unsharded_tensors=compat.replicates_indexer(spec),
        quantised_from=vllm_config.model_config.dtype if quantised.has_static_scales(module, tensors) else None,
        is_draft=compat.is_draft_layer(vllm_config, name),
    )


def _token_shard(vllm_config: VllmConfig, spec: KVCacheSpec, context_shards: int) -> TokenShard:
    interleave = vllm_config.parallel_config.cp_kv_cache_interleave_size
    if (indexer_shards := compat.indexer_shards(spec)) > 1:
        return TokenShard(tp_rank(vllm_config), indexer_shards, interleave)
    if context_shards > 1:
        return TokenShard(compat.context_shard(vllm_config.parallel_config), context_shards, interleave)
    return TokenShard()


def _state_spec(vllm_config: VllmConfig, spec: KVCacheSpec, module: Any, group: int) -> LayerSpec:
    parallel = vllm_config.parallel_config
    shard, shards = tp_rank(vllm_config), parallel.tensor_parallel_size
    if compat.is_tp_replicated(spec):
        shard, shards = 0, 1
    elif (pcp_size := parallel.prefill_context_parallel_size) > 1 and getattr(module, "tp_size", None) != shards:
        # Some layers split their heads over the PCP ranks too. For one that does not say, that is the safe guess.
        shard, shards = shard * pcp_size + parallel.rank // shards % pcp_size, shards * pcp_size
    channels_first = compat.convolution_has_channels_first()
    return LayerSpec(
        group,
        shard=shard,
        shards=shards,
        variant=_kernel_variant(),
        projections=_projections(spec, module, channels_first),
        channels_first=channels_first,
        # KDA calls it `conv_size`. Reading that too would rename the snapshots that engines with drafts have stored.
        history=getattr(module, "conv_kernel_size", 1) - 1 or None,
    )


def _projections(spec: KVCacheSpec, module: Any, channels_first: bool) -> tuple[Projection, ...]:
    """The parts of a GDN, KDA or Mamba2 convolution state. Empty for any other, which can then only move whole."""
    if [len(shape) for shape in spec.shapes] != [2, 3]:
        return ()
    convolution, state = spec.shapes
    wide = prod(state[:2])  # GDN's V, or Mamba2's x.
    narrow, rest = divmod(convolution[0 if channels_first else 1] - wide, 2)  # Each of Q and K, or of B and C.
    if narrow <= 0 or rest:
        return ()
    if compat.is_a(module, "GatedDeltaNet"):  # KDA's modules derive from it too.
        return Projection(narrow), Projection(narrow), Projection(wide)
    if compat.is_a(module, "MambaMixer2"):
        is_shared = module.norm.n_groups == 1  # Every rank needs the B and C of a single group.
        return Projection(wide), Projection(narrow, is_shared), Projection(narrow, is_shared)
    return ()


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
    if compat.is_a(spec, "MLA") or compat.is_ring(
        spec
    ):  # A ring feeds a compressed cache, whose one head all ranks have.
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
