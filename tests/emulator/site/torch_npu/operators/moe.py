"""Mixture of experts, unquantised, with the all-gather dispatch that an A2 uses below 16 expert-parallel ranks."""

import torch
from torch.nn import functional

from torch_npu.operators.tables import EXTENSION, TORCH_NPU, operator

# A router's product of 16-bit factors in float32, for which the CPU has no kernel.
_aten = torch.library.Library("aten", "IMPL")
_aten.impl("mm.dtype", lambda x, weight, dtype: x.to(dtype) @ weight.to(dtype), "PrivateUse1")


@operator(TORCH_NPU)
def npu_moe_gating_top_k(
    x, *, k, k_group, group_count, group_select_mode, renorm, norm_type, out_flag, routed_scaling_factor, eps, bias
):
    assert group_count == k_group == 1, "groups of experts are not emulated"
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    experts = (scores if bias is None else scores + bias).topk(k).indices
    weights = scores.gather(1, experts)
    if renorm or norm_type:
        weights /= weights.sum(-1, keepdim=True) + eps
    return (weights * routed_scaling_factor).to(x.dtype), experts.int(), scores


@operator(EXTENSION)
def moe_gating_top_k(x, *, bias_opt, **options):
    return npu_moe_gating_top_k(x, bias=bias_opt, **options)


@operator(EXTENSION)
def moe_gating_top_k_hash(
    *, x, k, bias, input_ids, tid2eid, k_group, group_count, routed_scaling_factor, eps, group_select_mode, renorm,
    norm_type, out_flag, bias_vl=None, image_sentinel_lo=None, image_sentinel_count=None,
    expert_replica_routing_table=None,
):  # fmt: skip
    """With `tid2eid`, a token's id names its experts."""
    assert (group_count, k_group, norm_type) == (1, 1, 2) and bias_vl is None and expert_replica_routing_table is None
    scores = functional.softplus(x.double()).sqrt()
    if tid2eid is None:
        experts = (scores if bias is None else scores + bias).topk(k).indices
    else:
        experts = tid2eid[input_ids.long()].long()
    weights = scores.gather(1, experts)
    weights *= routed_scaling_factor / (weights.sum(-1, keepdim=True) + eps)
    return weights.to(x.dtype), experts.int(), scores.float()


@operator(TORCH_NPU)
def npu_clipped_swiglu(x, *, interleaved, alpha, limit, bias, dim=-1):
    assert not interleaved
    gate, up = x.double().chunk(2, dim)
    gate = gate.clamp(max=limit)
    return (gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + bias)).to(x.dtype)


torch.ops.npu.npu_clipped_swiglu = TORCH_NPU["npu_clipped_swiglu"]


@operator(TORCH_NPU)
def npu_moe_init_routing_v2(
    x, experts, *, scale, active_num, expert_num, expert_tokens_num_type, expert_tokens_num_flag, active_expert_range,
    quant_mode,
):  # fmt: skip
    """The tokens sorted by expert, the row of each choice (-1 for another rank's expert), and each expert's count."""
    assert scale is None and (quant_mode, expert_tokens_num_type) == (-1, 1)
    first, end = active_expert_range
    is_local = (first <= experts.flatten()) & (experts.flatten() < end)
    local = torch.where(is_local, experts.flatten(), end) - first
    order = local.argsort(stable=True)
    rows = torch.where(is_local, order.argsort(), -1).int()
    return x[order // experts.shape[1]], rows, local.bincount(minlength=end - first)[: end - first], None


EXTENSION["npu_moe_init_routing_custom"] = TORCH_NPU["npu_moe_init_routing_v2"]


@operator(TORCH_NPU)
def npu_grouped_matmul(*, x, weight, bias, split_item, group_list_type, group_type, group_list):
    assert bias is None and (split_item, group_type) == (2, 0)
    ends = (group_list.cumsum(0) if group_list_type else group_list).tolist()
    matrices = weight[0] if weight[0].dim() == 3 else weight
    output = x[0].new_zeros(len(x[0]), matrices[0].shape[1])
    for start, end, matrix in zip([0, *ends[:-1]], ends, matrices, strict=True):
        output[start:end] = x[0][start:end].double() @ matrix.double()
    return [output]


@operator(TORCH_NPU)
def npu_moe_token_unpermute(*, permuted_tokens, sorted_indices, probs):
    return (permuted_tokens[sorted_indices.long()].unflatten(0, probs.shape) * probs[..., None]).sum(1)
