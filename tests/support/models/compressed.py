"""Tiny DeepSeek V4 and V4.1, with the published checkpoints' names. Their caches have the real widths and windows."""

from harness.serving.models import SMALL_VOCAB_SIZE
from tests.support.models.checkpoints import checkpoint

_COMMON = {
    "vocab_size": SMALL_VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 32,
    "o_lora_rank": 32,
    "o_groups": 2,
    "sliding_window": 128,
    "index_n_heads": 8,
    "index_head_dim": 128,
    "index_topk": 16,  # So that short prompts depend on the indexer's cache.
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hidden_act": "silu",
    "hc_mult": 4,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 16384,
    "rope_theta": 10000.0,
    "compress_rope_theta": 160000.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 1.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 16384,
    },
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}
_V4 = _COMMON | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "compress_ratios": [0, 4, 128, 4, 0],  # The last is the draft's.
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 1,
}
_V41_TEXT = _COMMON | {
    "compress_ratios": [0, 2, 2, 1, 0],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3],
    "engram_layer_ids": [],
    "candidate_source_layer_id": 4,  # No layer.
    "candidate_topk_blocks": 8,
    "candidate_block_size": 8,
    "num_hash_layers": 0,
}
# Settings for either model, which give it a DSpark draft in the place of MTP.
DSPARK = {
    "num_nextn_predict_layers": 1,
    "n_mtp_layers": 1,
    "dspark_block_size": 3,
    "dspark_target_layer_ids": [2, 3],
    "dspark_markov_rank": 8,
    "dspark_noise_token_id": 3,
    "dspark_n_routed_experts": 4,
}


def deepseek_v4(**settings):
    return checkpoint("deepseek-v4", _V4 | settings, _fill_v4)


def deepseek_v41(**settings):
    text = _V41_TEXT | settings
    config = {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41", "text_config": text}
    return checkpoint("deepseek-v41", config, _fill_v41)


def _fill_v4(weights, config):
    hidden, width, index_width = config["hidden_size"], config["head_dim"], config["index_head_dim"]
    _backbone(weights, config)
    _stream_mixer(weights, config, "hc_head", config["hc_mult"], 1)
    for layer, ratio in enumerate(config["compress_ratios"]):
        attention = f"layers.{layer}.attn"
        if ratio:
            _compressor(weights, f"{attention}.compressor", hidden, width, ratio)
        if ratio == 4:
            _indexer(weights, config, f"{attention}.indexer")
            _compressor(weights, f"{attention}.indexer.compressor", hidden, index_width, ratio)
    _layer(weights, config, "mtp.0")
    _stream_mixer(weights, config, "mtp.0.hc_head", config["hc_mult"], 1)
    if "dspark_block_size" in config:
        return _dspark(weights, config)
    for name in ("e", "h"):
        weights.linear(f"mtp.0.{name}_proj", hidden, hidden)
        weights.norm(f"mtp.0.{name}norm", hidden)
    for name, shared in (("norm", "norm"), ("head", "head"), ("emb.tok_emb", "embed")):
        weights[f"mtp.0.{name}.weight"] = weights[f"{shared}.weight"].clone()


def _fill_v41(weights, config):
    config = config["text_config"]
    hidden, width, index_width = config["hidden_size"], config["head_dim"], config["index_head_dim"]
    _backbone(weights, config)
    for layer in config["kv_source_layer_ids"]:
        attention = f"layers.{layer}.attn"
        for name in ("wkv", "wgate")[: config["compress_ratios"][layer]]:
            weights.linear(f"{attention}.compressor.{name}", width, hidden)
        weights.norm(f"{attention}.compressor.norm", width, 2)
        _indexer(weights, config, f"{attention}.indexer")
        weights.linear(f"{attention}.indexer.wk", index_width, width)
        weights.norm(f"{attention}.indexer.k_norm", index_width)
    if "dspark_block_size" in config:
        _layer(weights, config, "mtp.0")
        _dspark(weights, config)


def _dspark(weights, config):
    """All of the draft but its decoder layer."""
    hidden, rank = config["hidden_size"], config["dspark_markov_rank"]
    weights.linear("mtp.0.main_proj", hidden, hidden * len(config["dspark_target_layer_ids"]))
    for name in ("main_norm", "norm"):
        weights.norm(f"mtp.0.{name}", hidden)
    for name in ("w1", "w2"):
        weights.linear(f"mtp.0.markov_head.markov_{name}", config["vocab_size"], rank)
    weights.linear("mtp.0.confidence_head.proj", 1, hidden + rank)


def _backbone(weights, config):
    weights.normal("embed.weight", config["vocab_size"], config["hidden_size"])
    weights.normal("head.weight", config["vocab_size"], config["hidden_size"], deviation=0.2)
    weights.norm("norm", config["hidden_size"])
    for layer in range(config["num_hidden_layers"]):
        _layer(weights, config, f"layers.{layer}", is_hashed=layer < config["num_hash_layers"])


def _layer(weights, config, layer, is_hashed=False):
    import torch

    hidden, heads, width = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    q_rank, o_rank = config["q_lora_rank"], config["o_groups"] * config["o_lora_rank"]
    for part in ("attn", "ffn"):
        weights.norm(f"{layer}.{part}_norm", hidden)
        _stream_mixer(weights, config, f"{layer}.hc_{part}", (2 + config["hc_mult"]) * config["hc_mult"], 3)
    weights.normal(f"{layer}.attn.attn_sink", heads)
    weights.linear(f"{layer}.attn.wq_a", q_rank, hidden)
    weights.norm(f"{layer}.attn.q_norm", q_rank)
    weights.linear(f"{layer}.attn.wq_b", heads * width, q_rank)
    weights.linear(f"{layer}.attn.wkv", width, hidden)
    weights.norm(f"{layer}.attn.kv_norm", width, 1.5)
    weights.linear(f"{layer}.attn.wo_a", o_rank, heads * width // config["o_groups"])
    weights.row_parallel(f"{layer}.attn.wo_b", hidden, o_rank)

    experts, inner = config["n_routed_experts"], config["moe_intermediate_size"]
    weights.linear(f"{layer}.ffn.gate", experts, hidden)
    if is_hashed:
        choices = torch.arange(config["vocab_size"])[:, None] + torch.arange(config["num_experts_per_tok"])
        weights[f"{layer}.ffn.gate.tid2eid"] = choices % experts
    else:
        weights.normal(f"{layer}.ffn.gate.bias", experts, deviation=0.1)
    for expert in ("shared_experts", *(f"experts.{index}" for index in range(experts))):
        for name in ("w1", "w3"):
            weights.linear(f"{layer}.ffn.{expert}.{name}", inner, hidden, gain=0.5)
        weights.row_parallel(f"{layer}.ffn.{expert}.w2", hidden, inner, gain=0.5)
    for index in range(experts):  # Under expert parallelism too, each output then comes from one of two ranks.
        weights[f"{layer}.ffn.experts.{index}.w2.weight"][2 * index // experts :: 2] = 0


def _stream_mixer(weights, config, name, outputs, scales):
    inputs = config["hc_mult"] * config["hidden_size"]
    weights.normal(f"{name}_fn", outputs, inputs, deviation=inputs**-0.5)
    weights.normal(f"{name}_base", outputs)
    weights.normal(f"{name}_scale", scales, deviation=0.1, mean=0.5)


def _compressor(weights, name, hidden, width, ratio):
    state_width = width * (2 if ratio == 4 else 1)
    weights.normal(f"{name}.ape", ratio, state_width)
    weights.linear(f"{name}.wkv", state_width, hidden)
    weights.linear(f"{name}.wgate", state_width, hidden)
    weights.norm(f"{name}.norm", width, 2)  # Larger than the window's rows, so that these few matter.


def _indexer(weights, config, name):
    weights.linear(f"{name}.wq_b", config["index_n_heads"] * config["index_head_dim"], config["q_lora_rank"])
    weights.linear(f"{name}.weights_proj", config["index_n_heads"], config["hidden_size"])
