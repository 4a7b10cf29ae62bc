"""Attention backends in plain PyTorch: grouped-query attention, with or without a sliding window, and MLA."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, MLAAttentionImpl, MultipleOf
from vllm.v1.kv_cache_interface import KVCacheSpec

from vllm_ascend_kv.cpu_platform.batch import Batch, BatchBuilder, write
from vllm_ascend_kv.cpu_platform.compat import DeclaresCacheShape
from vllm_ascend_kv.cpu_platform.layouts import LayerCache, parts_of


class HostAttention(AttentionImpl):
    """One layer's grouped-query attention. It writes the step's keys and values to the cache, then attends."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **extras: Any,
    ) -> None:
        features = {
            "ALiBi": alibi_slopes is not None,
            "soft-capped attention": bool(logits_soft_cap),
            "attention sinks": extras.get("sinks") is not None,
            "KV sharing between layers": kv_sharing_target_layer_name is not None,
            f"{attn_type} attention": attn_type != "decoder",
        }
        if used := [name for name, present in features.items() if present]:
            raise ValueError(f"The CPU platform does not support {' or '.join(used)}")
        self.first_dim, self.scale, self.window = head_size, scale, sliding_window
        self.num_heads, self.num_kv_heads, self.head_size = (
            num_heads,
            num_kv_heads,
            head_size,
        )  # vLLM's repr reads these.

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: LayerCache,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        if attn_metadata is None:
            return output.zero_()
        keys, values = parts_of(kv_cache, self.first_dim)
        write((keys, values), (key, value), attn_metadata.slot_mapping)
        for span in attn_metadata.spans(self.window):
            output[span.queries] = span.attend(query[span.queries], span.read(keys), span.read(values), self.scale)
        return output


class HostLatentAttention(MLAAttentionImpl):
    """MLA in latent space. vLLM's layer projects the queries into it and the results out of it."""

    def __init__(self, *, scale: float, kv_lora_rank: int, sliding_window: int | None, **_: Any) -> None:
        self.first_dim, self.scale, self.window = kv_lora_rank, scale, sliding_window

    def do_kv_cache_update(
        self, nope: torch.Tensor, rope: torch.Tensor, kv_cache: LayerCache, slots: torch.Tensor, *_: Any
    ) -> None:
        write(parts_of(kv_cache, self.first_dim), (nope[:, None], rope), slots)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, ...],
        kv_cache: LayerCache,
        attn_metadata: Batch,
        layer: torch.nn.Module,
    ) -> tuple[torch.Tensor, None]:
        query = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        parts = parts_of(kv_cache, self.first_dim)
        output = query.new_empty((*query.shape[:2], self.first_dim))
        for span in attn_metadata.spans(self.window):
            # In MLA the value is the key without its rope part. PyTorch's fast kernel needs keys and values of one
            # size, so the whole key serves as the value, and the rope part is cut from the result.
            key = torch.cat([span.read(part) for part in parts], dim=-1)
            output[span.queries] = span.attend(query[span.queries], key, key, self.scale)[..., : self.first_dim]
        return output, None

    def forward_mha(self, *args: Any, **kwargs: Any) -> None:
        raise AssertionError("Batch sends every token to forward_mqa")


class HostBackend(DeclaresCacheShape, AttentionBackend):
    """The attention backend that vLLM is given for every layer but MLA."""

    forward_includes_kv_cache_update = True
    accept_output_buffer = True
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return HostAttention

    @staticmethod
    def get_builder_cls() -> type:
        return BatchBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[MultipleOf]:
        return [MultipleOf(16)]


class HostLatentBackend(HostBackend):
    """The attention backend that vLLM is given for MLA layers."""

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type:
        return HostLatentAttention
