"""Qwen4Exp's Triton kernels that run a program for each token, which is too slow in the interpreter.

Those that decode from the n-gram convolution's state, and that hash the n-grams, are the real ones.
"""

import ctypes
import itertools
from collections import defaultdict

import torch
from torch.nn import functional

from torch_npu import absent, held
from torch_npu.operators.cache import scatter
from torch_npu.operators.dense import npu_dynamic_quant
from torch_npu.operators.tables import operator

_PAGE = 128
_KERNELS = {
    # These fuse what `qsa_compress_groups_with_ratio`, the norm and a store do one by one.
    "try_qsa_compress_groups_norm_rope_store": lambda *args, **kwargs: False,
    "can_fuse_qsa_compress_norm_store": lambda *args: False,
}


def _normed(x, weight, epsilon):
    wide = x.double()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon) * weight).to(x.dtype)


def _rotated(x, cos_sin, height, width):
    """`cos_sin` is [token, factor], or has three axes before that, which the pairs of channels take in turn."""
    if cos_sin.dim() == 3:
        pairs = torch.arange(cos_sin.shape[-1] // 2)
        axes = pairs % 3 * (pairs < 3 * torch.tensor([0, height, width])[pairs % 3])
        cos_sin = cos_sin.gather(0, axes.repeat(2).expand(1, len(x), -1))[0]
    cos, sin = cos_sin[:, None].double().chunk(2, -1)
    a, b, rest = x.tensor_split([cos.shape[-1], cos_sin.shape[-1]], -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin, rest), -1).to(x.dtype)


@operator(_KERNELS)
def combine_final(streams, output, shares, count):
    """Each residual stream takes its share of a block's output."""
    output = functional.pad(output.double(), (0, 0, 0, len(streams) - len(output)))[:, None]
    return (streams.unflatten(1, (count, -1)) + output * shares[..., None]).flatten(1).to(streams.dtype)


@operator(_KERNELS)
def fused_gdn_prepare(qkvz, ba, qkv_width, num_v_heads, head_v_dim, core_attn_out=None):
    qkv, z, b, a = (part.contiguous() for part in (*qkvz.tensor_split([qkv_width], 1), *ba.chunk(2, 1)))
    z = z.unflatten(1, (num_v_heads, head_v_dim))
    return qkv, z, b, a, torch.zeros_like(z) if core_attn_out is None else core_attn_out.zero_()


@operator(_KERNELS)
def shared_expert_gate_add(shared, gate, routed, routed_row_offset=None):
    routed = functional.pad(routed.double(), (0, 0, 0, len(shared)))[routed_row_offset or 0 :][: len(shared)]
    return (shared * gate.double().sigmoid() + routed).to(shared.dtype)


@operator(_KERNELS)
def lookup(addresses, ids, output, start, end, chunk, *, global_rows):
    """Rows of the n-gram table in host memory, and zeros for those of other ranks."""
    assert len(addresses) == 1 and not global_rows
    memory = (ctypes.c_char * ((end - start) * output.shape[-1] * output.itemsize)).from_address(int(addresses[0]))
    table = torch.frombuffer(memory, dtype=output.dtype).view(end - start, -1)
    output[:] = table[(ids - start).clamp(0, len(table) - 1)] * ((start <= ids) & (ids < end))[..., None]


@operator(_KERNELS)
def _ple_gate_kernel(key, value, streams, key_weight, query_weight, conv_weight, gated, to_convolve, *sizes, **shapes):
    def normed(x, weight):
        return _normed(x.double().view(len(x), -1, size), 1 + weight.double().view(-1, size), epsilon)

    size, epsilon = value.shape[1], sizes[-1]
    match = (normed(key, key_weight) * normed(streams, query_weight)).sum(-1, keepdim=True) / size**0.5
    gated[:] = ((match.abs().clamp(min=1e-6).sqrt() * match.sign()).sigmoid() * value[:, None]).flatten(1)
    to_convolve[:] = normed(gated, conv_weight).flatten(1)


@operator(_KERNELS, on_cache=True)
def ple_conv_prefill(
    inputs, residual, conv_state, conv_weights, state_indices, outer_residual, *, dilation, query_start_loc,
    has_initial_states, token_indices,
):  # fmt: skip
    kept = (conv_weights.shape[1] - 1) * dilation
    rows = torch.arange(len(inputs)) if token_indices is None else token_indices.long()
    output = inputs.new_zeros(len(rows), inputs.shape[1])
    for sequence, (start, stop) in enumerate(itertools.pairwise(query_start_loc.tolist())):
        if stop > start and (slot := int(state_indices[sequence])):
            state = held.read(conv_state, (slot, slice(kept)))
            state = state if has_initial_states[sequence] else torch.zeros_like(state)
            history = torch.cat((state, inputs[rows[start:stop]]))
            taps = history.double().unfold(0, kept + 1, 1)[..., ::dilation]
            output[start:stop] = functional.silu((taps * conv_weights).sum(-1))
            held.write(conv_state, (slot, slice(kept)), history[-kept:])
    residual[rows] = output if outer_residual is None else output + residual[rows] + outer_residual[rows]


@operator(_KERNELS)
def _triton_split_qkv_rmsnorm_mrope(
    *, qkv, q_weight, k_weight, cos_sin, num_q_heads, num_kv_heads, head_size, eps, mrope_section, is_interleaved,
    rope_dim, q_bias, k_bias, has_gate, positions, weight_offset, gate_output=None,
):  # fmt: skip
    assert is_interleaved and has_gate and q_bias is k_bias is None
    gated, k, v = qkv.unflatten(1, (-1, head_size)).split([2 * num_q_heads, num_kv_heads, num_kv_heads], 1)
    cos_sin = cos_sin if positions is None else cos_sin[positions]
    q, k = (
        _rotated(_normed(x, weight_offset + weight.double(), eps), cos_sin, *mrope_section[1:])
        for x, weight in ((gated[:, ::2], q_weight), (k, k_weight))
    )
    q, k, v, gate = (x.flatten(1).contiguous() for x in (q, k, v, gated[:, 1::2]))
    return q, k, v, gate if gate_output is None else gate_output.copy_(gate)


@operator(_KERNELS)
def _qsa_rmsnorm_mrope_kernel(x, weight, cos_sin, output, *strides, positions_ptr, **sizes):
    if positions_ptr is not None:
        cos_sin = cos_sin[positions_ptr.clamp(0, len(cos_sin) - 1)]
    normed = _normed(x, 1 + weight.double(), sizes["EPS"])
    output[:] = _rotated(normed, cos_sin, sizes["MROPE_SECTION_H"], sizes["MROPE_SECTION_W"])


@operator(_KERNELS, on_cache=True)
def qsa_compress_groups_with_ratio(
    keys, rope_positions, ring, ring_table, requests, starts, positions, slots, ratio, ring_positions
):
    """For each token that completes a group: the mean of the group's keys, and its first token's RoPE positions.

    The group's tokens from before this step are in the request's ring.
    """
    rows = (slots[: len(keys)] >= 0).nonzero()
    requests, back = requests[rows].long(), torch.arange(1 - ratio, 1)
    in_ring = ring_table[requests, 0].long(), (positions[rows] + back) % ring.shape[1]
    is_new = (rows + back >= starts[requests])[..., None, None]
    group, places = (
        torch.where(is_new, new[(rows + back).clamp(min=0)], held.read(old, in_ring))
        for new, old in ((keys, ring), (rope_positions, ring_positions))
    )
    means, firsts = torch.zeros(keys.shape, dtype=keys.dtype), torch.zeros(len(keys), 3, dtype=torch.int64)
    means[rows[:, 0]], firsts[rows[:, 0]] = group.double().mean(1).to(keys.dtype), places[:, 0, 0]
    return means, firsts


@operator(_KERNELS, on_cache=True)
def qsa_store_cache_rows(cache, slots, rows, *, is_hnd=False):
    count = min(len(slots), len(rows))
    if (slots[:count] >= 0).any():
        scatter(cache.transpose(1, 2) if is_hnd else cache, slots[:count], rows[:count])


@operator(_KERNELS, on_cache=True)
def qsa_store_key_position_rows(ring, ring_positions, slots, keys, positions):
    qsa_store_cache_rows(ring, slots, keys)
    qsa_store_cache_rows(ring_positions, slots, positions)


@operator(_KERNELS, on_cache=True)
def store_qsa_c8_rows(cache, slots, keys):
    """A page has its rows' int8 values, and then a float16 scale for each."""
    pages, rows, size = cache.flatten(1), cache.shape[1], keys.shape[-1]
    codes, scales = npu_dynamic_quant(keys)
    qsa_store_cache_rows(pages[:, : rows * size].unflatten(1, (rows, size)), slots, codes)
    qsa_store_cache_rows(pages[:, rows * size :].view(torch.float16)[:, :rows, None], slots, scales)


@operator(_KERNELS, on_cache=True)
def store_qsa_c8_kv_rows(key_cache, value_cache, key_scales, slots, keys, values, value_scales):
    is_hnd, (keys, scales) = key_cache.shape[1] != _PAGE, npu_dynamic_quant(keys)
    qsa_store_cache_rows(key_cache, slots, keys, is_hnd=is_hnd)
    qsa_store_cache_rows(value_cache, slots, (values / value_scales).round().clamp(-128, 127), is_hnd=is_hnd)
    qsa_store_cache_rows(key_scales, slots, scales, is_hnd=True)


@operator(_KERNELS)
def quantize_qsa_query(query):
    return npu_dynamic_quant(query)


@operator(_KERNELS)
def prepare_qli_query(query):
    codes, scales = npu_dynamic_quant(query)
    return codes, scales.half(), torch.full_like(scales, query.shape[-1] ** -0.5).half()


@operator(_KERNELS, on_cache=True)
def pack_qsa_group_indices_npu(
    chosen, positions, lengths, requests, ratio, budget, out, *, key=None, value=None, key_cache=None, value_cache=None,
    slot_mapping=None, source_row_map=None,
):  # fmt: skip
    """For each token its chosen groups, and then the tokens of the open group. It may also store K and V."""
    assert source_row_map is None
    seen = torch.minimum(positions + 1, lengths[requests.long()])[:, None].clamp(min=0)
    groups = chosen.masked_fill(torch.arange(budget // ratio) >= seen // ratio, -1)
    recent = seen - seen % ratio + torch.arange(ratio - 1)
    out[:] = torch.cat((groups, recent.masked_fill(recent >= seen, -1)), 1)
    if key is not None:
        qsa_store_cache_rows(key_cache, slot_mapping, key)
        qsa_store_cache_rows(value_cache, slot_mapping, value)
    return out


# A kernel is indexed by its grid, and then called.
for _name in ("_ple_gate_kernel", "_qsa_rmsnorm_mrope_kernel"):
    _KERNELS[_name] = defaultdict(lambda run=_KERNELS[_name]: run)
for _module in (
    *("fused_gdn_prepare", "hc", "moe_gate_add", "ple_lookup", "prepare_qli_query", "qsa", "qsa_compressed_cache"),
    *("qsa_rmsnorm_mrope", "quantize_qsa_query", "store_qsa_c8_kv_rows", "store_qsa_c8_rows"),
):
    absent.REPLACED[f"vllm_ascend.ops.triton.qwen4_exp.{_module}"] = _KERNELS
for _module in (
    "vllm.models.qwen4_exp.common.ops.ple",
    "vllm_ascend.ops.triton_ple",
    "vllm_ascend.ops.triton.linearnorm.split_qkv_rmsnorm_mrope",
):
    absent.REPLACED[_module] = _KERNELS
