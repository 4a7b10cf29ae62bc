"""LoRA adapters on disk, for the model "gqa"."""

import json

import torch
from safetensors.torch import save_file

SETTINGS = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["k_proj", "v_proj"], "bias": "none"}


def adapter_tensors(seed):
    """The values are the same on every machine, since a fixture holds their digest."""
    shapes = {
        f"base_model.model.model.layers.{layer}.self_attn.{name}.lora_{half}.weight": shape
        for layer in range(4)
        for name in ("k_proj", "v_proj")
        for half, shape in (("A", (8, 64)), ("B", (128, 8)))
    }
    return {
        name: ((torch.arange(rows * columns) + 97 * index + 1009 * seed) ** 2 % 251 - 125).view(rows, columns) / 1024
        for index, (name, (rows, columns)) in enumerate(shapes.items())
    }


def write_adapter(folder, seed, tensors=None, config=None):
    """Returns the folder as text. `config` is the text of adapter_config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors or adapter_tensors(seed), folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(config or json.dumps(SETTINGS))
    return str(folder)
