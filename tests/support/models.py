"""Tiny random-weight models with SmolLM2's tokenizer, built on first use and kept under .venv.

The weights are scaled so that the output depends on the KV. With the default initialisation such a model repeats one
token whatever the cache holds, and comparing outputs proves nothing.
"""

import fcntl
import hashlib
import json
import shutil
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".venv" / "test-models"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 49152

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "dtype": "bfloat16",
}
MODELS = {
    # 4 KiB of KV a token in float32.
    "gqa": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "num_key_value_heads": 4, "head_dim": 32},
    "sliding": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "num_key_value_heads": 4,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 32,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "tie_word_embeddings": True,
    },
    "mla": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_key_value_heads": 8,
        "q_lora_rank": 48,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "first_k_dense_replace": 4,  # every layer
    },
    # Llama-3-8B's KV geometry, 128 KiB a token in bfloat16, with little compute.
    "kv_heavy": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
}


def model_path(name, seed=0):
    """The folder of a model in MODELS. Another seed gives other weights of the same shape."""
    config = _COMMON | MODELS[name]
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    folder = CACHE / f"{name}-{seed}-{digest}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(CACHE / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                _build(config, seed, CACHE / "unfinished").rename(folder)
    return str(folder)


def _build(config, seed, folder):
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    shutil.copyfile(hf_hub_download(TOKENIZER, "tokenizer.json"), folder / "tokenizer.json")
    settings = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer_config.json")).read_text())
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # vLLM copies it seconds faster than GPT2Tokenizer.
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config, indent=1))

    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, weight in AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).named_parameters():
        if weight.dim() == 2 or name == "model.norm.weight":
            weight = torch.randn(weight.shape, generator=generator) * _deviation(name, weight.shape[-1], config)
        weights[name] = weight.detach().bfloat16()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _deviation(name, inputs, config):
    if name == "model.norm.weight":
        return 1.0  # Random signs, or a tied embedding would mostly predict its own token.
    if "lm_head" in name or ("embed_tokens" in name and config["tie_word_embeddings"]):
        return 0.2
    if "embed_tokens" in name:
        return 1.0
    if any(projection in name for projection in ("q_proj", "k_proj", "q_b_proj")):
        return 1.6 * inputs**-0.5  # Sharp attention, so that single tokens matter.
    # Deep models get weaker layers, or rounding errors would grow from one to the next.
    return (2 * inputs) ** -0.5 if config["num_hidden_layers"] <= 4 else 0.02
