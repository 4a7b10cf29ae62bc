"""Tiny Eagle3, DFlash and DSpark drafts for "gqa" and Kimi. They are random, so few of their guesses are accepted."""

import json

from harness.serving.models import SMALL_VOCAB_SIZE
from tests.support.models.checkpoints import checkpoint
from tests.support.models.mixed_caches import all_but_attention, latent_attention

DFLASH_WINDOW = 160
_TARGET_LAYERS = [0, 1, 2]
_COMMON = {
    "vocab_size": SMALL_VOCAB_SIZE,
    "draft_vocab_size": SMALL_VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "hidden_act": "silu",
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
_EAGLE3 = _COMMON | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "eagle_aux_hidden_state_layer_ids": [layer + 1 for layer in _TARGET_LAYERS],
}
_DFLASH = _COMMON | {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "num_target_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": DFLASH_WINDOW,
    "block_size": 4,
    "dflash_config": {"mask_token_id": 3, "target_layer_ids": _TARGET_LAYERS},
}
_WITHOUT_WINDOW = {"layer_types": ["full_attention"] * 2, "use_sliding_window": False, "sliding_window": None}
_DSPARK = _DFLASH | {
    "architectures": ["Qwen3DSparkModel"],
    "markov_rank": 16,
    "mask_token_id": 3,
    "target_layer_ids": _TARGET_LAYERS,
}
_MLA_DSPARK = _COMMON | {
    "architectures": ["K3DSparkModel"],
    "model_type": "k3_dspark",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
    "target_hidden_size": 64,
    "target_num_hidden_layers": 4,
    "num_target_layers": len(_TARGET_LAYERS),
    "target_layer_ids": _TARGET_LAYERS,
    "markov_rank": 16,
    "mask_token_id": 3,
}


def eagle3_flags():
    return _flags(method="eagle3", model=checkpoint("eagle3", _EAGLE3, _fill_eagle3), num_speculative_tokens=2)


def dflash_flags(window=True, **settings):
    model = checkpoint("dflash", _DFLASH if window else _DFLASH | _WITHOUT_WINDOW, _fill_dflash)
    return _flags(method="dflash", model=model, **{"num_speculative_tokens": 3} | settings)


def dspark_flags(window=True, **settings):
    model = checkpoint("dspark", _DSPARK if window else _DSPARK | _WITHOUT_WINDOW, _fill_dspark)
    return _flags(method="dspark", model=model, **{"num_speculative_tokens": 3} | settings)


def mla_dspark_flags(**settings):
    """Kimi's own draft."""
    model = checkpoint("mla-dspark", _MLA_DSPARK, _fill_mla_dspark)
    return _flags(method="dspark", model=model, **{"num_speculative_tokens": 3} | settings)


def _flags(**speculation):
    return "--speculative-config", json.dumps(speculation)


def _fill_eagle3(weights, config):
    hidden = config["hidden_size"]
    _ends(weights, config)
    _layer(weights, config, "midlayer", 2 * hidden)
    weights.norm("midlayer.hidden_norm", hidden)
    weights.linear("lm_head", config["vocab_size"], hidden)


def _fill_dflash(weights, config):
    _ends(weights, config)
    weights.norm("hidden_norm", config["hidden_size"])
    for layer in range(config["num_hidden_layers"]):
        _layer(weights, config, f"layers.{layer}", config["hidden_size"])
        for name in ("q_norm", "k_norm"):
            weights.norm(f"layers.{layer}.self_attn.{name}", config["head_dim"], 1.5)


def _fill_dspark(weights, config):
    _fill_dflash(weights, config)
    _markov_head(weights, config)


def _fill_mla_dspark(weights, config):
    hidden = config["hidden_size"]
    weights.normal("embed_tokens.weight", config["vocab_size"], hidden)  # A later pipeline stage lacks the target's.
    weights.linear("context_proj", hidden, len(_TARGET_LAYERS) * hidden)
    for name in ("context_norm", "final_norm"):
        weights.norm(name, hidden)
    for layer in range(config["num_hidden_layers"]):
        all_but_attention(weights, f"layers.{layer}", config)
        latent_attention(weights, f"layers.{layer}.self_attn", config)
    _markov_head(weights, config)


def _markov_head(weights, config):
    for name in ("markov_w1", "markov_w2"):
        weights.linear(f"markov_head.{name}", config["vocab_size"], config["markov_rank"])


def _ends(weights, config):
    weights.linear("fc", config["hidden_size"], len(_TARGET_LAYERS) * config["hidden_size"])
    weights.norm("norm", config["hidden_size"])


def _layer(weights, config, layer, inputs):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    shapes = {"q": (queries, inputs), "k": (keys, inputs), "v": (keys, inputs), "o": (hidden, queries)}
    for name, shape in shapes.items():
        weights.linear(f"{layer}.self_attn.{name}_proj", *shape, gain=1.5)
    for name, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
        weights.linear(f"{layer}.mlp.{name}_proj", *shape)
    for name in ("input_layernorm", "post_attention_layernorm"):
        weights.norm(f"{layer}.{name}", hidden)
