"""Norms, matrix products, RoPE and sampling."""

from collections import defaultdict

import torch
from torch.nn import functional

from torch_npu.operators.tables import EXTENSION, KERNELS, TORCH_NPU, operator


@operator(TORCH_NPU)
def npu_rms_norm(x, weight, epsilon=1e-6):
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return (x * scale * weight).to(x.dtype), scale


@operator(TORCH_NPU, EXTENSION)
def npu_gemma_rms_norm(x, weight, epsilon=1e-6):
    return npu_rms_norm(x, 1 + weight.float(), epsilon)


@operator(TORCH_NPU)
def npu_add_rms_norm(x, residual, weight, epsilon=1e-6):
    total = x + residual
    return *npu_rms_norm(total, weight, epsilon), total


@operator(EXTENSION)
def npu_add_rms_norm_bias(x, residual, weight, bias, epsilon):
    normed, scale, total = npu_add_rms_norm(x, residual, weight, epsilon)
    return normed if bias is None else normed + bias, scale, total


@operator(KERNELS)
def fused_eh_norm(positions, embeddings, hidden, embedding_weight, hidden_weight, epsilon):
    """An MTP layer's input."""
    pairs = (embeddings * (positions != 0)[:, None], embedding_weight), (hidden, hidden_weight)
    return torch.cat([npu_rms_norm(*pair, epsilon)[0] for pair in pairs], 1)


@operator(TORCH_NPU)
def npu_swiglu(x):
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


@operator(TORCH_NPU)
def _npu_matmul_add_fp32(x, weight, total):
    total += x.float().T @ weight.float()


@operator(TORCH_NPU)
def npu_dynamic_quant(x, dst_type=torch.int8):
    scale = x.float().abs().amax(-1).clamp(min=1e-12) / 127
    return (x / scale[..., None]).round().to(dst_type), scale


@operator(TORCH_NPU)
def npu_quantize(x, scale, offset, dtype, axis, div_mode):
    assert (dtype, axis, div_mode) == (torch.qint8, -1, False)
    return (x.float() * scale.float() + (0 if offset is None else offset.float())).round().clamp(-128, 127).char()


@operator(TORCH_NPU)
def npu_quant_matmul(x, weight, scale, *, pertoken_scale, bias=None, output_dtype=torch.float32):
    result = (x.float() @ weight.float()) * scale * pertoken_scale.view(-1, 1)
    return (result if bias is None else result + bias).to(output_dtype)


@operator(TORCH_NPU)
def npu_transpose_batchmatmul(x, weight, perm_x1=(0, 1, 2), perm_y=(0, 1, 2)):
    return (x.permute(perm_x1) @ weight).permute(perm_y).contiguous()


@operator(TORCH_NPU, EXTENSION)
def npu_top_k_top_p(logits, p=None, k=None):
    ordered, order = logits.sort(descending=True)
    if k is not None:
        ordered.masked_fill_(torch.arange(logits.shape[1]) >= k[:, None], -torch.inf)
    if p is not None:
        shares = ordered.softmax(-1)
        ordered.masked_fill_(shares.cumsum(-1) - shares >= p[:, None], -torch.inf)
    return torch.empty_like(logits).scatter_(1, order, ordered)


EXTENSION["npu_apply_top_k_top_p"] = EXTENSION.pop("npu_top_k_top_p")
TORCH_NPU["npu_format_cast"] = lambda tensor, layout, **kwargs: tensor
TORCH_NPU["get_npu_format"] = lambda tensor: 2  # ND


@operator(TORCH_NPU)
def npu_interleave_rope(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.cat((even, odd), -1) * cos + torch.cat((-odd, even), -1) * sin


@operator(KERNELS)
def rope_forward_triton_siso(x, cos, sin, *, rope_dim, is_neox_style):
    cos, sin = (factors.flatten(1)[:, None, : rope_dim // 2] for factors in (cos, sin))
    a, b = x[..., :rope_dim].chunk(2, -1) if is_neox_style else (x[..., :rope_dim:2], x[..., 1:rope_dim:2])
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return x


@operator(KERNELS)
def rope_forward_triton(q, k, *, cos_sin_cache, positions, out_dtype=None, **style):
    return tuple(rope_forward_triton_siso(x, *cos_sin_cache[positions].chunk(2, -1), **style) for x in (q, k))


@operator(KERNELS)
def split_qkv_rmsnorm_mrope_kernel(qkv, q_weight, q_bias, k_weight, k_bias, cos_sin, q, k, v, gate, *sizes):
    """The sizes before the heads' only share out the work."""
    _, _, size, _, _, epsilon, _, height, width, has_bias, is_interleaved, rope_dim, half, _, has_gate = sizes[4:]
    assert is_interleaved and has_gate and not has_bias
    gated, keys, v[:] = qkv.split([2 * q.shape[1], k.shape[1], v.shape[1]], 1)
    queries, gates = gated.unflatten(1, (-1, 2, size)).unbind(2)
    gate[:], pairs = gates.flatten(1), torch.arange(half)
    axes = pairs % 3 * (pairs <= 3 * torch.tensor([0, height, width])[pairs % 3])
    cos, sin = (factors.gather(0, axes.expand(1, len(qkv), -1))[0] for factors in cos_sin.chunk(2, -1))
    for output, x, weight in ((q, queries, q_weight), (k, keys.unflatten(1, (-1, size)), k_weight)):
        x = npu_rms_norm(x, weight, epsilon)[0]
        output[:] = rope_forward_triton_siso(x, cos, sin, rope_dim=rope_dim, is_neox_style=True).flatten(1)


# A kernel is indexed by its grid, and then called.
KERNELS["split_qkv_rmsnorm_mrope_kernel"] = defaultdict(lambda run=KERNELS["split_qkv_rmsnorm_mrope_kernel"]: run)
