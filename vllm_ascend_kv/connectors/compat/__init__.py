"""Every difference between the supported releases of vLLM and of vllm-ascend.

vLLM's are found by feature and not by number. "0.23" and "0.35" name the releases in which each side was seen.
Callers import this package and write `compat.name`.
"""

from vllm_ascend_kv.connectors.compat.ascend import (
    can_keep_mlapo_prefill_weights,
    has_ascend,
    kernel_release,
    mlapo_default,
    sparse_c8_drops_prefill_weights,
)
from vllm_ascend_kv.connectors.compat.caches import (
    cache_groups,
    is_a,
    is_tp_replicated,
    layer_specs,
    max_tp_shards,
    require_load_errors,
    tokens_per_row,
)
from vllm_ascend_kv.connectors.compat.config import (
    caches_all_mamba_states,
    calculates_kv_scales,
    draft_lookahead,
    has_auxiliary_outputs,
    head_major_pairs,
    uses_replayssm,
)
from vllm_ascend_kv.connectors.compat.connector_api import (
    CAN_FAIL_REQUESTS,
    FAILED_ALLOCATION_BLOCKS_LOADS,
    STATS_NEED_A_WORKER,
    STEPS_FOR_CONNECTORS,
    hit_sources,
    registers_memory,
    transfer_results,
)
from vllm_ascend_kv.connectors.compat.requests import (
    clear_hit_limit,
    drop_last_prompt_token,
    ends_in_media,
    event_extra_keys,
    is_tensorized,
    restart_if_load_failed,
    skips_external_kv,
)
from vllm_ascend_kv.connectors.compat.scheduler import (
    InFlight,
    ScheduledRequest,
    aborted_loads,
    can_end_with_error,
    ended_without_notice,
    never_preempts,
    request_error,
    scheduled_requests,
)

__all__ = [
    "CAN_FAIL_REQUESTS",
    "FAILED_ALLOCATION_BLOCKS_LOADS",
    "STATS_NEED_A_WORKER",
    "STEPS_FOR_CONNECTORS",
    "InFlight",
    "ScheduledRequest",
    "aborted_loads",
    "cache_groups",
    "caches_all_mamba_states",
    "calculates_kv_scales",
    "can_end_with_error",
    "can_keep_mlapo_prefill_weights",
    "clear_hit_limit",
    "draft_lookahead",
    "drop_last_prompt_token",
    "ended_without_notice",
    "ends_in_media",
    "event_extra_keys",
    "has_ascend",
    "has_auxiliary_outputs",
    "head_major_pairs",
    "hit_sources",
    "is_a",
    "is_tensorized",
    "is_tp_replicated",
    "kernel_release",
    "layer_specs",
    "max_tp_shards",
    "mlapo_default",
    "never_preempts",
    "registers_memory",
    "request_error",
    "require_load_errors",
    "restart_if_load_failed",
    "scheduled_requests",
    "skips_external_kv",
    "sparse_c8_drops_prefill_weights",
    "tokens_per_row",
    "transfer_results",
    "uses_replayssm",
]
