"""Qwen4Exp's operators. An indexer scores groups of tokens, and attention reads the best and the group that is open.

Sums are in float64, so that a token's rounded result does not depend on its batch.
"""

import torch
from torch.nn import functional

from torch_npu import absent
from torch_npu.operators.block_sparse import _requests
from torch_npu.operators.cache import gather
from torch_npu.operators.tables import operator

_PLAN_SIZE = 1024
_TORCH_OPS = {}  # torch.ops.cann_ops_transformer
_ATTENTION = {}  # MiniMax M3 reaches an operator of the same name through another module.


def _plan(*args, **kwargs):
    """It divides the work among an NPU's cores."""
    return torch.zeros(_PLAN_SIZE).int().npu()


@operator(_TORCH_OPS)
def text_gated_residual(x, down, up, *, w_gate, channels, gamma, eps, need_backward):
    """A block's input, mixed from the residual streams, and the share of its output that each stream will take."""
    streams = x.double().unflatten(-1, (channels, -1))
    normed = (streams * torch.rsqrt(streams.square().mean(-1, keepdim=True) + eps)).flatten(-2) * (1 + gamma)
    gates = (functional.silu(normed @ down.double().T / channels) @ up.double().T).sigmoid()
    mixed = (gates * normed).unflatten(-1, (channels, -1)).mean(-2)
    return mixed.to(x.dtype), None if w_gate is None else (2 * (normed @ w_gate.double().T / channels).sigmoid()).to(x)


@operator(_TORCH_OPS, on_cache=True)
def lightning_indexer(
    query, key, weights, topk, *, block_table, metadata, return_value, cu_seqlens_q, seqused_k, layout_q, layout_k,
    mask_mode, cmp_ratio, cmp_residual_k, key_scale=None,
):  # fmt: skip
    """The best of the complete groups that each token can see, and then -1."""
    assert (layout_q, layout_k, mask_mode, return_value) == ("TND", "PA_BBND", 3, 0)
    chosen = torch.full((len(query), 1, topk), -1, dtype=torch.int32)
    for rows, positions, length, blocks in _requests(cu_seqlens_q, seqused_k * cmp_ratio + cmp_residual_k, block_table):
        keys = gather(key, blocks, 0, length // cmp_ratio)[:, 0].double()
        if key_scale is not None:
            keys *= gather(key_scale, blocks, 0, len(keys))
        scores = ((query[rows].double() @ keys.T).relu() * weights[rows, :, None]).sum(1)
        scores.masked_fill_(torch.arange(len(keys)) >= (positions + 1) // cmp_ratio, -torch.inf)
        best = scores.sort(descending=True, stable=True)
        chosen[rows, 0, : len(keys)] = best.indices.masked_fill(best.values.isneginf(), -1)[:, :topk]
    return chosen, None


@operator(_TORCH_OPS, on_cache=True)
def quant_lightning_indexer(query, key, weights, query_scale, key_scale, topk, *, quant_mode, max_seqlen_q, **options):
    assert quant_mode == 2  # int8
    return lightning_indexer(query, key, weights.double() * query_scale, topk, key_scale=key_scale, **options)


def union_sparse_gen(chosen, counts, **shapes_and_lengths):
    """CANN merges several tokens' groups, and a mask gives each its own back. Only attention reads either result."""
    return chosen, counts, chosen


@operator(_ATTENTION, on_cache=True)
def generic_block_sparse_attention(
    query, key, value, chosen, counts, block_shape, *, metadata, attn_mask, q_dequant_scale, k_dequant_scale,
    v_dequant_scale, p_quant_scale, cu_seqlens_q, cu_seqlens_kv, seqused_q, seqused_kv, block_table, layout_q,
    layout_kv, layout_sparse_pattern, softmax_scale, mask_mode, quant_mode, dst_type_max, softmax_precision, win_left,
    win_right, return_softmax_lse, residual_block_mode, is_consistent_topk, attention_out_dtype,
):  # fmt: skip
    assert (mask_mode, residual_block_mode) == ((1, 1) if attn_mask is None else (3, 0))
    assert layout_q == "TND" and quant_mode in (0, 7) and not return_softmax_lse
    if layout_kv == "PA_BNBD":
        key, value = key.transpose(1, 2), value.transpose(1, 2)
    output, size = torch.zeros(query.shape, dtype=attention_out_dtype or query.dtype), block_shape[1]
    chosen = chosen.masked_fill(torch.arange(chosen.shape[-1]) >= counts[..., None], -1)
    for rows, positions, length, blocks in _requests(cu_seqlens_q, seqused_kv, block_table):
        queries, keys, values = (
            x.double() for x in (query[rows], *(gather(cache, blocks, 0, length) for cache in (key, value)))
        )
        if quant_mode:
            queries *= q_dequant_scale[rows].view(*queries.shape[:2], 1)
            keys *= gather(k_dequant_scale.mT, blocks, 0, length)[..., None]
            values *= v_dequant_scale
        tokens = torch.arange(length)
        is_read = (chosen[:, rows, :, None] == tokens // size).any(2) | (tokens // size == (positions + 1) // size)
        scores = torch.einsum("qhgd,khd->hgqk", queries.unflatten(1, (len(chosen), -1)), keys) * softmax_scale
        shares = scores.masked_fill_(~(is_read & (tokens <= positions))[:, None], -torch.inf).softmax(-1)
        output[rows] = torch.einsum("hgqk,khd->qhgd", shares.nan_to_num(), values).flatten(1, 2)
    return output, None


_TORCH_OPS |= dict.fromkeys(("lightning_indexer_metadata", "quant_lightning_indexer_metadata"), _plan)
_ATTENTION["generic_block_sparse_attention_metadata"] = _plan
for _name, _function in _TORCH_OPS.items():
    setattr(torch.ops.cann_ops_transformer, _name, _function)
for _name, _function in _ATTENTION.items():
    absent.WORKING[f"cann_ops_transformer.ops.attention.generic_block_sparse_attention.{_name}"] = _function
absent.WORKING["cann_ops_nn.union_sparse_gen"] = union_sparse_gen
