"""Every field of vLLM's and vllm-ascend's configuration and of a request, classed by its effect on the KV.

A field decides the KV if it changes what the model computes. The choice of a kernel, a batch shape or a split over
devices changes only the rounding, and P and D differ in those on purpose. A test fails if an installed release has a
field that is missing here.
"""

import enum
import json
from collections.abc import Mapping
from typing import Any, NamedTuple


class Effect(enum.Enum):
    """Which KV a field decides, and so where it is compared."""

    ALL = "every prompt's: part of the engine's fingerprint"
    ADAPTED = "that of prompts with an adapter: part of the adapter's identity"
    MEDIA = "that of prompts with media: part of each item's identity"
    DERIVED = "decides it, and is read by the code that builds the fingerprint or the prompt's digest"
    LAYOUT = "decides how it is stored, which the handshake and the pool's keys take from the tensors"
    REFUSED = "would decide it, and is refused at start-up"
    NONE = "does not decide it"


class Fields(NamedTuple):
    """Fields with one effect for one reason.

    Those that enter an identity as they are come with their defaults, at which they are left out. Classing a further
    field as deciding therefore keeps the pool keys of all engines that do not set it.
    """

    effect: Effect
    reason: str
    defaults: Mapping[str, Any]


def _fields(effect: Effect, reason: str, names: str = "", **defaults: Any) -> Fields:
    return Fields(effect, reason, dict.fromkeys(names.split()) | defaults)


ALL, ADAPTED, MEDIA, DERIVED, LAYOUT, REFUSED, NONE = Effect

# fmt: off
TABLES: dict[str, list[Fields]] = {
    "ModelConfig": [
        _fields(ALL, "choose other code for the model", "code_revision model_class_overrides", config_format="auto"),
        _fields(ALL, "change the number format", "quantization_config override_attention_dtype"),
        _fields(DERIVED, "lead to the weights and config.json", """model model_weights revision hf_config hf_text_config
            hf_config_path hf_overrides word_embeddings_untied_by_checkpoint"""),
        _fields(DERIVED, "change the arithmetic", "dtype quantization disable_sliding_window"),
        _fields(DERIVED, "switch LongRoPE or temperature tuning",
            "max_model_len generation_config override_generation_config"),
        _fields(DERIVED, "has a table of its own", "multimodal_config"),
        _fields(REFUSED, "sleep remaps the cache", "enable_sleep_mode"),
        _fields(NONE, "act before the tokens exist", """tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init
            io_processor_plugin renderer_num_workers"""),
        _fields(NONE, "act after the last layer", """runner convert pooler_config seed max_logprobs logprobs_mode
            logits_processors masked_token_ids use_fp64_gumbel return_sampling_mask enable_trace_replay
            enable_return_routed_experts"""),
        _fields(NONE, "only permit or name things", """trust_remote_code hf_token allowed_local_media_path
            allowed_media_domains allow_deprecated_quantization enable_prompt_embeds served_model_name
            is_submodel_config spec_target_max_model_len"""),
        _fields(NONE, "choose kernels", "enforce_eager disable_cascade_attn model_impl"),
        _fields(NONE, "manage memory", """enable_cumem_allocator sleep_mode_backend sleep_mode_offload_cudagraph
            sleep_preserve_parameter_names enable_nccl_comm_suspend checkpoint_prepare_on_startup"""),
    ],
    "MultiModalConfig": [
        _fields(MEDIA, "change the encoder's input, unseen by vLLM's hash", "mm_processor_kwargs media_io_kwargs"),
        _fields(MEDIA, "drop some of the encoder's output", "video_pruning_rate", video_pruning_method="evs"),
        _fields(MEDIA, "quantise the encoder", "mm_encoder_attn_dtype mm_encoder_fp8_scale_path"),
        _fields(DERIVED, "decide how vLLM names media", "mm_hasher_algorithm mm_processor_cache_gb"),
        _fields(NONE, "only permit inputs", """language_model_only limit_per_prompt enable_mm_embeds mm_encoder_only
            allow_missing_mm_embeddings"""),
        _fields(NONE, "acts before the tokens exist", "interleave_mm_strings"),
        _fields(NONE, "choose kernels", "mm_encoder_tp_mode mm_encoder_attn_backend mm_device_do_normalize"),
        _fields(NONE, "write a calibration file", "mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin"),
        _fields(NONE, "manage memory", """mm_processor_cache_type mm_shm_cache_max_object_size_mb
            mm_shm_cache_buffer_name skip_mm_profiling mm_tensor_ipc mm_ipc_gpu_memory_gb"""),
    ],
    "CacheConfig": [
        _fields(DERIVED, "change the arithmetic", "cache_dtype sliding_window"),
        _fields(LAYOUT, "set shapes and dtypes", """block_size kv_cache_layout kv_cache_dtype_skip_layers
            mamba_block_size mamba_cache_dtype mamba_ssm_cache_dtype mamba_page_size_padded skip_page_size_padded
            effective_attention_block_size is_attention_free"""),
        _fields(REFUSED, "where they leave state outside the cache", """calculate_kv_scales kv_sharing_fast_prefill
            use_replayssm replayssm_buffer_len swa_bounded_replay mamba_cache_mode"""),
        _fields(NONE, "rolls drafts back", "use_kda_recoverssm"),
        _fields(NONE, "decide what vLLM keeps", """enable_prefix_caching prefix_caching_hash_algo prefix_match_unit
            prefix_cache_retention_interval enable_mamba_shared_prefix_checkpoint hash_block_size
            cache_hit_alignment_tokens kv_offloading_size kv_offloading_backend"""),
        _fields(NONE, "size the cache", """gpu_memory_utilization num_gpu_blocks_override num_gpu_blocks num_cpu_blocks
            kv_cache_size_tokens kv_cache_max_concurrency kv_cache_memory_bytes enable_extensible_kv_cache"""),
        _fields(NONE, "record who chose a value", "user_specified_block_size user_specified_mamba_block_size"),
    ],
    "LoRAConfig": [
        _fields(ADAPTED, "choose which of its tensors apply, and how", """target_modules enable_embedding_modules
            enable_tower_connector_lora enable_mixed_moe_lora_format enable_moe_shared_loras"""),
        _fields(ADAPTED, "rounds it; by default the model's dtype", "lora_dtype"),
        _fields(NONE, "picks an adapter, which the request then names", "default_mm_loras"),
        _fields(NONE, "set limits", "max_lora_rank max_expert_lora_rank max_loras max_cpu_loras max_lora_cls_labels"),
        _fields(NONE, "choose kernels", "split_k_reduction fully_sharded_loras specialize_active_lora"),
    ],
    "SpeculativeConfig": [
        _fields(LAYOUT, "add draft layers, which are matched by name",
            "method custom_method kv_cache_dtype draft_tensor_parallel_size draft_decode_context_parallel_size"),
        _fields(NONE, "change only the drafts, which the model verifies", """model subfolder revision code_revision
            quantization draft_lm_head_quantization max_model_len enforce_eager moe_backend attention_backend
            tensor_parallel_size draft_enable_eplb resolved_draft_num_redundant_experts draft_model_config
            draft_parallel_config draft_load_config num_speculative_tokens num_speculative_tokens_per_batch_size
            index_share_for_mtp_iteration use_local_argmax_reduction parallel_drafting disable_padded_drafter_batch
            prefill_context_kv_only draft_sample_method dspark_draft_topk xpress_topc speculator_options
            prompt_lookup_max prompt_lookup_min suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests
            suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor suffix_decoding_min_token_prob"""),
        _fields(NONE, "choose tokens, not their KV", """rejection_sample_method synthetic_acceptance_rates
            synthetic_acceptance_length enable_adaptive_verification fly_window_size fly_entropy_threshold
            fly_entropy_top_k"""),
        _fields(NONE, "repeat the engine's own", "target_model_config target_parallel_config"),
    ],
    "AttentionConfig": [
        _fields(ALL, "lets tokens see later ones", "use_non_causal"),
        _fields(LAYOUT, "set the indexer's dtype", "indexer_kv_dtype use_fp4_indexer_cache"),
        _fields(REFUSED, "keeps the cache on the host", "hisparse_config"),
        _fields(NONE, "choose kernels and their inner precision", """backend backend_per_kind mla_prefill_backend
            minimax_m3_msa_decode_backend flash_attn_version use_trtllm_attention trtllm_ragged_backend
            use_prefill_decode_attention disable_flashinfer_q_quantization use_prefill_query_quantization
            indexer_sparse_logits indexer_logits_dtype sparse_mla_force_mqa"""),
        _fields(NONE, "split the work", """flash_attn_max_num_splits_for_cuda_graph tokenspeed_mla_min_split_kv
            tq_max_kv_splits_for_cuda_graph indexer_decode_cp minimax_m3_indexer_cp sparse_mla_shard_q
            sparse_mla_shard_q_mode sparse_mla_shard_q_min_tokens sparse_mla_prefill_workspace_factor
            flex_attn_block_m flex_attn_block_n flex_attn_q_block_size flex_attn_kv_block_size"""),
    ],
    "additional_config": [
        _fields(ALL, "requantises an FP8 checkpoint", fp8_mode="mxfp8"),
        _fields(ALL, "replace the router's choice of experts", "enable_force_eplb", force_eplb_peak_to_mean=1.0),
        _fields(LAYOUT, "set the cache's order or dtype", """enable_kv_nz enable_sparse_sfa_c8 enable_sparse_li_c8
            enable_sparse_li_c4 enable_sparse_sfa_turboquant c8_enable_reshape_optim"""),
        _fields(REFUSED, "leave state outside the cache",
            "enable_kvpp kvpp_config hamming_sparse enable_hamming_sparse sparse_kv_offload_config"),
        _fields(NONE, "choose kernels and graphs", """ascend_compilation_config ascend_fusion_config xlite_graph_config
            enable_npugraph_ex enable_static_kernel enable_super_kernel fuse_allreduce_rms enable_mlapo
            mlapo_keep_prefill_weights weight_nz_mode pa_shape_list gdn_prefill_backend kda_prefill_backend
            gdn_internal_prefill_checkpoints sfa_dcp_force_tmajor_restore enable_transpose_kv_cache_by_block
            weight_prefetch_config rl_config"""),
        _fields(NONE, "split the work and carry it between devices", """finegrained_tp_config layer_sharding
            enable_flashcomm1 enable_flashcomm2_parallel_size enable_sp_by_pass enable_dsa_cp enable_matmul_allreduce
            enable_pcp_o_proj_weight_sharding enable_pcp_embedding_lmhead_weight_sharding dp_allreduce_on_npu
            quantized_all_reduce_config combine_quant_mode enable_prefill_mc2 enable_fused_mc2 mc2_comm_alg
            enable_mc2_hierarchy_comm mega_moe_max_tokens megamoe_shared_expert_fusion multistream_overlap_gate
            multistream_overlap_shared_expert multistream_dsv4_dsa_overlap multistream_engram_overlap
            pd_tp_ratio pd_head_ratio num_head_replica"""),
        _fields(NONE, "place weights", "eplb_config enable_shared_expert_dp mix_placement shared_engram"),
        _fields(NONE, "limit the experts of drafts only", "expert_offload_config dspark_expert_pool"),
        _fields(NONE, "schedule", """scheduler_config enable_balance_scheduling recompute_scheduler_enable
            short_request_first_config batch_job_sched_config SLO_limits_for_dynamic_batch profiling_chunk_config"""),
        _fields(NONE, "sample", "rejection_sampler_config enable_async_exponential enable_reduce_sample"),
        _fields(NONE, "run and observe the process", """refresh enable_cpu_binding ascend_warmup_config ascend_log_path
            enable_sleep_mode_extra_cleanup npu_op_timeout_seconds dump_config dump_config_path kv_pool_range_debug
            msmonitor_use_daemon torch_npu_profiler_with_stack runtime_config runtime_config_path
            runtime_config_hot_reload runtime_dump_dir runtime_report_dir"""),
    ],
    "EngineCoreRequest": [
        _fields(DERIVED, "are the model's input",
            "prompt_token_ids prompt_embeds prompt_is_token_ids mm_features lora_request"),
        _fields(DERIVED, "keeps tenants apart", "cache_salt"),
        _fields(DERIVED, "rewrites its tokens, so the store passes it by", "resumable"),
        _fields(DERIVED, "shifts positions by mrope_position_delta; the rest acts on logits", "sampling_params"),
        _fields(NONE, "act after the last layer", "pooling_params reasoning_ended reasoning_parser_kwargs"),
        _fields(NONE, "name, route and order it", """request_id external_req_id session_id arrival_time priority
            data_parallel_rank client_index current_wave trace_headers abort_immediately kv_hints block_hashes"""),
    ],
    "MultiModalFeatureSpec": [
        _fields(DERIVED, "are the item and its place", "data identifier mm_position"),
        _fields(NONE, "follow from the identifier", "modality mm_hash"),
        _fields(NONE, "say how the data travels", "skip_mm_cache is_metadata_only"),
    ],
    "LoRARequest": [
        _fields(DERIVED, "lead to the adapter's content",
            "lora_path lora_int_id load_inplace is_3d_lora_weight tensorizer_config_dict"),
        _fields(NONE, "are labels", "lora_name base_model_name"),
    ],
    # adapter_config.json, as far as vLLM reads it.
    "PEFTHelper": [
        _fields(ADAPTED, "scale it", "r lora_alpha use_rslora rank_pattern alpha_pattern"),
        _fields(REFUSED, "where vLLM does not implement them", """bias lora_bias use_dora use_bdlora use_qalora
            init_lora_weights alora_invocation_tokens layer_replication"""),
        _fields(NONE, "repeat what the tensors' names say", "target_modules modules_to_save task_type"),
        _fields(NONE, "are set by vLLM", "vllm_lora_scaling_factor vllm_max_position_embeddings"),
    ],
}
# fmt: on


def deciding(table: str, effect: Effect, values: Mapping[str, Any]) -> dict[str, str]:
    """Those of `values` that have this effect and are neither empty nor at their default, as text."""
    return {
        name: json.dumps(values[name], sort_keys=True, default=repr)
        for fields in TABLES[table]
        if fields.effect is effect
        for name, default in fields.defaults.items()
        if values.get(name) and values[name] != default
    }
