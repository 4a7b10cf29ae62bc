"""Full, windowed and sparse attention. Sums are in float64, so that a rounded result does not depend on its batch."""

import itertools

import torch
from torch.nn import functional

from torch_npu import absent
from torch_npu.operators import sorting, sparse_prolog, unchecked  # noqa: F401 (importing enters them)
from torch_npu.operators.cache import gather
from torch_npu.operators.tables import EXTENSION, TORCH_NPU, operator


def _token_major(cache, heads, block_size):
    if cache.dim() == 3:
        return cache.unflatten(2, (heads, -1))
    if cache.dim() == 5:  # NZ
        return cache.permute(0, 3, 1, 2, 4)
    return cache if cache.shape[1:3] == (block_size, heads) else cache.transpose(1, 2)


def _attend(query, key, value, scale, causal, window, hidden=None):
    """One sequence, as [token, head, dim]. The queries are the last of its tokens. `hidden` is [query, key]."""
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * scale
    if causal:
        back = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
        scores.masked_fill_((back < 0) | (back > window), -torch.inf)
    if hidden is not None:
        scores.masked_fill_(hidden[: len(query), : len(key)].bool(), -torch.inf)
    log_sums = scores.logsumexp(-1, keepdim=True)
    blind = log_sums.isneginf()  # A query that sees no key gets zeros, and +inf.
    shares = scores.softmax(-1).masked_fill(blind, 0)
    return torch.einsum("hqk,khd->qhd", shares, value), log_sums.masked_fill(blind, torch.inf).transpose(0, 1)


@operator(TORCH_NPU, on_cache=True)
def npu_fused_infer_attention_score(
    query, key, value, *, num_heads, num_key_value_heads, scale, input_layout, actual_seq_lengths_kv,
    actual_seq_lengths=None, block_table=None, block_size=0, query_rope=None, key_rope=None, atten_mask=None,
    sparse_mode=0, pre_tokens=2**31 - 1, next_tokens=0, softmax_lse_flag=False, antiquant_mode=0, antiquant_scale=None,
):  # fmt: skip
    assert sparse_mode in (0, 3, 4)
    assert antiquant_scale is None and (sparse_mode != 4 or next_tokens == 0)
    if query_rope is not None:
        query = torch.cat((query, query_rope), -1)
    given, _, wanted = input_layout.partition("_")
    if given != "TND":  # Every sequence has the same number of tokens.
        query = query.transpose(1, 2) if given == "BNSD" else query
        batch = query.shape[:2]
        query = query.reshape(batch.numel(), num_heads, -1)
        actual_seq_lengths = range(batch[1], len(query) + 1, batch[1])

    def rows(tensor, sequence):
        length = int(actual_seq_lengths_kv[sequence])
        if block_table is None:
            return tensor[int(actual_seq_lengths_kv[sequence - 1]) if sequence else 0 : length]
        cache = _token_major(tensor, num_key_value_heads, block_size)
        return gather(cache, block_table[sequence], 0, length).flatten(2)

    output = query.new_zeros(len(query), num_heads, rows(value, 0).shape[-1])
    log_sums, start = torch.full((len(query), num_heads, 1), torch.inf), 0
    for sequence, stop in enumerate(map(int, actual_seq_lengths)):
        keys = torch.cat([rows(part, sequence) for part in (key, key_rope) if part is not None], -1)
        if len(keys) and stop > start:
            window = pre_tokens if sparse_mode == 4 else len(keys)
            hidden = atten_mask[sequence].flatten(0, -2) if sparse_mode == 0 and atten_mask is not None else None
            attended = _attend(query[start:stop], keys, rows(value, sequence), scale, sparse_mode != 0, window, hidden)
            output[start:stop], log_sums[start:stop] = attended
        start = stop
    if given != "TND":
        output, log_sums = output.unflatten(0, batch), log_sums.unflatten(0, batch).transpose(1, 2)
    axes = "TND" if given == "TND" else "BSND"
    return output.permute(*map(axes.index, wanted or given)).contiguous(), log_sums.contiguous()


@operator(TORCH_NPU, on_cache=True)
def npu_fused_infer_attention_score_v2(
    query, key, value, *, num_query_heads, softmax_scale, actual_seq_kvlen, actual_seq_qlen=None,
    return_softmax_lse=False, **options,
):  # fmt: skip
    lengths = {"actual_seq_lengths": actual_seq_qlen, "actual_seq_lengths_kv": actual_seq_kvlen}
    return npu_fused_infer_attention_score(
        query, key, value, num_heads=num_query_heads, scale=softmax_scale, **lengths, **options
    )


TORCH_NPU["_npu_paged_attention"] = absent.placeholder("torch_npu._npu_paged_attention")  # Only compared with.
for _version in ("", "_v2"):
    TORCH_NPU[f"_npu_fused_infer_attention_score{_version}_get_max_workspace"] = lambda *args, **kwargs: torch.empty(1)


@operator(TORCH_NPU, on_cache=True)
def npu_attention_update(log_sums, outputs, update_type):
    log_sums = torch.stack(list(log_sums)).nan_to_num(posinf=-torch.inf, neginf=-torch.inf)  # No keys gives +inf.
    return (log_sums.softmax(0)[..., None] * torch.stack(list(outputs))).sum(0), log_sums.logsumexp(0)


def indexer_scores(query, keys, weights):
    """As [query, key]. The real indexer has ReLU, which would make ties."""
    return (functional.softplus(query.double() @ keys.double().T) * weights[..., None]).sum(1)


def _sequences(query_ends, key_lengths, block_table):
    starts = [0, *query_ends.tolist()]
    spans = zip(itertools.pairwise(starts), key_lengths.tolist(), block_table, strict=False)
    return [(slice(*span), length, blocks) for span, length, blocks in spans if length and span[0] < span[1]]


@operator(TORCH_NPU, EXTENSION, on_cache=True)
def npu_lightning_indexer(
    *, query, key, weights, actual_seq_lengths_query, actual_seq_lengths_key, block_table, sparse_count, **layout
):
    """It picks fewer tokens than the real one, so that short prompts depend on the indexer's cache too."""
    chosen = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    for rows, length, blocks in _sequences(actual_seq_lengths_query, actual_seq_lengths_key, block_table):
        scores = indexer_scores(query[rows], gather(key, blocks, 0, length)[:, 0], weights[rows])
        future = torch.arange(length) > torch.arange(length - len(scores), length)[:, None]
        best = scores.masked_fill(future, -torch.inf).topk(min(sparse_count, length, 64))
        chosen[rows, 0, : best.indices.shape[1]] = best.indices.masked_fill(best.values.isneginf(), -1).int()
    return chosen, None


@operator(EXTENSION, on_cache=True)
def npu_sparse_flash_attention(
    *, query, key, value, query_rope, key_rope, sparse_indices, scale_value, block_table, actual_seq_lengths_query,
    actual_seq_lengths_kv, **layout,
):  # fmt: skip
    """Also returns the softmax's maximum and sum, as [KV head, token, head]. Where no token is chosen, the sum is 0."""
    output = torch.zeros_like(query, memory_format=torch.contiguous_format)
    maxima, sums = torch.full((1, *query.shape[:2]), torch.finfo().min), torch.zeros(1, *query.shape[:2])
    for rows, length, blocks in _sequences(actual_seq_lengths_query, actual_seq_lengths_kv, block_table):
        chosen = sparse_indices[rows, 0, :64].long()
        latent = gather(key, blocks, 0, length)[chosen, 0].double()
        scores = query[rows].double() @ latent.mT
        if key_rope is not None:
            scores += query_rope[rows].double() @ gather(key_rope, blocks, 0, length)[chosen, 0].double().mT
        scores *= scale_value
        scores.masked_fill_(chosen[:, None] < 0, -torch.inf)
        maxima[0, rows] = scores.amax(-1).clamp(min=torch.finfo().min)
        shares = (scores - maxima[0, rows, :, None]).exp()
        sums[0, rows] = shares.sum(-1)
        output[rows] = shares @ latent / sums[0, rows, :, None].clamp(min=1)
    return output, maxima, sums


from torch_npu.operators import attention_forms  # noqa: E402, F401 (it builds on the operators above)
