"""MiniMax M3's attention: an indexer scores blocks of tokens for each KV head, which then attends to the best.

Sums are in float64, so that a token's rounded result does not depend on its batch.
"""

import itertools

import torch

from torch_npu import absent
from torch_npu.operators.cache import gather, scatter
from torch_npu.operators.dense import npu_dynamic_quant
from torch_npu.operators.tables import CANN, KERNELS, operator

_PLAN_SIZE = 1024


def _requests(query_starts, lengths, block_table):
    """For each request with tokens on both sides: its rows of the batch, their positions, its length and its blocks."""
    spans = zip(itertools.pairwise(query_starts.tolist()), lengths.tolist(), block_table, strict=False)
    for (start, stop), length, blocks in spans:
        if length and start < stop:
            yield slice(start, stop), torch.arange(length - (stop - start), length)[:, None], length, blocks


def _normed_and_rotated(x, weight, cos_sin, epsilon):
    wide = x.double()
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon) * (1 + weight.double())).to(x.dtype)
    cos, sin = cos_sin[:, None].double().chunk(2, -1)
    a, b, rest = normed.tensor_split([cos.shape[-1], cos_sin.shape[-1]], -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin, rest), -1).to(x.dtype)


def _insert(cache, slots, rows, scale_cache):
    """An int8 cache has a scale for each token and head."""
    if scale_cache is not None:
        rows, scales = npu_dynamic_quant(rows)
        scatter(scale_cache, slots, scales)
    scatter(cache, slots, rows)


@operator(KERNELS, on_cache=True)
def minimax_qknorm_rope_cache(
    packed, cos_sin_cache, positions, q_weight, k_weight, index_q_weight, index_k_weight, key_cache, value_cache,
    index_cache, slots, index_slots, tokens, q_heads, kv_heads, index_heads, epsilon, *, index_packed, index_scale,
    k_scale, v_scale, has_prefill, **fp8_and_fp4,
):  # fmt: skip
    """Writes K, V and the indexer's key, and returns both queries."""
    assert index_packed is None and not any(fp8_and_fp4.values())
    q, k, v, index_q, index_k = packed.unflatten(1, (-1, len(q_weight))).split(
        [q_heads, kv_heads, kv_heads, index_heads, 1], 1
    )
    pairs = (q, q_weight), (k, k_weight), (index_q, index_q_weight), (index_k, index_k_weight)
    q, k, index_q, index_k = (_normed_and_rotated(*pair, cos_sin_cache[positions], epsilon) for pair in pairs)
    if v_scale is not None:
        v, k_scale = (v / v_scale).round().clamp(-127, 127), k_scale.mT
    _insert(key_cache, slots[:tokens], k[:tokens], k_scale)
    _insert(value_cache, slots[:tokens], v[:tokens], None)
    _insert(index_cache, index_slots[:tokens], index_k[:tokens], index_scale)
    return q.flatten(1), index_q.flatten(1)


absent.REPLACED["vllm_ascend.ops.triton.msa.minimax_qknorm_rope_cache"] = KERNELS


@operator(CANN, on_cache=True)
def msa_index_score_v2(
    query, key, start_loc, *, return_choice, topk, block_table, query_scale, key_scale, atten_mask, actual_seq_qlen,
    actual_seq_klen, layout_key, sparse_mode, init_blocks, local_blocks,
):  # fmt: skip
    """The best blocks as [head, token, topk], in rising order. A block scores as its best token does.

    With `return_choice` 2, also their scores.
    """
    assert layout_key == "BBND" and return_choice in (1, 2) and sparse_mode == (0 if atten_mask is None else 3)
    query = query.double() * (1 if query_scale is None else query_scale[..., None])
    block_size, shape = key.shape[1], (query.shape[1], len(query), topk)
    chosen, values = torch.full(shape, -1, dtype=torch.int32), torch.full(shape, -torch.inf)
    for rows, positions, length, blocks in _requests(actual_seq_qlen, actual_seq_klen, block_table):
        keys = gather(key, blocks, 0, length)[:, 0].double()
        if key_scale is not None:
            keys *= gather(key_scale.mT, blocks, 0, length)
        scores = query[rows].transpose(0, 1) @ keys.T
        if sparse_mode:
            scores.masked_fill_(torch.arange(length) > positions, -torch.inf)
        scores = torch.stack([block.amax(-1) for block in scores.split(block_size, -1)], -1).float()
        ids, own = torch.arange(scores.shape[-1]), positions // block_size
        scores.masked_fill_((ids <= own) & ((ids < init_blocks) | (ids > own - local_blocks)), torch.inf)
        best = scores.argsort(descending=True, stable=True)[..., :topk].sort().values
        best_scores, found = scores.gather(-1, best), (slice(None), rows, slice(best.shape[-1]))
        chosen[found], values[found] = best.masked_fill(best_scores.isneginf(), -1), best_scores
    return chosen, values if return_choice == 2 else (chosen >= 0).sum(-1, dtype=torch.int32)


@operator(CANN, on_cache=True)
def msa_index_score(*arguments, return_choice, **options):
    return msa_index_score_v2(*arguments, return_choice=return_choice, query_scale=None, key_scale=None, **options)


@operator(CANN, on_cache=True)
def generic_block_sparse_attention(
    query, key, value, chosen, counts, block_shape, *, metadata, cu_seqlens_q, seqused_kv, block_table, layout_q,
    layout_kv, softmax_scale, mask_mode, quant_mode, softmax_precision, return_softmax_lse, q_dequant_scale=None,
    k_dequant_scale=None, v_dequant_scale=None, p_quant_scale=None, attention_out_dtype=None,
):  # fmt: skip
    assert (layout_q, layout_kv, mask_mode) == ("TND", "PA_BBND", 1) and quant_mode in (0, 7)
    output = torch.zeros(query.shape, dtype=attention_out_dtype or query.dtype)
    chosen = chosen.masked_fill(torch.arange(chosen.shape[-1]) >= counts[..., None], -1)
    for rows, positions, length, blocks in _requests(cu_seqlens_q, seqused_kv, block_table):
        queries, keys, values = (
            x.double() for x in (query[rows], *(gather(c, blocks, 0, length) for c in (key, value)))
        )
        if quant_mode:
            queries *= q_dequant_scale[rows, :, None]
            keys *= gather(k_dequant_scale.flatten(2).mT, blocks, 0, length)[..., None]
            values *= v_dequant_scale
        tokens = torch.arange(length)
        is_chosen = (chosen[:, rows, :, None] == torch.arange(len(blocks))).any(2)[..., tokens // block_shape[1]]
        scores = torch.einsum("qhgd,khd->hgqk", queries.unflatten(1, (len(chosen), -1)), keys) * softmax_scale
        shares = scores.masked_fill_(~(is_chosen & (tokens <= positions))[:, None], -torch.inf).softmax(-1)
        output[rows] = torch.einsum("hgqk,khd->qhgd", shares, values).flatten(1, 2)
    return output, None


# It divides the work among an NPU's cores.
CANN["generic_block_sparse_attention_metadata"] = lambda *args, **kwargs: torch.zeros(_PLAN_SIZE).int().npu()
