"""Operators that fill the KV cache, or copy from it. A cache is [block, token, head, dim] by default."""

from types import SimpleNamespace

import torch

from torch_npu import held
from torch_npu.operators.dense import (
    npu_dynamic_quant,
    npu_interleave_rope,
    npu_quant_matmul,
    npu_quantize,
    npu_rms_norm,
)
from torch_npu.operators.tables import CANN, EXTENSION, TORCH_NPU, operator


def scatter(cache, slots, rows):
    used = slots >= 0
    slots = slots[used].long()
    held.write(cache, (slots // cache.shape[1], slots % cache.shape[1]), rows[used].view(-1, *cache.shape[2:]))


def gather(cache, blocks, start, stop):
    positions = torch.arange(start, stop)
    return held.read(cache, (blocks[positions // cache.shape[1]].long(), positions % cache.shape[1]))


@operator(TORCH_NPU, EXTENSION, on_cache=True)
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode="Norm", scatter_mode=None):
    assert cache_mode == "Norm"
    for rows, cache in ((key, key_cache), (value, value_cache)):
        assert rows.dtype == cache.dtype
        if cache.dim() == 5:  # NZ, as [block, head, dim / 32, token, 32].
            cache = cache.permute(0, 3, 1, 2, 4)
        scatter(cache.transpose(1, 2) if scatter_mode == "NHSD" else cache, slot_mapping, rows)


@operator(TORCH_NPU, on_cache=True)
def _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_indices)


@operator(TORCH_NPU, on_cache=True)
def npu_scatter_nd_update_(target, indices, updates):
    used = (indices >= 0).all(-1)
    held.write(target, indices[used].long().unbind(-1), updates[used])


@operator(TORCH_NPU, on_cache=True)
def npu_gather_pa_kv_cache(key_cache, value_cache, block_tables, seq_lens, key, value, seq_offset):
    spans = list(zip(block_tables, seq_offset.tolist(), seq_lens.tolist(), strict=False))
    for cache, output in ((key_cache, key), (value_cache, value)):
        rows = torch.cat([gather(cache, blocks, start, start + count) for blocks, start, count in spans])
        output[: len(rows)] = rows


def _paged_cache_load(*arguments, seq_starts, **outputs):
    TORCH_NPU["npu_gather_pa_kv_cache"](*arguments, seq_offset=seq_starts, **outputs)


TORCH_NPU["atb"] = SimpleNamespace(npu_paged_cache_load=_paged_cache_load)


@operator(TORCH_NPU, on_cache=True)
def npu_kv_rmsnorm_rope_cache(
    kv, weight, cos, sin, slots, rope_cache, latent_cache, *, epsilon, cache_mode, is_output_kv=False, c_kv_scale=None
):
    assert cache_mode in ("PA", "PA_NZ") and (c_kv_scale is not None) == (latent_cache.dtype == torch.int8)
    latent = npu_rms_norm(kv[..., : len(weight)], weight, epsilon)[0]
    if c_kv_scale is not None:
        latent = npu_quantize(latent, c_kv_scale, None, torch.qint8, -1, False)
    rope = npu_interleave_rope(kv[..., len(weight) :], cos, sin)
    for rows, cache in ((rope, rope_cache), (latent, latent_cache)):
        if cache_mode == "PA_NZ":  # A block holds 16 values of every token, then the next 16; or 32 of int8.
            cache = cache.view(len(cache), -1, cache.shape[1], 32 if cache.itemsize == 1 else 16).transpose(1, 2)
        scatter(cache, slots.flatten(), rows)
    return rope_cache, latent_cache, rope, latent


@operator(CANN, on_cache=True)
def mla_prolog(
    *, token_x, kv_cache, kr_cache, cache_index, cache_mode, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr,
    rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rope_sin, rope_cos, dequant_scale_x, dequant_scale_w_dq,
    dequant_scale_w_uq_qr, dequant_scale_w_dkv_kr, weight_quant_mode, query_quant_mode, kv_cache_quant_mode,
    quant_scale_ckv,
):  # fmt: skip
    """MLAPO: everything before a decode's attention."""
    assert weight_quant_mode == 2 and query_quant_mode == kv_cache_quant_mode == (quant_scale_ckv is not None)
    kv = npu_quant_matmul(token_x, weight_dkv_kr, dequant_scale_w_dkv_kr, pertoken_scale=dequant_scale_x)
    mode = {"epsilon": 1e-6, "cache_mode": cache_mode.removesuffix("_BSND"), "c_kv_scale": quant_scale_ckv}
    npu_kv_rmsnorm_rope_cache(kv, rmsnorm_gamma_ckv, rope_cos, rope_sin, cache_index, kr_cache, kv_cache, **mode)
    query = npu_quant_matmul(token_x, weight_dq, dequant_scale_w_dq, pertoken_scale=dequant_scale_x)
    query, scale = npu_dynamic_quant(npu_rms_norm(query, rmsnorm_gamma_cq)[0])
    query = npu_quant_matmul(query, weight_uq_qr, dequant_scale_w_uq_qr, pertoken_scale=scale)
    plain, rope = query.unflatten(1, (len(weight_uk), -1)).tensor_split([weight_uk.shape[1]], -1)
    rope = npu_interleave_rope(rope, rope_cos[:, None], rope_sin[:, None])
    query, scale = torch.einsum("thd,hdl->thl", plain.to(weight_uk), weight_uk).contiguous(), None
    if query_quant_mode:  # Attention will multiply the RoPE part by both scales too.
        query, scale = npu_dynamic_quant(query)
        scale = scale[..., None]
        rope = rope * quant_scale_ckv[0, 0] / scale
    return query, rope.to(weight_uk), scale, None, None


@operator(TORCH_NPU, on_cache=True)
def npu_mla_prolog_v2(x, dq, uq_qr, uk, dkv_kr, gamma_cq, gamma_ckv, sin, cos, slots, kv_cache, kr_cache, **options):
    """`mla_prolog` for an int8 cache, as vllm-ascend 0.23 calls it."""
    query, rope, scale, *_ = mla_prolog(
        token_x=x, weight_dq=dq, weight_uq_qr=uq_qr, weight_uk=uk, weight_dkv_kr=dkv_kr, rmsnorm_gamma_cq=gamma_cq,
        rmsnorm_gamma_ckv=gamma_ckv, rope_sin=sin, rope_cos=cos, cache_index=slots, kv_cache=kv_cache,
        kr_cache=kr_cache, weight_quant_mode=2, query_quant_mode=1, kv_cache_quant_mode=1, **options,
    )  # fmt: skip
    return query, rope, kv_cache, kr_cache, scale


@operator(TORCH_NPU, on_cache=True)
def npu_mla_prolog_v3(
    *, token_x, kv_cache, kr_cache, cache_index, cache_mode, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr,
    rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rmsnorm_epsilon_cq, rmsnorm_epsilon_ckv, rope_sin, rope_cos, tile_size,
    **switches,
):  # fmt: skip
    """As `mla_prolog`, without quantisation. It is the writer of the newer MLA page, in prefills too."""
    assert cache_mode == "PA_BSND" and not any(switches.values())
    kv, mode = token_x @ weight_dkv_kr, {"epsilon": rmsnorm_epsilon_ckv, "cache_mode": "PA"}
    npu_kv_rmsnorm_rope_cache(kv, rmsnorm_gamma_ckv, rope_cos, rope_sin, cache_index, kr_cache, kv_cache, **mode)
    query = npu_rms_norm(token_x @ weight_dq, rmsnorm_gamma_cq, rmsnorm_epsilon_cq)[0] @ weight_uq_qr
    plain, rope = query.unflatten(1, (len(weight_uk), -1)).tensor_split([weight_uk.shape[1]], -1)
    rope = npu_interleave_rope(rope, rope_cos[:, None], rope_sin[:, None])
    return torch.einsum("thd,hdl->thl", plain, weight_uk).contiguous(), rope.to(plain), *[None] * 3
