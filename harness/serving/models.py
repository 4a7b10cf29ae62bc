"""Tiny random-weight models, built on first use and kept under .venv.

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
SMALL_VOCAB_SIZE = 512  # Such a model has the words t0, t1 and so on for a tokenizer.

_COMMON = {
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
# The KV of "gqa" behind 25 million weights, so that a prefill costs something.
MODELS["compute_heavy"] = MODELS["gqa"] | {"hidden_size": 256, "intermediate_size": 8192}
# Only vllm-ascend runs the rest.
MODELS["mla-w8a8"] = MODELS["mla"]  # With int8 projections, which vllm-ascend fuses on D (MLAPO). Serve it in float16.
MODELS["mla-mtp"] = MODELS["mla"] | {"num_nextn_predict_layers": 1, "first_k_dense_replace": 5}  # The draft too.
MODELS["mla-wide"] = MODELS["mla"] | {"hidden_size": 1024}  # The least for the newer MLA page. Serve it in bfloat16.
MODELS["sfa"] = MODELS["mla"] | {"index_topk": 2048, "index_n_heads": 4, "index_head_dim": 128}
MODELS["moe"] = MODELS["gqa"] | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}
MODELS["gdn"] = MODELS["gqa"] | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_key_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 1.0},
    "mtp_num_hidden_layers": 1,
}
# As in real hybrids, a state fills several of the attention kernel's blocks.
MODELS["gdn-wide"] = MODELS["gdn"] | {
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def model_path(name, seed=0, vocab_size=VOCAB_SIZE):
    """The folder of a model in MODELS. Another seed gives other weights of the same shape."""
    config = _COMMON | MODELS[name] | {"vocab_size": vocab_size}
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    folder = CACHE / f"{name}-{seed}-{vocab_size}-{digest}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(CACHE / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                _build(name, config, seed, CACHE / "unfinished").rename(folder)
    return str(folder)


def _build(name, config, seed, folder):
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    settings = _copy_tokenizer(folder) if config["vocab_size"] == VOCAB_SIZE else _word_tokenizer(folder, config)
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # vLLM copies it seconds faster than GPT2Tokenizer.
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config, indent=1))

    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for key, weight in AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).named_parameters():
        if weight.dim() > 1 or key == "model.norm.weight":
            weight = torch.randn(weight.shape, generator=generator) * _deviation(key, weight.shape[-1], config)
        if key.endswith("A_log"):
            weight = torch.full_like(weight, -4.0)  # A recurrent state then remembers about 50 tokens.
        weights |= _as_in_checkpoints(key, weight.detach().bfloat16())
    if "num_nextn_predict_layers" in config or "mtp_num_hidden_layers" in config:
        weights |= _draft_layer(weights, deepseek="num_nextn_predict_layers" in config)
    if "index_topk" in config:  # Not every Transformers knows DeepSeek V3.2, so it has built V3.
        weights |= _indexers(config, lambda shape: (torch.randn(shape, generator=generator) * 0.2).bfloat16())
        config = config | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
        (folder / "config.json").write_text(json.dumps(config, indent=1))
    if name.endswith("w8a8"):
        (folder / "quant_model_description.json").write_text(json.dumps(_quantise(weights), indent=1))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _copy_tokenizer(folder):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(TOKENIZER, "tokenizer.json"), folder / "tokenizer.json")
    return json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer_config.json")).read_text())


def _word_tokenizer(folder, config):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"t{i}": i for i in range(config["vocab_size"])}, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return {"bos_token": "t1", "eos_token": "t2", "chat_template": template}


def _as_in_checkpoints(key, weight):
    """Transformers stacks a layer's experts, and checkpoints list them one by one."""
    layer, is_stack, kind = key.partition(".experts.")
    if not is_stack:
        return {key: weight}
    names = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    return {
        f"{layer}.experts.{index}.{name}.weight": part.clone()
        for index, expert in enumerate(weight)
        for name, part in zip(names, expert.chunk(len(names)), strict=True)
    }


def _draft_layer(weights, deepseek):
    """An MTP layer that copies the model's last one."""
    last, layer = "model.layers.3.", "model.layers.4." if deepseek else "mtp.layers.0."
    draft = {key.replace(last, layer): weight for key, weight in weights.items() if last in key}
    norm, head = weights["model.norm.weight"], weights["lm_head.weight"]
    merge = head[: 2 * len(norm)].T
    if deepseek:
        others = {"enorm": norm, "hnorm": norm, "eh_proj": merge, "shared_head.norm": norm, "shared_head.head": head}
        others["embed_tokens"] = weights["model.embed_tokens.weight"]
    else:
        others = {"norm": norm, "pre_fc_norm_embedding": norm, "pre_fc_norm_hidden": norm, "fc": merge}
    draft |= {f"{layer if deepseek else 'mtp.'}{name}.weight": weight for name, weight in others.items()}
    return {key: weight.contiguous().clone() for key, weight in draft.items()}


def _indexers(config, random):
    heads, size, hidden = config["index_n_heads"], config["index_head_dim"], config["hidden_size"]
    shapes = {"wq_b.weight": (heads * size, config["q_lora_rank"]), "wk.weight": (size, hidden)}
    shapes |= {"weights_proj.weight": (heads, hidden), "k_norm.weight": (size,), "k_norm.bias": (size,)}
    layers = (f"model.layers.{layer}.self_attn.indexer" for layer in range(config["num_hidden_layers"]))
    return {f"{layer}.{name}": random(shape) for layer in layers for name, shape in shapes.items()}


def _quantise(weights):
    """Turns the projections that MLAPO fuses into int8, and returns the description that ModelSlim would write."""
    kinds = dict.fromkeys(weights, "FLOAT")
    for key in [key for key in weights if any(name in key for name in ("q_a_proj", "q_b_proj", "kv_a_proj"))]:
        scale = weights[key].float().abs().amax(1, keepdim=True) / 127
        parts = {key: (weights[key] / scale).round().char(), f"{key}_scale": scale, f"{key}_offset": scale * 0}
        weights |= parts
        kinds |= dict.fromkeys(parts, "W8A8_DYNAMIC")
    return kinds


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
