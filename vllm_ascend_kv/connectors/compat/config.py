"""The settings that only some releases of vLLM have."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import CacheConfig, VllmConfig


def head_major_pairs(cache_config: CacheConfig) -> bool:
    """Whether vllm-ascend lays K and V out as HND. 0.23 lacks the setting, and ignores the variable too."""
    if not hasattr(cache_config, "kv_cache_layout"):
        return False
    return (cache_config.kv_cache_layout or os.getenv("VLLM_KV_CACHE_LAYOUT")) in ("HND", "LBHNC", "BLHNC")


def draft_lookahead(vllm_config: VllmConfig) -> int:
    """How many later tokens a draft layer's KV depends on."""
    if hasattr(vllm_config, "num_hash_lookahead_tokens"):  # 0.23 does not say, and only EAGLE-style drafts look ahead.
        return max(vllm_config.num_hash_lookahead_tokens, vllm_config.num_prefill_lookahead_tokens)
    return int(vllm_config.speculative_config is not None and vllm_config.speculative_config.use_eagle())


def caches_all_mamba_states(cache_config: CacheConfig) -> bool:
    """`--mamba-cache-mode all`, which only 0.23 has."""
    return getattr(cache_config, "mamba_cache_mode", "") == "all"


def calculates_kv_scales(cache_config: CacheConfig) -> bool:
    """`--calculate-kv-scales`, which only 0.23 has."""
    return getattr(cache_config, "calculate_kv_scales", False)


def uses_replayssm(cache_config: CacheConfig) -> bool:
    """`--use-replayssm`, which only 0.35 has, unless it stands for RecoverSSM."""
    return getattr(cache_config, "use_replayssm", False) and not uses_recoverssm(cache_config)


def uses_recoverssm(cache_config: CacheConfig) -> bool:
    """Despite its name, vllm-ascend sets this field for GDN too."""
    return getattr(cache_config, "use_kda_recoverssm", False)


def has_auxiliary_outputs(vllm_config: VllmConfig) -> bool:
    """Whether `aux_output_config`, which only 0.35 has, is on."""
    return getattr(getattr(vllm_config, "aux_output_config", None), "enabled", False)
