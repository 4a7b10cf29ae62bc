"""Ascend's per-layer KV layouts, as views of the memory that vLLM allocated.

A layer has two parts, each [blocks, tokens, heads, dim]: key and value, or for MLA nope and rope.
"""

from typing import TypeAlias

import torch


class Parts(tuple[torch.Tensor, ...]):
    """A layer's two tensors. It has a `device` and a `dtype`, because vLLM's runners take it for one tensor."""

    device = torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return self[0].dtype


# One layer's KV cache: vLLM's own tensor, or its parts in an Ascend layout.
LayerCache: TypeAlias = torch.Tensor | Parts


def lay_out(fused: torch.Tensor, first_dim: int, layout: str) -> LayerCache:
    """View the memory of vLLM's own tensor in `layout`. `first_dim` is the last dimension of the first part."""
    if layout == "fused":
        return fused
    blocks, tokens, heads, width = _token_major(fused).shape
    page, offset = fused.stride(0), fused.storage_offset()
    if layout == "split" and page != tokens * heads * width:
        raise ValueError("ASCEND_KV_CPU=split needs each layer's blocks to be contiguous; use paged for this model")
    parts = []
    for dim in (first_dim, width - first_dim):
        size = tokens * heads * dim
        pitch = size if layout == "split" else page
        parts.append(fused.as_strided((blocks, tokens, heads, dim), (pitch, heads * dim, dim, 1), offset))
        offset += blocks * size if layout == "split" else size
    return Parts(parts)


def parts_of(cache: LayerCache, first_dim: int) -> tuple[torch.Tensor, ...]:
    """The two parts of a layer in any layout."""
    return cache if isinstance(cache, Parts) else _token_major(cache).tensor_split([first_dim], dim=-1)


def _token_major(fused: torch.Tensor) -> torch.Tensor:
    """vLLM's tensor is [blocks, heads, tokens, width], and for MLA may lack the heads."""
    return fused.unsqueeze(2) if fused.dim() == 3 else fused.transpose(1, 2)
