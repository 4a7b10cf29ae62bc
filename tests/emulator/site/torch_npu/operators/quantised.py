"""Attention over an int8 cache: C8 for GQA and FA-quant for MLA. Such a cache is [block, head, dim / 32, token, 32]."""

import torch

from torch_npu import held
from torch_npu.operators.tables import TORCH_NPU, operator

_plain = TORCH_NPU["npu_fused_infer_attention_score"].__wrapped__
_plain_v2 = TORCH_NPU["npu_fused_infer_attention_score_v2"].__wrapped__


def _own_blocks(block_table, lengths, block_size, *caches):
    """Copies of just these sequences' blocks as [block, token, head, dim], and the table that goes with them."""
    blocks = block_table[: len(lengths), : max(1, -(-int(max(lengths)) // block_size))].long()
    copies = (held.read(cache, (blocks.flatten(),)).permute(0, 3, 1, 2, 4).flatten(3).float() for cache in caches)
    return torch.arange(blocks.numel()).view_as(blocks), *copies


@operator(TORCH_NPU, on_cache=True)
def npu_fused_infer_attention_score(query, key, value, *, key_antiquant_scale=None, **options):
    if key_antiquant_scale is None:
        assert key.dtype != torch.int8, "an int8 cache needs its scales"
        return _plain(query, key, value, **options)
    modes = [options.pop(name) for name in ("key_antiquant_mode", "value_antiquant_mode", "inner_precise")]
    assert modes == [0, 0, 1] and options["input_layout"] == "BNSD" and key.dtype == value.dtype == torch.int8
    paging = (options[name] for name in ("block_table", "actual_seq_lengths_kv", "block_size"))
    options["block_table"], key, value = _own_blocks(*paging, key, value)
    key, value = key * key_antiquant_scale[:, 0], value * options.pop("value_antiquant_scale")[:, 0]
    output, log_sums = _plain(query, key, value, **options)
    return output.view_as(query), log_sums


@operator(TORCH_NPU, on_cache=True)
def npu_fused_infer_attention_score_v2(query, key, value, *, dequant_scale_key=None, **options):
    """The scales apply to the sum of both products, so the prolog has divided the query's RoPE part by them."""
    if dequant_scale_key is None:
        assert key.dtype != torch.int8, "an int8 cache needs its scales"
        return _plain_v2(query, key, value, **options)
    assert [options.pop(f"{part}_quant_mode") for part in ("query", "key", "value")] == [3, 0, 0]
    assert query.dtype == key.dtype == torch.int8
    paging = (options[name] for name in ("block_table", "actual_seq_kvlen", "block_size"))
    options["block_table"], key, value, options["key_rope"] = _own_blocks(*paging, key, value, options["key_rope"])
    scale, rope = options.pop("dequant_scale_query")[..., None] * dequant_scale_key, options.pop("query_rope")
    value = value * options.pop("dequant_scale_value")
    output, log_sums = _plain_v2(query * scale, key, value, query_rope=rope * scale, **options)
    return output.to(rope.dtype), log_sums
