"""vLLM's Triton kernels for Mamba2, which the interpreter is too slow for. A state is [slot, head, value, key]."""

import itertools

import torch
from torch.nn import functional

from torch_npu import held
from torch_npu.operators.tables import KERNELS, operator


def _step(state, x, dt, rate, b, c, skip):
    """One token. `dt`, `rate` and `skip` have one number for each head."""
    b, c = (part.float().repeat_interleave(len(x) // len(part), 0) for part in (b, c))
    state = state * (dt * rate).exp()[:, None, None] + (dt[:, None] * x)[..., None] * b[:, None]
    return state, (state @ c[..., None])[..., 0] + skip[:, None] * x


@operator(KERNELS, on_cache=True)
def mamba_chunk_scan_combined_varlen(
    x, dt, A, B, C, *, chunk_size, cu_seqlens, cu_chunk_seqlens, last_chunk_indices, seq_idx, out, D, z, dt_bias,
    initial_states, dt_softplus, dt_limit, state_dtype, return_intermediate_states=False, final_states_out=None,
    final_state_indices=None,
):  # fmt: skip
    assert dt_softplus and z is None
    dt, states = functional.softplus(dt.float() + dt_bias).clamp(*dt_limit), []
    chunks, previous = zip(seq_idx.tolist(), itertools.pairwise(cu_chunk_seqlens.tolist()), strict=True), None
    for sequence, span in chunks:
        if sequence != previous:
            state = torch.zeros(*x.shape[1:], B.shape[-1]) if initial_states is None else initial_states[sequence]
        for i in range(*span):
            state, out[i] = _step(state, x[i], dt[i], A, B[i], C[i], D)
        states.append(state)
        previous = sequence
    states = torch.stack(states).to(state_dtype)
    if final_states_out is None:
        return states if return_intermediate_states else states[last_chunk_indices]
    return held.write(final_states_out, (final_state_indices.long(),), states[last_chunk_indices])


@operator(KERNELS, on_cache=True)
def selective_state_update(
    states, x, dt, A, B, C, *, D, z, dt_bias, dt_softplus, state_batch_indices, dst_state_batch_indices, null_block_id,
    out, num_accepted_tokens, cu_seqlens, is_blackwell, enable_stochastic_rounding, cache_philox_rounds,
):  # fmt: skip
    assert dt_softplus and z is None and not enable_stochastic_rounding
    dt = functional.softplus(dt[..., 0].float() + dt_bias[:, 0])
    starts = range(len(x) + 1) if cu_seqlens is None else cu_seqlens.tolist()
    for sequence, span in enumerate(itertools.pairwise(starts)):
        accepted = 1 if num_accepted_tokens is None else max(1, int(num_accepted_tokens[sequence]))
        if (source := int(state_batch_indices[sequence].view(-1)[accepted - 1])) != null_block_id:
            state = held.read(states, (source,))
            for i, slot in zip(range(*span), dst_state_batch_indices[sequence].view(-1).tolist(), strict=False):
                state, out[i] = _step(state, x[i], dt[i], A[:, 0, 0], B[i], C[i], D[:, 0])
                held.write(states, (slot,), state)
