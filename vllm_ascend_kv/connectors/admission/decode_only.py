"""What vllm-ascend's settings mean for an engine: whether it can prefill or decode, and how it preempts.

Everything here follows from the configuration, so the API server and the scheduler come to the same answer.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm_ascend_kv.connectors import compat, quantised
from vllm_ascend_kv.connectors.layers import uses_nz
from vllm_ascend_kv.memory.layout import Unsupported

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


# vllm-ascend keeps a decode engine's prefill weights only if a step can have more tokens than MLAPO, its fused
# kernel for MLA decoding, takes.
MLAPO_MAX_TOKENS = 1024


def why_no_prefill(vllm_config: VllmConfig) -> str:
    """Why this engine must compute no prompt token but the last, and what would change that. Empty if it can."""
    is_decoder = vllm_config.kv_transfer_config.kv_role == "kv_consumer"
    if uses_nz(vllm_config):
        if not is_decoder:
            raise Unsupported("enable_kv_nz cannot prefill: it needs kv_role kv_consumer")
        return "with enable_kv_nz, a prefill writes the cache in another order than decoding reads it"
    if not is_decoder:
        return ""
    if quantised.uses_c8(vllm_config):
        return "with a C8 cache, vllm-ascend computes attention only in decoding steps"
    if _has_int8_latent(vllm_config):
        return "with FA-quant, a prefill writes the cache without its scales"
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


def why_no_decode(vllm_config: VllmConfig) -> str:
    """Why this engine gives wrong tokens in a step where each request has one. Empty if it does not."""
    if quantised.uses_c8(vllm_config) and vllm_config.kv_transfer_config.is_kv_producer:
        return "with a C8 model, vllm-ascend skips a producer's attention in decoding steps"
    return ""


def computes_first_token(vllm_config: VllmConfig) -> bool:
    """Whether a prompt of one token counts as a decoding step. For MLA it always does."""
    return not quantised.uses_c8(vllm_config)


def require_sound_context_parallelism(vllm_config: VllmConfig) -> None:
    """Refuse what vllm-ascend admits beside context parallelism, and then answers with wrong tokens or dies of."""
    parallel = vllm_config.parallel_config
    if parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size == 1:
        return
    for is_set, name, why in (
        (quantised.uses_c8(vllm_config), "a C8 cache", "its C8 attention exchanges no tokens between ranks"),
        (_has_int8_latent(vllm_config), "an int8 FA-quant cache", "it would use that cache without its scales"),
        (uses_nz(vllm_config), "enable_kv_nz", "it would write and read the cache in different orders"),
    ):
        if is_set:
            raise Unsupported(f"vllm-ascend cannot combine context parallelism with {name}: {why}")
    _require_sound_sparse_pcp(vllm_config)


def _require_sound_sparse_pcp(vllm_config: VllmConfig) -> None:
    has_pcp = vllm_config.parallel_config.prefill_context_parallel_size > 1
    if not (has_pcp and _is_sparse(vllm_config.model_config) and compat.has_faulty_sparse_pcp()):
        return
    decodes = vllm_config.kv_transfer_config.is_kv_consumer
    uses_mlapo = _is_on(_additional(vllm_config).get("enable_mlapo", compat.mlapo_default()))
    remedies = {
        "--no-enable-prefix-caching": vllm_config.cache_config.enable_prefix_caching,
        "--no-enable-chunked-prefill": vllm_config.scheduler_config.enable_chunked_prefill,
        "recompute_scheduler_enable": decodes and not uses_recompute_scheduler(vllm_config),
        "enable_mlapo: false": decodes and uses_mlapo and not _has_quantised_projections(vllm_config),
    }
    if needed := [remedy for remedy, is_needed in remedies.items() if is_needed]:
        raise Unsupported(f"with sparse attention and PCP, vllm-ascend 0.23 needs {' and '.join(needed)}")


def uses_recompute_scheduler(vllm_config: VllmConfig) -> bool:
    """vllm-ascend's recompute scheduler ends a request for which blocks run out, unless a connector keeps its KV."""
    is_decoder = vllm_config.kv_transfer_config.kv_role != "kv_producer"
    return is_decoder and _scheduler_has(vllm_config, "recompute_scheduler_enable", "Recompute")


def reports_ended_victims(vllm_config: VllmConfig) -> bool:
    """Whether the recompute scheduler tells the client of a request that it ends. With fine-grained TP it does not."""
    sizes = _additional(vllm_config).get("finegrained_tp_config") or {}
    return not any(str(size).isdecimal() and int(size) > 1 for size in sizes.values())


def _appends_prefills(vllm_config: VllmConfig) -> bool:
    return _scheduler_has(vllm_config, "decoder_append_prefill_enable", "AppendPrefill")


def _scheduler_has(vllm_config: VllmConfig, option: str, in_class_name: str) -> bool:
    """vllm-ascend takes a scheduler's option in two places, and operators may also name the class."""
    additional = _additional(vllm_config)
    value = (additional.get("scheduler_config") or {}).get(option, additional.get(option))
    return _is_on(value) or in_class_name in str(vllm_config.scheduler_config.scheduler_cls)


def _has_int8_latent(vllm_config: VllmConfig) -> bool:
    """With FA-quant, a prefill engine keeps the model's dtype."""
    return (
        vllm_config.kv_transfer_config.kv_role == "kv_consumer"
        and quantised.uses_fa_quant(vllm_config)
        and compat.fa_quant_is_int8(vllm_config)
        and not _is_sparse(vllm_config.model_config)
    )


def _has_dropped_mla_weights(vllm_config: VllmConfig) -> bool:
    additional, model = _additional(vllm_config), vllm_config.model_config
    keeps_weights = compat.can_keep_mlapo_prefill_weights() and _is_on(additional.get("mlapo_keep_prefill_weights"))
    return (
        model.use_mla
        and not _is_sparse(model)
        and _is_on(additional.get("enable_mlapo", compat.mlapo_default()))
        and not keeps_weights
        and vllm_config.scheduler_config.max_num_batched_tokens <= MLAPO_MAX_TOKENS
        and _has_quantised_projections(vllm_config)
    )


def _has_dropped_sparse_weights(vllm_config: VllmConfig) -> bool:
    uses_c8 = _additional(vllm_config).get("enable_sparse_sfa_c8")
    return bool(uses_c8) and compat.sparse_c8_drops_prefill_weights() and _is_sparse(vllm_config.model_config)


def _has_quantised_projections(vllm_config: VllmConfig) -> bool:
    """Whether MLA's projections are W8A8. Only ModelSlim's checkpoints say; of other quantised ones, assume it."""
    if vllm_config.quant_config is None or not compat.has_ascend():
        return False
    kinds = getattr(vllm_config.quant_config, "quant_description", {})
    found = [str(kind) for name, kind in kinds.items() if ".q_a_proj." in name]
    return not found or any(kind.startswith("W8A8") for kind in found)


def _is_sparse(model: ModelConfig) -> bool:
    return hasattr(model.hf_text_config, "index_topk")


def _additional(vllm_config: VllmConfig) -> dict[str, Any]:
    return vllm_config.additional_config or {}


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true", "yes", "on", "t", "y")
