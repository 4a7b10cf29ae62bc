"""GDN's prefill as one operator, which vllm-ascend 0.35 uses in bfloat16."""

import torch

from torch_npu.operators.gdn import chunk_gated_delta_rule
from torch_npu.operators.tables import FLA, operator


@operator(FLA)
def chunk_gated_delta_rule_fwd(
    q, k, v, g, beta, *, initial_state, cu_seqlens, scale, layout, use_qk_l2norm_in_kernel, state_v_first, use_exp2,
    use_beta_sigmoid_in_kernel, allow_neg_eigval, output_final_state, chunk_size, chunk_indices, disable_recompute,
):  # fmt: skip
    assert state_v_first and not (use_exp2 or use_beta_sigmoid_in_kernel or allow_neg_eigval)
    if layout == "BNSD":  # Only the inputs are head-major.
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    output, states = chunk_gated_delta_rule(
        q.float(), k.float(), v, g, beta, scale, initial_state.mT, cu_seqlens=torch.tensor(cu_seqlens),
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
    )  # fmt: skip
    return output, states.mT.contiguous()
