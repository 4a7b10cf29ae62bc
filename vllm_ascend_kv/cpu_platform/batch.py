"""Where a step's requests write and read the KV cache: worked out once, used by every layer of a group."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata


@dataclass(frozen=True)
class Span:
    """One request's share of a step."""

    queries: slice  # its rows in the batch
    blocks: torch.Tensor  # the blocks that it attends over
    context: slice  # the tokens of those blocks that it attends over
    mask: torch.Tensor | None  # None for a single query, and for plain causal attention

    def read(self, part: torch.Tensor) -> torch.Tensor:
        """The request's context as [tokens, heads, dim]."""
        return part.index_select(0, self.blocks).flatten(0, 1)[self.context]

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
        """Attention over [tokens, heads, dim] tensors, in float32."""
        q, k, v = (tensor.float().transpose(0, 1)[None] for tensor in (query, key, value))
        if len(query) == 1:
            # Pass the query heads that share a KV head as several queries of it, so that its context is read once.
            out = scaled_dot_product_attention(q.reshape(1, k.shape[1], -1, q.shape[-1]), k, v, scale=scale)
            return out.reshape(1, -1, v.shape[-1])
        out = scaled_dot_product_attention(
            q, k, v, self.mask, is_causal=self.mask is None, scale=scale, enable_gqa=True
        )
        return out[0].transpose(0, 1)


class Batch:
    """The attention metadata of one step."""

    # vLLM's MLA layers read these three. Every token is declared a decode, because their decode path calls our
    # `forward_mqa`, whereas their prefill path needs a GPU kernel.
    num_prefills = 0
    prefill = None
    decode = True

    def __init__(self, common: CommonAttentionMetadata, block_size: int) -> None:
        self.num_actual_tokens = self.num_decode_tokens = common.num_actual_tokens
        self.num_decodes = common.num_reqs
        self._common, self._block_size = common, block_size
        self._spans: dict[int | None, list[Span]] = {}

    def spans(self, window: int | None) -> list[Span]:
        if window not in self._spans:
            starts = self._common.query_start_loc.tolist()
            lengths = self._common.seq_lens[: self._common.num_reqs].tolist()
            self._spans[window] = [
                self._span(row, slice(starts[row], starts[row + 1]), length, window or length)
                for row, length in enumerate(lengths)
            ]
        return self._spans[window]

    def _span(self, row: int, queries: slice, length: int, window: int) -> Span:
        known = length - (queries.stop - queries.start)
        first = max(0, known + 1 - window)
        first_block, skipped = divmod(first, self._block_size)
        blocks = self._common.block_table_tensor[row, first_block : -(-length // self._block_size)]
        mask = None
        if length - known > 1 and (known or window < length):
            age = torch.arange(known, length)[:, None] - torch.arange(first, length)
            mask = torch.where((age >= 0) & (age < window), 0.0, -torch.inf).float()
        return Span(queries, blocks, slice(skipped, skipped + length - first), mask)

    @property
    def slot_mapping(self) -> torch.Tensor:
        return self._common.slot_mapping[: self.num_actual_tokens]


def write(parts: tuple[torch.Tensor, ...], rows: tuple[torch.Tensor, ...], slots: torch.Tensor) -> None:
    """Store each token's [heads, dim] row at its slot. Padding, whose slot is -1, goes to the null block."""
    slots = slots.clamp(min=0)
    where = (slots // parts[0].shape[1], slots % parts[0].shape[1])
    for part, new in zip(parts, rows, strict=True):
        part.index_put_(where, new[: len(slots)])


class BatchBuilder(AttentionMetadataBuilder):
    """Makes a `Batch` from vLLM's description of a step, once for each cache group."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # The base class declares this abstract.
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        return Batch(common_attn_metadata, self.kv_cache_spec.block_size)
