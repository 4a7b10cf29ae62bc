"""Operators without checks of the CPU's kernels that vllm-ascend 0.23's context parallelism would not pass."""

import torch

_aten = torch.library.Library("aten", "IMPL")


def _embedding(weight, indices, *training_options):
    """The tokens that pad a prompt can be -1, left there by an earlier request. Nothing reads their results."""
    return weight[indices]


def _repeat_interleave(repeats, *, output_size=None):
    """A padded batch asks for more indices than the repeats add up to, and ignores the rest."""
    ends = repeats.cumsum(0)
    positions = torch.arange(int(repeats.sum()) if output_size is None else output_size, device=repeats.device)
    return torch.searchsorted(ends, positions, right=True).clamp(max=len(repeats) - 1).to(repeats.dtype)


_aten.impl("repeat_interleave.Tensor", _repeat_interleave, "PrivateUse1")
_aten.impl("embedding", _embedding, "PrivateUse1")
