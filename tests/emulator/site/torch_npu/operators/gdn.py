"""Gated DeltaNet. A convolution's state is [slot, token, channel], a recurrent state [slot, head, value, key]."""

import itertools

import torch
from torch.nn import functional

from torch_npu import held
from torch_npu.operators.tables import EXTENSION, FLA, KERNELS, operator

KERNELS["supports_gdn_prepare"] = lambda *args: False


def _spans(starts):
    return enumerate(itertools.pairwise(starts.tolist()))


def _convolve(history, weight, bias, activation):
    result = (history.unfold(0, len(weight), 1) * weight.T).sum(-1) + (0 if bias is None else bias)
    return functional.silu(result) if activation else result


@operator(FLA, on_cache=True)
def causal_conv1d_fn(
    x, weight, bias, *, conv_states, query_start_loc, cache_indices, has_initial_state, activation, pad_slot_id,
    null_block_id, head_num=0,
):  # fmt: skip
    output, kept = torch.zeros_like(x), len(weight) - 1
    for sequence, (start, stop) in _spans(query_start_loc):
        if stop > start and (slot := int(cache_indices[sequence])) not in (pad_slot_id, null_block_id):
            state = held.read(conv_states, (slot, slice(kept)))
            history = torch.cat((state if has_initial_state[sequence] else torch.zeros_like(state), x[start:stop]))
            output[start:stop] = _convolve(history, weight, bias, activation)
            held.write(conv_states, (slot, slice(kept)), history[-kept:])
    return output.unflatten(1, (head_num, -1)).transpose(0, 1).contiguous() if head_num else output


@operator(FLA, on_cache=True)
def causal_conv1d_update(
    x, conv_states, weight, *, bias, activation, conv_state_indices, query_start_loc, null_block_id, out,
    max_query_len=None, num_accepted_tokens=None,
):  # fmt: skip
    for sequence, (start, stop) in _spans(query_start_loc):
        if stop > start and (slot := int(conv_state_indices[sequence])) not in (-1, null_block_id):
            skip = 0 if num_accepted_tokens is None else int(num_accepted_tokens[sequence]) - 1
            state = held.read(conv_states, (slot, slice(skip, skip + len(weight) - 1)))
            history = torch.cat((state, x[start:stop]))
            out[start:stop] = _convolve(history, weight, bias, activation)
            held.write(conv_states, (slot, slice(len(history) - 1)), history[1:])
    return out


@operator(EXTENSION, on_cache=True)
def npu_causal_conv1d_custom(
    output, x, weight, *, conv_state, bias_opt, query_start_loc_opt, cache_indices_opt, initial_state_mode_opt,
    num_accepted_tokens_opt, activation_mode, pad_slot_id, run_mode,
):  # fmt: skip
    """vllm-ascend 0.23's one operator for both of the above."""
    slots = cache_indices_opt[:, 0] if cache_indices_opt.dim() == 2 else cache_indices_opt
    common = {"query_start_loc": query_start_loc_opt, "activation": activation_mode, "null_block_id": pad_slot_id}
    if run_mode == 0:
        output[:] = causal_conv1d_fn(
            x, weight, bias_opt, conv_states=conv_state, cache_indices=slots, has_initial_state=initial_state_mode_opt,
            pad_slot_id=pad_slot_id, head_num=0, **common,
        )  # fmt: skip
    else:
        causal_conv1d_update(
            x, conv_state, weight, bias=bias_opt, conv_state_indices=slots, max_query_len=None, out=output,
            num_accepted_tokens=num_accepted_tokens_opt, **common,
        )  # fmt: skip
    return output


@operator(EXTENSION)
def npu_fused_gdn_gating(log_rate, a, b, bias):
    return (-log_rate.float().exp() * functional.softplus(a.float() + bias))[None], b.sigmoid()[None]


def _delta_step(state, query, key, value, gate, beta):
    query, key = (x.float().repeat_interleave(len(value) // len(x), 0) for x in (query, key))
    state = state.float() * gate.exp()[:, None, None]
    state += (beta[:, None] * (value - (state @ key[..., None])[..., 0]))[..., None] * key[:, None]
    return state, (state @ query[..., None])[..., 0]


@operator(FLA, on_cache=True)
def recurrent_gated_delta_rule(
    q, k, v, states, *, g, beta, scale, actual_seq_lengths, ssm_state_indices, num_accepted_tokens=None
):
    output = torch.zeros_like(v)
    for sequence, (start, stop) in _spans(actual_seq_lengths.cumsum(0)):
        slots = ssm_state_indices[sequence] if ssm_state_indices.dim() == 2 else ssm_state_indices[start:]
        if stop > start:
            state = held.read(states, (slots[0 if num_accepted_tokens is None else num_accepted_tokens[sequence] - 1],))
            for slot, i in zip(slots, range(start, stop), strict=False):
                state, output[i] = _delta_step(state, q[i] * scale, k[i], v[i], g[i], beta[i])
                held.write(states, (slot,), state)
    return output


@operator(EXTENSION, on_cache=True)
def npu_recurrent_gated_delta_rule(*, query, key, value, state, **options):
    return recurrent_gated_delta_rule(query, key, value, state, **options)


@operator(KERNELS)
def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, cu_seqlens=None, chunk_indices=None,
    chunk_offsets=None, use_qk_l2norm_in_kernel=False, core_attn_out=None, checkpoint_state=None,
    checkpoint_offsets=None, prebuilt_meta=None, head_first=False,
):  # fmt: skip
    assert use_qk_l2norm_in_kernel and not head_first and core_attn_out is None and checkpoint_state is None
    q, k = (x[0] * torch.rsqrt(x[0].square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, output, states = q * (scale or k.shape[-1] ** -0.5), torch.zeros_like(v), initial_state.mT.clone()
    for sequence, (start, stop) in _spans(cu_seqlens):
        for i in range(start, stop):
            states[sequence], output[0, i] = _delta_step(states[sequence], q[i], k[i], v[0, i], g[0, i], beta[0, i])
    return output.contiguous(), states.mT
