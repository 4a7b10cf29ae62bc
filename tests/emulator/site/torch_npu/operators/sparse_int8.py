"""Sparse MLA and its indexer on int8 caches. They restore what their batch uses, and go on as the unquantised do."""

import itertools

import torch

from torch_npu import held
from torch_npu.operators.attention import indexer_scores, npu_lightning_indexer, npu_sparse_flash_attention
from torch_npu.operators.cache import gather
from torch_npu.operators.dense import npu_dynamic_quant
from torch_npu.operators.tables import EXTENSION, TORCH_NPU, operator


def _used_blocks(block_table, *caches):
    """A table for copies of just those blocks, and the copies."""
    blocks, table = block_table.unique(return_inverse=True)
    return table, *(held.read(cache, (blocks.long(),)) for cache in caches)


@operator(TORCH_NPU)
def npu_dynamic_block_quant(x, *, dst_type, row_block_size, col_block_size):
    assert row_block_size == 1
    values, scales = npu_dynamic_quant(x.unflatten(-1, (-1, col_block_size)), dst_type)
    return values.flatten(-2), scales


@operator(TORCH_NPU, on_cache=True)
def npu_quant_lightning_indexer(*, query, key, query_dequant_scale, key_dequant_scale, block_table, **options):
    table, keys, scales = _used_blocks(block_table, key, key_dequant_scale)
    query, keys = query * query_dequant_scale[..., None].float(), keys * scales[..., None].float()
    return npu_lightning_indexer(query=query, key=keys, block_table=table, **options)[0]


def best_of_this_rank(
    query, key, weights, query_scale, key_scale, topk, cu_seqlens_q, seqused_k, block_table, *, cp_world, cp_rank,
    cp_kv_cache_interleave_size, causal_seqlens_kv_global, **layout,
):  # fmt: skip
    """Under DCP: the best of this rank's tokens that each query can see, numbered among them, and their scores."""
    chosen, values = torch.full((len(query), 1, topk), -1).int(), torch.full((len(query), 1, topk), -torch.inf)
    spans = itertools.pairwise(cu_seqlens_q.tolist())
    for (start, stop), own, length, blocks in zip(
        spans, seqused_k, causal_seqlens_kv_global, block_table, strict=False
    ):
        keys, scales = (gather(cache, blocks, 0, int(own)) for cache in (key, key_scale))
        queries = query[start:stop] * query_scale[start:stop, :, None].float()
        scores = indexer_scores(queries, keys[:, 0] * scales.float(), weights[start:stop])
        positions = torch.arange(int(length))
        positions = positions[positions // cp_kv_cache_interleave_size % cp_world == cp_rank]
        future = positions > torch.arange(int(length) - len(scores), int(length))[:, None]
        best = scores.masked_fill(future, -torch.inf).topk(min(topk, int(own)))
        found = slice(start, stop), 0, slice(best.values.shape[1])
        chosen[found], values[found] = best.indices.masked_fill(best.values.isneginf(), -1), best.values
    return chosen, values


@operator(EXTENSION, on_cache=True)
def npu_kv_quant_sparse_flash_attention_vllm(*, query, key, value, block_table, tile_size, rope_head_dim, **options):
    """A token's row is its int8 latent, its RoPE part in bfloat16, and a float32 scale for each tile of the latent."""
    rank = query.shape[-1] - rope_head_dim
    table, rows = _used_blocks(block_table, key)
    latent, rope, scales = (part.contiguous() for part in rows.tensor_split([rank, rank + 2 * rope_head_dim], -1))
    latent = latent * scales.view(torch.float32).repeat_interleave(tile_size, -1)
    parts = {"query": query[..., :rank], "key": latent, "value": latent, "query_rope": query[..., rank:]}
    rope = rope.view(torch.bfloat16) if rope_head_dim else None
    return npu_sparse_flash_attention(**parts, key_rope=rope, block_table=table, **options)
