"""Tiny models that are made from one of the harness's, by changing its configuration and its weights."""

import fcntl
import hashlib
import json
import shutil
from functools import partial
from pathlib import Path

from harness.serving.models import CACHE, SMALL_VOCAB_SIZE, model_path

_DESCRIPTION = "quant_model_description.json"


class _Checkpoint:
    """A model's files in memory. `description` is what ModelSlim writes about a quantised one."""

    def __init__(self, folder):
        import torch
        from safetensors.torch import load_file

        self.config = json.loads((folder / "config.json").read_text())
        self.weights = load_file(folder / "model.safetensors")
        self.description = json.loads(file.read_text()) if (file := folder / _DESCRIPTION).exists() else {}
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape, mean=0.0, deviation=1.0):
        import torch

        return (torch.randn(shape, generator=self._generator) * deviation + mean).bfloat16()

    def save(self, folder):
        from safetensors.torch import save_file

        (folder / "config.json").write_text(json.dumps(self.config, indent=1))
        save_file(self.weights, folder / "model.safetensors", {"format": "pt"})
        if self.description:
            (folder / _DESCRIPTION).write_text(json.dumps(self.description, indent=1))


def _as_released(model, halve_attention=False):
    """Qwen3.5's checkpoints have a vision tower, and vLLM 0.23 knows no other form. Pass --language-model-only."""
    text = {key: value for key, value in model.config.items() if key != "architectures"} | {"dtype": "float32"}
    text["partial_rotary_factor"], sections = 1.0, [6, 5, 5]
    if halve_attention:  # vllm-ascend 0.23 needs a state as large as a whole number of blocks of keys.
        text["head_dim"], sections = text["head_dim"] // 2, [3, 3, 2]
        for key in [key for key in model.weights if "self_attn" in key]:
            model.weights[key] = model.weights[key].chunk(2, dim=int("o_proj" in key))[0].contiguous()
    text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": sections, "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    model.config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text,
        "vision_config": vision | {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": []},
    }
    model.weights = {key.replace("model.", "model.language_model.", 1): value for key, value in model.weights.items()}


def _mamba2(model, groups):
    """Nemotron-H, with two Mamba2 layers, two of attention and an MTP layer. A state is as large as a block of keys."""
    hidden, heads, size, vocabulary = 64, 8, 32, model.config["vocab_size"]
    inner, channels = heads * size, heads * size + 2 * groups * size
    kept = ("hidden_size", "intermediate_size", "num_attention_heads", "max_position_embeddings", "vocab_size")
    model.config = {key: model.config[key] for key in kept} | {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "dtype": "float32",  # The MTP layer takes it from here, whatever --dtype says.
        "hybrid_override_pattern": "M*M*",
        "mtp_hybrid_override_pattern": "*",
        "num_nextn_predict_layers": 1,
        "num_key_value_heads": 2,
        "head_dim": size,
        "mamba_num_heads": heads,
        "mamba_head_dim": size,
        "ssm_state_size": size,
        "n_groups": groups,
        "time_step_min": 0.0,  # Transformers clamps to it, and vLLM does not.
    }

    def matrix(outputs, inputs, gain=0.7):
        return model.random(outputs, inputs, deviation=gain * inputs**-0.5)

    def norm(width=hidden):
        return model.random(width, mean=1, deviation=0.1)

    def mamba():
        return {
            "in_proj.weight": matrix(inner + channels + heads, hidden, gain=1),
            "conv1d.weight": model.random(channels, 1, 4, deviation=0.5),
            "conv1d.bias": model.random(channels, deviation=0.1),
            "dt_bias": model.random(heads, deviation=0.1),
            "A_log": model.random(heads, mean=-4, deviation=0.1),  # A state then remembers about 50 tokens.
            "D": norm(heads),
            "norm.weight": norm(inner),
            "out_proj.weight": matrix(hidden, inner),
        }

    def attention():
        sharp = {"q_proj.weight": matrix(inner, hidden, gain=1.6), "k_proj.weight": matrix(2 * size, hidden, gain=1.6)}
        return sharp | {"v_proj.weight": matrix(2 * size, hidden), "o_proj.weight": matrix(hidden, inner)}

    layers = {f"backbone.layers.{i}": mixer() for i, mixer in enumerate([mamba, attention] * 2)}
    model.weights = {
        "backbone.embeddings.weight": model.random(vocabulary, hidden),
        "backbone.norm_f.weight": model.random(hidden),
        "lm_head.weight": model.random(vocabulary, hidden, deviation=0.2),
        "mtp.layers.0.eh_proj.weight": matrix(hidden, 2 * hidden),
        **{f"mtp.layers.0.{name}.weight": norm() for name in ("enorm", "hnorm", "final_layernorm")},
    }
    for layer, mixer in (layers | {"mtp.layers.0": attention()}).items():
        model.weights[f"{layer}.norm.weight"] = norm()
        model.weights |= {f"{layer}.mixer.{name}": weight for name, weight in mixer.items()}


def _c8(model, layers):
    """An int8 cache in these layers, with a scale and an offset of its own for each channel."""
    channels = model.config["num_key_value_heads"] * model.config["head_dim"]
    model.description = dict.fromkeys(model.weights, "FLOAT") | {"kv_cache_type": "C8"}
    for prefix in (f"model.layers.{layer}.self_attn.{kind}_proj.kv_cache" for layer in layers for kind in "kv"):
        parts = {
            f"{prefix}_scale": model.random(channels, mean=0.025, deviation=0.004),  # A few values saturate.
            # Attention ignores the offsets. That of keys cancels out in the softmax, and that of values is an error.
            f"{prefix}_offset": model.random(channels, deviation=2 if "k_proj" in prefix else 0.25).round(),
        }
        model.weights |= parts
        model.description |= dict.fromkeys(parts, "C8")


def _fa_quant(model, layers):
    """An int8 latent cache in these layers, with one scale for each."""
    model.description["fa_quant_type"] = "FAKQuant"
    for layer in layers:
        for kind, heads in (("q", model.config["num_attention_heads"]), ("k", 1), ("v", 1)):
            prefix = f"model.layers.{layer}.self_attn.fa_{kind}"
            scale = model.random(heads, 1, mean=0.025, deviation=0.004)
            parts = {f"{prefix}.scale": scale, f"{prefix}.offset": scale.new_full(scale.shape, layer % 2).char()}
            model.weights |= parts
            model.description |= dict.fromkeys(parts, "FAKQuant")


# Each name's model in the harness, and the change to it.
VARIANTS = {
    "gdn-as-released": ("gdn", partial(_as_released, halve_attention=True)),
    "gdn-wide-as-released": ("gdn-wide", _as_released),
    "mamba2": ("gqa", partial(_mamba2, groups=2)),
    "mamba2-one-group": ("gqa", partial(_mamba2, groups=1)),  # Every rank then has all of B and C.
    "gqa-c8": ("gqa", partial(_c8, layers=range(4))),
    "gqa-partly-c8": ("gqa", partial(_c8, layers=(0, 1, 3))),
    "mla-fa-quant": ("mla-w8a8", partial(_fa_quant, layers=range(4))),
    "mla-partly-fa-quant": ("mla-w8a8", partial(_fa_quant, layers=(0, 1, 3))),
}


def variant_path(name):
    base, change = VARIANTS[name]
    source = Path(model_path(base, vocab_size=SMALL_VOCAB_SIZE))
    folder = CACHE / f"{name}-{hashlib.sha256(Path(__file__).read_bytes() + source.name.encode()).hexdigest()[:8]}"
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(unfinished := CACHE / "unfinished", ignore_errors=True)
            shutil.copytree(source, unfinished)
            change(model := _Checkpoint(source))
            model.save(unfinished)
            unfinished.rename(folder)
    return str(folder)
