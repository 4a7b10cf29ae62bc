"""The other ways in which context parallelism calls fused attention: through `torch.ops`, and with both outputs."""

import functools

import torch

from torch_npu import graphs
from torch_npu.operators import quantised  # noqa: F401 (it enters the operators in their final form)
from torch_npu.operators.tables import TORCH_NPU


def _attend_into(attend, *args, out, workspace, **options):
    output, log_sums = attend(*args, **options)
    out[0].copy_(output[: len(out[0])])
    if options.get("softmax_lse_flag") or options.get("return_softmax_lse"):
        out[1].copy_(log_sums)


for _name in ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"):
    TORCH_NPU[_name].out = functools.partial(graphs.noted, _attend_into, TORCH_NPU[_name])
    setattr(torch.ops.npu, _name, TORCH_NPU[_name])
