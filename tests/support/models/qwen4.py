"""A tiny Qwen4Exp, the architecture of Qwen3.8-Flash-Next and Qwen4-35B-A3B. Serve it in bfloat16, without media."""

from harness.serving.models import SMALL_VOCAB_SIZE
from tests.support.models.checkpoints import Weights, checkpoint

_NGRAM_ROWS = 512  # The four heads' primes from 101 on, rounded up.
_LAST_ATTENTION = "model.language_model.layers.3.self_attn"
_TEXT = {
    "model_type": "qwen4_exp_text",
    "vocab_size": SMALL_VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
    "max_position_embeddings": 4096,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "output_gate_type": "sigmoid",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "hc_count": 4,
    "hc_lowrank": 16,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 1,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 32,  # So that short prompts depend on the indexer's cache.
    "indexer_compress_ratio": 4,
    "mtp_num_hidden_layers": 1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}


def qwen4(**settings):
    return checkpoint("qwen4", _config(settings), _fill)


def qwen4_int8():
    """With the int8 cache of the W4A8C8 checkpoints, and unquantised weights.

    A prefill engine attends to its step's K and V before it rounds them, and no other engine does. So that they all
    store the same, only the last layer's cache is in int8.
    """
    config = _config({})
    _fill(weights := Weights(), config)
    description = dict.fromkeys(weights, "FLOAT") | {
        f"{_LAST_ATTENTION}.quant_type": "QK_INT8_DYNAMIC_V_INT8_PER_CHANNEL",
        f"{_LAST_ATTENTION}.indexer.quant_type": "QK_INT8_DYNAMIC",
    }
    return checkpoint("qwen4-int8", config, _fill_int8, quant_model_description=description)


def _config(settings):
    return {
        "architectures": ["Qwen4ExpForConditionalGeneration"],
        "model_type": "qwen4_exp",
        "text_config": _TEXT | settings,
        "vision_config": _VISION,
    }


def _fill(weights, config):
    """All norms but GDN's scale by one more than their weights."""
    config = config["text_config"]
    hidden, model = config["hidden_size"], "model.language_model"
    weights.normal(f"{model}.embed_tokens.weight", config["vocab_size"], hidden)
    weights.normal("lm_head.weight", config["vocab_size"], hidden, deviation=0.4)
    for index, kind in enumerate(config["layer_types"]):
        _layer(weights, f"{model}.layers.{index}", kind, config)
    for number in config["ple_layer_ids"]:
        _ngram_embedding(weights, f"{model}.layers.{number - 1}.ple", config)
    _layer(weights, "mtp.layers.0", "full_attention", config)
    for part, size in (("embedding", hidden), ("hidden", hidden * config["hc_count"])):
        weights.linear(f"mtp.fc_{part}", hidden, hidden)
        weights.norm(f"mtp.pre_fc_norm_{part}", size, 0)
    for owner in (model, "mtp"):
        _stream_mixer(weights, f"{owner}.hyper_connection_mixer", config)


def _fill_int8(weights, config):
    _fill(weights, config)
    channels = _TEXT["num_key_value_heads"] * _TEXT["head_dim"]
    weights.normal(name := f"{_LAST_ATTENTION}.fa_v.scale", channels, deviation=0.002, mean=0.03)
    weights[name] = weights[name].float()


def _layer(weights, name, kind, config):
    for part in ("attn", "mlp"):
        _stream_mixer(weights, mixer := f"{name}.{part}_hyper_connection", config)
        weights.linear(f"{mixer}.block_inject_weight", config["hc_count"], config["hc_count"] * config["hidden_size"])
    if kind == "linear_attention":
        _delta_net(weights, f"{name}.linear_attn", config)
    else:
        _sparse_attention(weights, f"{name}.self_attn", config)
    _experts(weights, f"{name}.mlp", config)


def _stream_mixer(weights, name, config):
    width = config["hc_count"] * config["hidden_size"]
    weights.norm(f"{name}.hc_norm", width, 1)  # Twice the usual, since the gates halve it.
    weights.linear(f"{name}.input_mix_weight_down", config["hc_lowrank"], width)
    weights.linear(f"{name}.input_mix_weight_up", width, config["hc_lowrank"])


def _ngram_embedding(weights, name, config):
    hidden, width = config["hidden_size"], config["hc_count"] * config["hidden_size"]
    heads = 2 * config["heads_per_ngram"]  # Of pairs and of triples.
    weights.normal(f"{name}.ple_embedding.ngram_embedding.shard_0.weight", _NGRAM_ROWS, hidden // heads)
    weights.linear(f"{name}.key_proj", width, hidden)
    weights.linear(f"{name}.value_proj", hidden, hidden)
    for part in ("key", "query", "conv"):
        weights.norm(f"{name}.norm_{part}", width, 0)
    weights.normal(f"{name}.conv1d.weight", width, 1, 4, deviation=0.5)


def _delta_net(weights, name, config, size=128):
    """Its state remembers some tens of tokens."""
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    channels = (2 * config["linear_num_key_heads"] + heads) * size
    for part, outputs in {"qkv": channels, "z": heads * size, "a": heads, "b": heads}.items():
        weights.linear(f"{name}.in_proj_{part}", outputs, hidden)
    weights.normal(f"{name}.conv1d.weight", channels, 1, 4, deviation=0.5)
    weights.normal(f"{name}.A_log", heads, deviation=0.1)
    weights.normal(f"{name}.dt_bias", heads, deviation=0.1, mean=-4.0)
    weights.norm(f"{name}.norm", size)
    weights.row_parallel(f"{name}.out_proj", hidden, heads * size)


def _sparse_attention(weights, name, config):
    hidden, size, heads = config["hidden_size"], config["head_dim"], config["num_attention_heads"]
    weights.linear(f"{name}.q_proj", 2 * heads * size, hidden)  # Each head has a gate.
    for part in "kv":
        weights.linear(f"{name}.{part}_proj", config["num_key_value_heads"] * size, hidden)
    weights.linear(f"{name}.indexer.index_qk_proj", (config["indexer_n_heads"] + 1) * 128, hidden)
    for part in "qk":
        weights.norm(f"{name}.{part}_norm", size, 0.2)
        weights.norm(f"{name}.indexer.{part}_layernorm", 128, 0)
    weights.row_parallel(f"{name}.o_proj", hidden, heads * size, 2.0)


def _experts(weights, name, config):
    hidden, inner = config["hidden_size"], config["moe_intermediate_size"]
    weights.linear(f"{name}.gate", config["num_experts"], hidden)
    weights.linear(f"{name}.shared_expert_gate", 1, hidden)
    for expert in ("shared_expert", *(f"experts.{index}" for index in range(config["num_experts"]))):
        weights.linear(f"{name}.{expert}.gate_proj", inner, hidden)
        weights.linear(f"{name}.{expert}.up_proj", inner, hidden)
        weights.row_parallel(f"{name}.{expert}.down_proj", hidden, inner, 0.5)
    weights[f"{name}.shared_expert.down_proj.weight"].zero_()  # Under TP, its share would be rounded once more.
