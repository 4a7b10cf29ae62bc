"""Tiny GLM5-next, Kimi K3 and MiniMax M3, whose layers keep several kinds of cache. Serve them in bfloat16."""

from harness.serving.models import SMALL_VOCAB_SIZE
from tests.support.models.checkpoints import checkpoint

_COMMON = {
    "vocab_size": SMALL_VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "dtype": "bfloat16",
}
_GLM5_NEXT = _COMMON | {
    "architectures": ["Glm5NextForCausalLM"],
    "model_type": "glm5_next_text",
    "layer_types": ["linear_attention", "indexed_attention"] * 2,
    "mlp_layer_types": ["dense"] * 4,
    "linear_num_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 0,
    "v_head_dim": 32,
    "mla_use_nope": True,
    "index_n_heads": 8,
    "index_kpool": 4,
    "index_topk": 32,  # So that short prompts depend on the indexer's cache.
    "rms_norm_eps": 1e-5,  # vllm-ascend takes this for KDA's norm, whatever the configuration says.
    "mhc": True,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 3,
    "num_nextn_predict_layers": 1,
}
_MINIMAX_M3 = _COMMON | {
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "model_type": "minimax_m3_vl_text",
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "minimax_m3_sparse", "minimax_m3_sparse"],
    "mlp_layer_types": ["dense"] * 3,
    "dense_intermediate_size": 128,
    "hidden_act": "swigluoai",
    "head_dim": 128,
    "rotary_dim": 64,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5},
    "index_n_heads": 4,
    "index_topk_blocks": 8,  # The least that CANN's fused choice takes. It matters after 1024 tokens.
}
_KIMI_TEXT = _COMMON | {
    "architectures": ["KimiLinearForCausalLM"],
    "linear_attn_config": {
        "num_heads": 2,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
    "mla_use_nope": True,
}
_KIMI_IMAGES = {  # vLLM reads this even under --language-model-only.
    "media_proc_cfg": {
        "merge_kernel_size": 2,
        "temporal_merge_kernel_size": 4,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
}
_KIMI_INDEXER = {
    "index_num_heads": 8,
    "index_head_dim": 128,
    "index_k_norm_type": "layernorm",
    "index_topk": 64,  # As many as the emulated indexer picks.
}


def glm5_next(**settings):
    return checkpoint("glm5-next", _GLM5_NEXT | settings, _fill_glm5_next)


def minimax_m3(**settings):
    return checkpoint("minimax-m3", _MINIMAX_M3 | settings, _fill_minimax_m3)


def kimi_k3(attention_layers=(2, 4)):
    return _kimi("K3", attention_layers, num_nextn_predict_layers=1)


def kimi_k31(attention_layers=(2, 4)):
    """K3 with sparse attention in place of dense MLA."""
    indexer = _KIMI_INDEXER | {"dsa_layers": attention_layers}
    return _kimi("K31", attention_layers, dsa_config=indexer, num_nextn_predict_layers=0)


def _kimi(version, attention_layers, **settings):
    """Layers are counted from one, and the others have KDA."""
    kinds = {"full_attn_layers": attention_layers, "kda_layers": sorted({1, 2, 3, 4} - {*attention_layers})}
    config = {
        "architectures": [f"Kimi{version}ForConditionalGeneration"],
        "model_type": f"kimi_{version.lower()}",
        "text_config": _KIMI_TEXT | {"linear_attn_config": _KIMI_TEXT["linear_attn_config"] | kinds, **settings},
    }
    return checkpoint(f"kimi-{version.lower()}", config, _fill_kimi, preprocessor_config=_KIMI_IMAGES)


def _fill_glm5_next(weights, config):
    hidden, streams, draft = config["hidden_size"], config["hc_mult"], config["num_hidden_layers"]
    _ends(weights, config)
    for index, kind in enumerate([*config["layer_types"], "indexed_attention"]):
        layer = f"model.layers.{index}"
        all_but_attention(weights, layer, config)
        if kind == "linear_attention":
            _delta_attention(weights, f"{layer}.self_attn", hidden, config["linear_num_heads"], "fg")
        else:
            latent_attention(weights, f"{layer}.self_attn", config)
            _indexer(weights, indexer := f"{layer}.self_attn.indexer", config, config["index_n_heads"])
            weights.normal(f"{indexer}.index_kpool_compress_ape", config["index_kpool"], 128)
            weights.normal(f"{indexer}.index_kpool_compress_gate", 128, hidden, deviation=hidden**-0.5)
        for part in ("attn", "ffn") * (index != draft):
            shares, inputs = (2 + streams) * streams, streams * hidden
            weights.normal(f"{layer}.hc_{part}_fn", shares, inputs, deviation=inputs**-0.5)
            weights.normal(f"{layer}.hc_{part}_base", shares)
            weights.normal(f"{layer}.hc_{part}_scale", 3, deviation=0.1, mean=0.5)
    _draft_inputs(weights, f"model.layers.{draft}", hidden)


def _fill_minimax_m3(weights, config):
    """Its norms scale by one more than their weights."""
    hidden, size = config["hidden_size"], config["head_dim"]
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"], "v": config["num_key_value_heads"]}
    _ends(weights, config)
    for index, kind in enumerate(config["layer_types"]):
        layer = f"model.layers.{index}"
        all_but_attention(weights, layer, config, norm_weight=0)
        indexer = {"index_q": config["index_n_heads"], "index_k": 1} if kind == "minimax_m3_sparse" else {}
        for part, count in (heads | indexer).items():
            weights.linear(f"{layer}.self_attn.{part}_proj", count * size, hidden)
            if part != "v":
                weights.norm(f"{layer}.self_attn.{part}_norm", size, 0.6)  # Sharp, so that single tokens matter.
        weights.row_parallel(f"{layer}.self_attn.o_proj", hidden, heads["q"] * size)
        if indexer:  # For an int8 cache.
            weights.normal(f"{layer}.self_attn.fa_v.scale", heads["v"] * size, deviation=0.002, mean=0.03)


def _fill_kimi(weights, config):
    config = config["text_config"]
    hidden, layers, kda = config["hidden_size"], config["num_hidden_layers"], config["linear_attn_config"]
    _ends(weights, config)
    for index in range(layers + config["num_nextn_predict_layers"]):
        layer = f"model.layers.{index}"
        all_but_attention(weights, layer, config)
        if index + 1 in kda["kda_layers"]:
            _delta_attention(weights, f"{layer}.self_attn", hidden, kda["num_heads"], "f")
            weights.linear(f"{layer}.self_attn.g_proj", kda["num_heads"] * kda["head_dim"], hidden)
        else:
            latent_attention(weights, f"{layer}.self_attn", config)
            if "dsa_config" in config:
                _indexer(weights, f"{layer}.self_attn.indexer", config, config["dsa_config"]["index_num_heads"])
        if index == layers:
            _draft_inputs(weights, layer, hidden)
    for name in list(weights):
        weights[f"language_model.{name}"] = weights.pop(name)


def all_but_attention(weights, layer, config, norm_weight=1.0):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    weights.norm(f"{layer}.input_layernorm", hidden, norm_weight)
    weights.norm(f"{layer}.post_attention_layernorm", hidden, norm_weight)
    weights.linear(f"{layer}.mlp.gate_proj", inner, hidden)
    weights.linear(f"{layer}.mlp.up_proj", inner, hidden)
    weights.row_parallel(f"{layer}.mlp.down_proj", hidden, inner, 0.5)


def _draft_inputs(weights, layer, hidden):
    weights.linear(f"{layer}.eh_proj", hidden, 2 * hidden)
    for name in ("enorm", "hnorm", "shared_head.norm"):
        weights.norm(f"{layer}.{name}", hidden)


def _indexer(weights, name, config, heads, size=128):
    hidden = config["hidden_size"]
    weights.linear(f"{name}.wq_b", heads * size, config["q_lora_rank"])
    weights.linear(f"{name}.wk", size, hidden)
    weights.linear(f"{name}.weights_proj", heads, hidden)
    weights.norm(f"{name}.k_norm", size)
    weights.normal(f"{name}.k_norm.bias", size, deviation=0.1)


def _delta_attention(weights, name, hidden, heads, low_rank_gates, size=128):
    """Kimi Delta Attention, whose state here remembers some tens of tokens."""
    for part in "qkv":
        weights.linear(f"{name}.{part}_proj", heads * size, hidden)
        weights.normal(f"{name}.{part}_conv1d.weight", heads * size, 1, 4, deviation=0.5)
    for gate in low_rank_gates:
        weights.linear(f"{name}.{gate}_a_proj", size, hidden)
        weights.linear(f"{name}.{gate}_b_proj", heads * size, size)
    weights.linear(f"{name}.b_proj", heads, hidden)
    weights.normal(f"{name}.A_log", heads, deviation=0.1)
    weights.normal(f"{name}.dt_bias", heads * size, mean=-6.0)
    weights.norm(f"{name}.o_norm", size)
    weights.row_parallel(f"{name}.o_proj", hidden, heads * size)


def latent_attention(weights, name, config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, rank = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    weights.linear(f"{name}.q_a_proj", q_rank, hidden)
    weights.norm(f"{name}.q_a_layernorm", q_rank)
    weights.linear(f"{name}.q_b_proj", heads * (plain + rope), q_rank, 1.6)  # Sharp, so that single tokens matter.
    weights.linear(f"{name}.kv_a_proj_with_mqa", rank + rope, hidden)
    weights.norm(f"{name}.kv_a_layernorm", rank)
    weights.linear(f"{name}.kv_b_proj", heads * (plain + value), rank)
    weights.row_parallel(f"{name}.o_proj", hidden, heads * value)


def _ends(weights, config):
    """What comes before and after the layers."""
    weights.normal("model.embed_tokens.weight", config["vocab_size"], config["hidden_size"])
    weights.norm("model.norm", config["hidden_size"])
    weights.normal("lm_head.weight", config["vocab_size"], config["hidden_size"], deviation=0.2)
