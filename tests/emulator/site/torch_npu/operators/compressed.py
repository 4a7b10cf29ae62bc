"""DeepSeek V4's and V4.1's attention: a window of recent tokens, beside rows that each stand for several tokens.

Sums are in float64, so that a token's rounded result does not depend on its batch.
"""

import itertools

import numpy as np
import torch

from torch_npu import absent, held
from torch_npu.operators.cache import gather
from torch_npu.operators.sparse_int8 import best_of_this_rank
from torch_npu.operators.tables import EXTENSION, KERNELS, TORCH_NPU, operator
from torch_npu.triton_ascend import _tensor

_PLAN_SIZE = 1024


def _rotated(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def _normed(x, epsilon):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)


def _requests(query_starts, *columns):
    """For each request with tokens in this step: its rows of the batch, and its entry in each column."""
    spans = zip(itertools.pairwise(query_starts.tolist()), *columns, strict=False)
    return [(slice(*span), *entries) for span, *entries in spans if span[0] < span[1]]


def _positions(rows, length):
    return torch.arange(length - (rows.stop - rows.start), length)


@operator(EXTENSION)
def inplace_partial_rotary_mul(x, cos, sin, *, rotary_mode, partial_slice, negate_sin=False):
    assert rotary_mode == "interleave"
    part = x[..., slice(*partial_slice)]
    part.copy_(_rotated(part.double(), cos, -sin if negate_sin else sin))


@operator(TORCH_NPU)
def npu_rotary_mul(x, cos, sin, *, rotary_mode):
    assert rotary_mode == "interleave"
    return _rotated(x.double(), cos, sin).to(x.dtype)


@operator(KERNELS)
def triton_q_rms(query, epsilon):
    return _normed(query.double(), epsilon).to(query.dtype)


absent.REPLACED["vllm_ascend.ops.triton.rms_norm"] = KERNELS  # The interpreter cannot compute in bfloat16.


@operator(EXTENSION, on_cache=True)
def npu_scatter_nd_update_sk(cache, indices, updates):
    assert updates.dtype == cache.dtype
    used = (indices >= 0).all(-1)
    held.write(cache, indices[used].long().unbind(-1), updates[used].view(-1, *cache.shape[indices.shape[1] :]))


EXTENSION["npu_scatter_nd_update_v2"] = EXTENSION["npu_scatter_nd_update_sk"]


def _grouped_product(x, weight, *, bias=None, scale=None, perm_x2=(0, 1, 2), batch_split_factor=1, **orders):
    assert bias is None and scale is None and tuple(perm_x2) == (0, 1, 2)
    return _plain_product(x.double(), weight.double(), **orders).to(x.dtype)


_plain_product = TORCH_NPU["npu_transpose_batchmatmul"]
TORCH_NPU["npu_transpose_batchmatmul"] = _grouped_product


@operator(EXTENSION)
def compressor_metadata(cos, sin, query_starts, start_pos, block_table, block_size, slot_format, ratio, size, requests):
    """For each group of tokens that this step completes: RoPE's factors at its first token, and its block and row."""
    assert slot_format == 2, "flat slots are for an A5"
    groups, slots = torch.zeros(size, dtype=torch.long), torch.full((size, 2), -1, dtype=torch.int32)
    filled = 0
    for rows, start, blocks in _requests(query_starts[: requests + 1], start_pos.tolist(), block_table):
        new = torch.arange(start // ratio, (start + rows.stop - rows.start) // ratio)
        groups[filled : filled + len(new)] = new
        slots[filled : filled + len(new)] = torch.stack((blocks[new // block_size], new % block_size), 1)
        filled += len(new)
    slots[slots[:, 0] == 0] = -1  # The null block.
    return cos[groups * ratio, None, None], sin[groups * ratio, None, None], slots


def _compressor_metadata_out(*arguments):
    *inputs, requests = arguments[:-3]
    results = EXTENSION["compressor_metadata"](*inputs, len(arguments[-1]), requests)
    for output, result in zip(arguments[-3:], results, strict=True):
        output.copy_(result)


EXTENSION["compressor_metadata_out"] = _compressor_metadata_out


def _pooled(states, ratio, overlaps):
    """One row for each whole group of states. With overlap, the first half of a state counts towards the next group."""
    values, scores = states[: len(states) // ratio * ratio].double().unflatten(0, (-1, ratio)).chunk(2, -1)
    if overlaps:
        halves = values.chunk(2, -1), scores.chunk(2, -1)
        values, scores = (torch.cat((early.roll(1, 0), late), 1) for early, late in halves)
        scores[0, :ratio] = -torch.inf
    return (values * scores.softmax(1)).sum(1)


@operator(EXTENSION, on_cache=True)
def compressor(
    x, wkv, wgate, state_cache, ape, norm_weight, sin, cos, *, state_block_table, cu_seqlens, seqused, start_pos,
    rope_head_dim, cmp_ratio, coff, norm_eps, rotary_mode, cache_mode,
):  # fmt: skip
    """Like the kernel, it stores every token's state by position, and reads earlier ones only to complete a group."""
    assert seqused is None and (rotary_mode, cache_mode) == (2, 1)
    block_size, pooled = state_cache.shape[1], [torch.empty(0, len(norm_weight), dtype=torch.double)]
    for rows, start, blocks in _requests(cu_seqlens, start_pos.tolist(), state_block_table):
        tokens, stop = x[rows].double(), start + rows.stop - rows.start
        positions = torch.arange(start, stop)
        states = torch.cat((tokens @ wkv.double().T, tokens @ wgate.double().T + ape[positions % cmp_ratio]), 1).float()
        if count := stop // cmp_ratio - start // cmp_ratio:
            earlier = gather(state_cache, blocks, max(0, start // cmp_ratio - (coff - 1)) * cmp_ratio, start)
            pooled.append(_pooled(torch.cat((earlier, states)), cmp_ratio, coff == 2)[-count:])
        ids = blocks[positions // block_size].long()
        held.write(state_cache, (ids[ids > 0], positions[ids > 0] % block_size), states[ids > 0])
    pooled = torch.cat(pooled)
    output = pooled.new_zeros(len(cos), len(norm_weight))
    output[: len(pooled)] = _normed(pooled, norm_eps) * norm_weight
    output[:, -rope_head_dim:] = _rotated(output[:, -rope_head_dim:], cos, sin)
    return output.to(x.dtype)


def _best_rows(query, key, weights, query_scale, key_scale, query_starts, lengths, block_table, count, ratio):
    """`lengths` counts tokens. A query sees the rows whose last token is not after it."""
    chosen = torch.full((len(query), 1, count), -1, dtype=torch.int32)
    for rows, length, blocks in _requests(query_starts, lengths.tolist(), block_table):
        keys, scales = (gather(cache, blocks, 0, length // ratio)[:, 0].double() for cache in (key, key_scale))
        products = (query[rows].double() @ keys.T).relu() * scales
        scores = (products * (weights[rows].double() * query_scale[rows])[..., None]).sum(1)
        future = torch.arange(len(keys)) >= (_positions(rows, length)[:, None] + 1) // ratio
        best, order = scores.masked_fill(future, -torch.inf).sort(descending=True, stable=True)
        chosen[rows, 0, : len(keys)] = order.masked_fill(best.isneginf(), -1)[:, :count].int()
    return chosen


@operator(EXTENSION, on_cache=True)
def npu_vllm_quant_lightning_indexer(
    *, query, key, weights, query_dequant_scale, key_dequant_scale, actual_seq_lengths_query, actual_seq_lengths_key,
    block_table, sparse_count, sparse_mode, cmp_ratio, **layout,
):  # fmt: skip
    assert sparse_mode == 3
    starts = torch.tensor([0, *actual_seq_lengths_query.tolist()])
    tensors = query, key, weights, query_dequant_scale, key_dequant_scale
    return _best_rows(*tensors, starts, actual_seq_lengths_key, block_table, sparse_count, cmp_ratio), None


@operator(EXTENSION, on_cache=True)
def npu_quant_lightning_indexer_v2(
    query, key, weights, query_dequant_scale, key_dequant_scale, topk, quant_mode, *, cu_seqlens_q, seqused_k,
    block_table, mask_mode, cmp_ratio, cmp_residual_k=None, enable_dcp=False, **layout,
):  # fmt: skip
    assert (quant_mode, mask_mode) == (2, 3)
    tensors = query, key, weights, query_dequant_scale, key_dequant_scale
    if enable_dcp:
        return best_of_this_rank(*tensors, topk, cu_seqlens_q, seqused_k, block_table, **layout)
    lengths = seqused_k * cmp_ratio + (0 if cmp_residual_k is None else cmp_residual_k)
    return _best_rows(*tensors, cu_seqlens_q, lengths, block_table, topk, cmp_ratio), None


@operator(EXTENSION, on_cache=True)
def npu_quant_lightning_indexer_v3(*arguments, candidate_mode, **options):
    assert candidate_mode == 3, "candidate blocks are not emulated"
    return *npu_quant_lightning_indexer_v2(*arguments, **options), None, None


def _over_slots(query, cache, slots, sinks, scale):
    """A DSpark draft names the slots that each token reads, followed by -1."""
    used, size = slots[:, 0].clamp(min=0), cache.shape[1]
    keys = held.read(cache, (used // size, used % size))[:, :, 0].double().masked_fill(slots.mT < 0, 0)
    scores = (query.double() @ keys.mT * scale).masked_fill(slots < 0, -torch.inf)
    shares = torch.cat((scores, sinks[:, None].expand(len(scores), -1, 1)), -1).softmax(-1)
    return (shares[..., :-1] @ keys).to(query.dtype)


@operator(EXTENSION, on_cache=True)
def npu_sparse_attn_sharedkv(
    query, *, ori_kv, ori_block_table, cu_seqlens_q, seqused_kv, sinks, softmax_scale, cmp_ratio, ori_mask_mode,
    ori_win_left, ori_win_right, layout_q, layout_kv, metadata, cmp_kv=None, cmp_block_table=None,
    cmp_sparse_indices=None, cmp_mask_mode=3, cu_seqlens_ori_kv=None, cu_seqlens_cmp_kv=None, ori_topk_length=None,
    ori_sparse_indices=None,
):  # fmt: skip
    """One softmax over the window, the compressed rows and each head's sink. A row is both key and value."""
    if ori_sparse_indices is not None:
        assert cmp_kv is None
        return _over_slots(query, ori_kv, ori_sparse_indices[: len(query)].long(), sinks, softmax_scale), None
    assert (ori_mask_mode, ori_win_right, layout_q) == (4, 0, "TND") and (cmp_kv is None or cmp_mask_mode == 3)
    output = torch.zeros_like(query)
    for rows, length, request in _requests(cu_seqlens_q, seqused_kv.tolist(), itertools.count()):
        if not length:  # A graph's padding.
            continue
        positions = _positions(rows, length)[:, None]
        reach = torch.full_like(positions, ori_win_left)
        if ori_topk_length is not None:  # A replayed window starts later.
            reach = reach.minimum(ori_topk_length[rows] - 1)
        first = max(0, int((positions - reach).min()))
        keys, back = gather(ori_kv, ori_block_table[request], first, length), positions - torch.arange(first, length)
        visible = (back >= 0) & (back <= reach)
        if cmp_kv is not None:
            groups = torch.arange(length // cmp_ratio)
            wanted = groups < (positions + 1) // cmp_ratio
            if cmp_sparse_indices is not None:
                wanted &= (cmp_sparse_indices[rows, 0, :, None] == groups).any(1)
            keys = torch.cat((keys, gather(cmp_kv, cmp_block_table[request], 0, len(groups))))
            visible = torch.cat((visible, wanted), 1)
        keys = keys[:, 0].double()
        scores = (query[rows].double() @ keys.T * softmax_scale).masked_fill(~visible[:, None], -torch.inf)
        shares = torch.cat((scores, sinks[:, None].expand(len(scores), -1, 1)), -1).softmax(-1)
        output[rows] = shares[..., :-1] @ keys
    return output, None


@operator(EXTENSION, on_cache=True)
def npu_sparse_flash_mla(
    query, *, seqused_ori_kv, seqused_cmp_kv, cmp_residual_kv, ori_sparse_indices, topk_value_mode, return_softmax_lse,
    **options,
):  # fmt: skip
    if (positions := ori_sparse_indices) is not None:  # Here they count a request's tokens, and not the cache's slots.
        size, tables = options["ori_kv"].shape[1], options["ori_block_table"]
        requests = torch.bucketize(torch.arange(len(positions)), options["cu_seqlens_q"][1:-1], right=True)
        slots = tables[requests[:, None, None], positions.clamp(min=0) // size] * size + positions % size
        options["ori_sparse_indices"] = slots.masked_fill(positions < 0, -1)
    return npu_sparse_attn_sharedkv(query, seqused_kv=seqused_ori_kv, **options)


# These divide the work among an NPU's cores.
for _name in ("sparse_attn_sharedkv", "sparse_flash_mla", "vllm_quant_lightning_indexer", "quant_lightning_indexer_v2"):
    EXTENSION[f"npu_{_name}_metadata"] = lambda *args, **kwargs: torch.zeros(_PLAN_SIZE, dtype=torch.int32).npu()


# What V4.1's indexer needs of triton-ascend, beside `sorting.py`.
absent.WORKING["triton.language.extra.cann.libdevice.nearbyint"] = lambda x: _tensor(np.rint(x.handle.data), x.dtype)
