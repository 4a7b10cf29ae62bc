"""What vllm-ascend's settings mean for a decode engine: whether it can prefill, and how it preempts.

Everything here follows from the configuration, so the API server and the scheduler come to the same answer.
"""

import os
from importlib import metadata
from typing import Any

from vllm_ascend_kv.connectors.engine import uses_nz
from vllm_ascend_kv.memory.layout import Unsupported

# vllm-ascend keeps a decode engine's prefill weights only if a step can be larger than MLAPO takes.
MLAPO_MAX_TOKENS = 1024


def why_no_prefill(vllm_config: Any) -> str:
    """Why this engine must compute no prompt token but the last, and what would change that. Empty if it can."""
    is_decoder = vllm_config.kv_transfer_config.kv_role == "kv_consumer"
    if uses_nz(vllm_config):
        if not is_decoder:
            raise Unsupported("enable_kv_nz cannot prefill: it needs kv_role kv_consumer")
        return "with enable_kv_nz, a prefill writes the cache in another order than decoding reads it"
    if not is_decoder:
        return ""
    if _has_dropped_mla_weights(vllm_config):
        return (
            "vllm-ascend has freed the W8A8 weights that MLA's prefill needs, "
            f"since MLAPO is on and --max-num-batched-tokens is at most {MLAPO_MAX_TOKENS}"
        )
    if _has_dropped_sparse_weights(vllm_config):
        return "with enable_sparse_sfa_c8, vllm-ascend 0.23 has freed the weights that a prefill needs"
    if uses_recompute_scheduler(vllm_config) and vllm_config.model_config.is_moe and not _appends_prefills(vllm_config):
        return "with recompute_scheduler_enable, a mixture of experts is set up for decoding steps only"
    return ""


def uses_recompute_scheduler(vllm_config: Any) -> bool:
    """That scheduler ends a request for which blocks run out, unless a connector takes the request's KV."""
    is_decoder = vllm_config.kv_transfer_config.kv_role != "kv_producer"
    return is_decoder and _scheduler_has(vllm_config, "recompute_scheduler_enable", "Recompute")


def reports_ended_victims(vllm_config: Any) -> bool:
    """With fine-grained TP, the recompute scheduler ends its victim without a word to the client."""
    sizes = _additional(vllm_config).get("finegrained_tp_config") or {}
    return not any(str(size).isdecimal() and int(size) > 1 for size in sizes.values())


def _appends_prefills(vllm_config: Any) -> bool:
    return _scheduler_has(vllm_config, "decoder_append_prefill_enable", "AppendPrefill")


def _scheduler_has(vllm_config: Any, option: str, in_class_name: str) -> bool:
    """vllm-ascend takes a scheduler's option in two places, and operators may also name the class."""
    additional = _additional(vllm_config)
    value = (additional.get("scheduler_config") or {}).get(option, additional.get(option))
    return _is_on(value) or in_class_name in str(vllm_config.scheduler_config.scheduler_cls)


def _has_dropped_mla_weights(vllm_config: Any) -> bool:
    additional, model = _additional(vllm_config), vllm_config.model_config
    default = os.getenv("VLLM_ASCEND_ENABLE_MLAPO", "1") if _is_release_023() else True
    return (
        model.use_mla
        and not _is_sparse(model)
        and _is_on(additional.get("enable_mlapo", default))
        and (_is_release_023() or not _is_on(additional.get("mlapo_keep_prefill_weights")))
        and vllm_config.scheduler_config.max_num_batched_tokens <= MLAPO_MAX_TOKENS
        and _has_quantised_projections(vllm_config)
    )


def _has_dropped_sparse_weights(vllm_config: Any) -> bool:
    uses_c8 = _additional(vllm_config).get("enable_sparse_sfa_c8")
    return bool(uses_c8) and _is_release_023() and _is_sparse(vllm_config.model_config)


def _has_quantised_projections(vllm_config: Any) -> bool:
    """ModelSlim says how each weight is stored. With any other quantiser, the safe answer is yes."""
    if vllm_config.quant_config is None or not _release():
        return False
    kinds = getattr(vllm_config.quant_config, "quant_description", {})
    found = [str(kind) for name, kind in kinds.items() if ".q_a_proj." in name]
    return not found or any(kind.startswith("W8A8") for kind in found)


def _is_sparse(model: Any) -> bool:
    return hasattr(model.hf_text_config, "index_topk")


def _additional(vllm_config: Any) -> dict[str, Any]:
    return vllm_config.additional_config or {}


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true", "yes", "on", "t", "y")


def _release() -> str:
    """vllm-ascend's version, or nothing if it is not installed."""
    return next((found.version for found in metadata.distributions(name="vllm-ascend")), "")


def _is_release_023() -> bool:
    return _release().startswith("0.23.")
