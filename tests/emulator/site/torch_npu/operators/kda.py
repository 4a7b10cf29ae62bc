"""Kimi Delta Attention: the delta rule with a decay for each key channel. A state is [slot, head, value, key].

Sums are in float64 and the state is rounded after every token, so that a result does not depend on its batch.
"""

import itertools

import torch
from torch.nn import functional

from torch_npu import absent, held
from torch_npu.operators.tables import FLA, KERNELS, operator


@operator(KERNELS)
def l2norm_fwd(x):
    return (x * torch.rsqrt(x.double().square().sum(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _tokens(
    q, k, v, gate, beta, scale, *, A_log, dt_bias, layout, state_v_first, use_qk_l2norm_in_kernel, use_gate_in_kernel,
    safe_gate, lower_bound,
):  # fmt: skip
    """What `_step` takes of each token."""
    assert layout == "BSND" and len(q) == 1 and state_v_first and use_gate_in_kernel
    if use_qk_l2norm_in_kernel:  # Rounded, as they are where a prefill normalises them beforehand.
        q, k = l2norm_fwd(q), l2norm_fwd(k)
    q, k, v, gate = (x[0].double() for x in (q, k, v, gate))
    gate, rate = gate + dt_bias.view(gate.shape[1:]), A_log.double().exp()[:, None]
    decay = (lower_bound * (rate * gate).sigmoid() if safe_gate else -rate * functional.softplus(gate)).exp()
    # A prefill's beta comes from the caller's sigmoid, whose last bit depends on the batch.
    return list(zip(q * scale, k, v, decay, beta[0].half(), strict=True))


def _step(state, query, key, value, decay, beta):
    new = state * decay[:, None]
    new.baddbmm_(beta[:, None, None] * (value[..., None] - new @ key[..., None]), key[:, None])
    return new.to(state.dtype), (new @ query[..., None])[..., 0]


@operator(FLA, on_cache=True)
def recurrent_kda(
    q, k, v, gate, beta, states, *, scale, cu_seqlens, ssm_state_indices, num_accepted_tokens, output_final_state,
    inplace_final_state, use_beta_sigmoid_in_kernel, allow_neg_eigval, **options,
):  # fmt: skip
    """Starts from the slot of the last accepted token, and leaves the state after each token in that token's slot."""
    assert inplace_final_state and not output_final_state and not allow_neg_eigval
    tokens = _tokens(q, k, v, gate, beta.float().sigmoid() if use_beta_sigmoid_in_kernel else beta, scale, **options)
    output = v.new_zeros(v.shape)
    for sequence, (start, stop) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        if stop > start:
            slots = ssm_state_indices[sequence] if ssm_state_indices.dim() == 2 else ssm_state_indices[start:]
            state = held.read(states, (slots[0 if num_accepted_tokens is None else num_accepted_tokens[sequence] - 1],))
            for slot, i in zip(slots, range(start, stop), strict=False):
                state, output[0, i] = _step(state, *tokens[i])
                held.write(states, (slot,), state)
    return output, None


@operator(FLA)
def chunk_kda_fwd(
    q, k, v, gate, beta, scale, chunk_size, *, initial_state, output_final_state, cu_seqlens, chunk_indices,
    disable_recompute, return_intermediate_states, **options,
):  # fmt: skip
    """The caller takes the states from the cache, and puts them back."""
    assert output_final_state and not return_intermediate_states
    tokens, output, states = _tokens(q, k, v, gate, beta, scale, **options), v.new_zeros(v.shape), initial_state.clone()
    for sequence, (start, stop) in enumerate(itertools.pairwise(cu_seqlens)):
        for i in range(start, stop):
            states[sequence], output[0, i] = _step(states[sequence], *tokens[i])
    return output, states


@operator(KERNELS)
def rms_norm_gated(x, gate, weight, bias, activation, *, residual, eps, prenorm, residual_in_fp32, out):
    assert activation == "sigmoid" and bias is None and residual is None and not prenorm
    wide = x.double()
    result = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight * gate.double().sigmoid()
    if out is None:
        return result.to(x.dtype)
    out.zero_()[..., : x.shape[-3], :, :] = result  # It may have room for padding tokens.
    return out


@operator(KERNELS, on_cache=True)
def gather_states(states, slots, has_state):
    return held.read(states, (slots.long(),)).masked_fill(~has_state.bool()[:, None, None, None], 0)


@operator(KERNELS, on_cache=True)
def scatter_states(states, new, slots):
    held.write(states, (slots[slots >= 0].long(),), new[slots >= 0])


class _StateCopyPlan:
    """Moves a prefill's states out of the cache and back. vllm-ascend's own launches a kernel that it has compiled."""

    gather, scatter = staticmethod(KERNELS["gather_states"]), staticmethod(KERNELS["scatter_states"])

    @classmethod
    def prepare(cls, states, max_selected):
        return cls()

    def seal(self):
        pass


for _module in ("vllm_ascend.ops.triton.kda.kda", "vllm.third_party.flash_linear_attention.ops.l2norm"):
    absent.REPLACED[_module] = KERNELS
absent.REPLACED["vllm_ascend.ops.kda_state_copy_plan"] = {"StridedKDAFallbackPlan": _StateCopyPlan}
