"""vllm-ascend's RecoverSSM, which `--use-replayssm` turns on for GDN and KDA layers beside a draft.

A step verifies drafts without touching the recurrent state, keeps a record of each, and then commits the accepted
ones. Between steps the state is therefore complete, as it is not under vLLM's own ReplaySSM, and can move.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_ascend_kv.connectors import compat

if TYPE_CHECKING:
    from vllm.config import CacheConfig
    from vllm.v1.kv_cache_interface import KVCacheSpec

    from vllm_ascend_kv.connectors.layers import LayerCache


def without_records(cache_config: CacheConfig, spec: KVCacheSpec, cache: LayerCache) -> tuple[KVCacheSpec, LayerCache]:
    """GDN keeps its records in a third cache tensor, whose size depends on the number of drafts. KDA has them apart."""
    if compat.uses_recoverssm(cache_config) and compat.is_a(spec, "Mamba") and len(spec.shapes) == 3:
        return replace(spec, shapes=spec.shapes[:2], dtypes=spec.dtypes[:2]), cache[:2]
    return spec, cache
