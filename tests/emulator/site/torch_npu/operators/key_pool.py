"""GLM5-next's indexer, which keeps one key for each pool of tokens, and picks whole pools.

vllm-ascend's own Triton kernels carry an open pool between the ring and these operators, and write the keys.
"""

import itertools

import torch
from torch.nn import functional

from torch_npu import absent
from torch_npu.operators.cache import gather
from torch_npu.operators.tables import CANN, KERNELS, operator


@operator(CANN)
def key_pool(
    x, key_weight, gate_weight, ape, state, state_table, start_pos, *, norm_weight, norm_bias, cu_seqlens, cmp_ratio,
    norm_eps,
):  # fmt: skip
    """The keys of the pools that this step completes. `state` has a page for each pool, of tokens' keys and gates."""
    keys, gates = ((x.double() @ weight.double().T).to(x.dtype).float() for weight in (key_weight, gate_weight))
    rows = torch.cat((functional.layer_norm(keys, keys.shape[1:], norm_weight, norm_bias, norm_eps), gates), 1)
    pooled, filled = x.new_zeros(min(len(x), len(x) // cmp_ratio + len(start_pos)), len(key_weight)), 0
    for span, start, pages in zip(
        itertools.pairwise(cu_seqlens.tolist()), start_pos.tolist(), state_table, strict=True
    ):
        tokens = torch.cat((state[pages[start // cmp_ratio], : start % cmp_ratio], rows[slice(*span)]))
        count, rest = divmod(len(tokens), cmp_ratio)
        keys, gates = tokens[: count * cmp_ratio].double().unflatten(0, (count, cmp_ratio)).chunk(2, -1)
        pooled[filled : filled + count] = (keys * (gates + ape).softmax(1)).sum(1)
        filled += count
        if rest:
            state[pages[start // cmp_ratio + count], :rest] = tokens[-rest:]
    return pooled


@operator(CANN, on_cache=True)
def pool_key_indexer(
    query, keys, weights, tails, *, actual_seq_q, actual_seq_k, block_table, layout_q, layout_k, topk, pool_size,
    mask_mode, q_descale=None, k_descale=None, quant_mode=None,
):  # fmt: skip
    """The tokens of the best pools that end no later than each query. The caller adds those of the open pool."""
    assert (layout_q, layout_k, mask_mode) == ("TND", "PA_BBND", 3)
    assert (quant_mode == 2) == (keys.dtype == torch.int8)
    query = query.double() * q_descale[..., None] if quant_mode else query.double()
    chosen = torch.full((len(query), topk + pool_size - 1), -1, dtype=torch.int32)
    spans = itertools.pairwise([0, *actual_seq_q.tolist()])
    for (start, stop), pools, tail, blocks in zip(
        spans, actual_seq_k.tolist(), tails.tolist(), block_table, strict=True
    ):
        products = query[start:stop] @ gather(keys, blocks, 0, pools)[:, 0].double().T
        if quant_mode:
            products *= gather(k_descale, blocks, 0, pools)[:, 0]
        scores = (products.relu() * weights[start:stop, :, None]).sum(1)
        seen = pools * pool_size + tail + 1 - torch.arange(stop - start, 0, -1)
        future = torch.arange(pools) >= seen[:, None] // pool_size
        order = scores.masked_fill(future, -torch.inf).argsort(descending=True, stable=True)[:, : topk // pool_size]
        tokens = (order[..., None] * pool_size + torch.arange(pool_size)).masked_fill(
            future.gather(1, order)[..., None], -1
        )
        chosen[start:stop, : order.shape[1] * pool_size] = tokens.flatten(1)
    return chosen, None


def pack_keypool_indices(chosen, metadata, topk, pool_size, output):
    """vllm-ascend's own launches a program for each token."""
    return KERNELS["_with_open_pool"](chosen, metadata.positions, metadata.cum_query_lens, topk, pool_size, output)


@operator(KERNELS)
def _with_open_pool(chosen, positions, query_ends, topk, pool_size, output):
    """For each query: the tokens of as many pools as it can see, then those of the open pool, and then -1."""
    count, columns = int(query_ends[-1]), torch.arange(output.shape[1])
    seen = positions[:count, None] + 1
    pooled = seen - seen % pool_size
    recent = pooled + columns - pooled.clamp(max=topk)
    earlier = chosen[:count, columns.clamp(max=topk - 1)]
    output[:count] = torch.where(recent < pooled, earlier, recent.masked_fill(recent >= seen, -1))
    output[count : len(chosen)] = -1
    return output[: len(chosen), None, : topk + pool_size - 1]


absent.REPLACED["vllm_ascend.ops.triton.glm5_next_cann_keypool"] = {"pack_keypool_indices": pack_keypool_indices}
for _name in ("key_pool", "pool_key_indexer"):
    setattr(torch.ops.cann_ops_transformer, _name, CANN[_name])
