"""Gives a layer's K and V a dense tensor each, as vllm-ascend 0.23 does, where 0.35 would put both in each page."""

from vllm_ascend.worker.v2 import attn_utils


def _halves(raw, shape, dtype, *_, **__):
    return tuple(raw.view(dtype).view(shape).unbind())


def install():
    attn_utils._reshape_combined_attention_kv_cache = _halves
