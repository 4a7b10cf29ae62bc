"""A tiny Llama 4 without experts. Three of its four layers attend only within a chunk of the sequence."""

from harness.serving.models import SMALL_VOCAB_SIZE
from tests.support.models.checkpoints import checkpoint

CHUNK = 256
_CONFIG = {
    "architectures": ["Llama4ForCausalLM"],
    "model_type": "llama4_text",
    "vocab_size": SMALL_VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "intermediate_size_mlp": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "attention_chunk_size": CHUNK,
    "no_rope_layers": [1, 1, 1, 0],
    "interleave_moe_layer_step": 5,
    "attn_temperature_tuning": False,
    "use_qk_norm": False,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}


def chunked_model():
    return checkpoint("chunked", _CONFIG, _fill)


def _fill(weights, config):
    hidden, inner, words = config["hidden_size"], config["intermediate_size_mlp"], config["vocab_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    weights.normal("model.embed_tokens.weight", words, hidden)
    weights.normal("model.norm.weight", hidden)
    weights.normal("lm_head.weight", words, hidden, deviation=0.2)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        for name, outputs, gain in (("q", queries, 1.6), ("k", keys, 1.6), ("v", keys, 0.7)):
            weights.linear(f"{layer}.self_attn.{name}_proj", outputs, hidden, gain)
        weights.linear(f"{layer}.self_attn.o_proj", hidden, queries, 0.7)
        for name, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
            weights.linear(f"{layer}.feed_forward.{name}_proj", *shape, gain=0.7)
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights.norm(f"{layer}.{name}", hidden)
