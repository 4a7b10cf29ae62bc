"""Tiny random-weight models that take images, and chat requests for them."""

import base64
import contextlib
import fcntl
import hashlib
import io
import json
import os
import random
import shutil
from pathlib import Path

from harness.serving.engines import post
from harness.serving.models import CACHE
from tests.emulator import environment as emulator

WORDS = 256
_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "vocab_size": WORDS + 16,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_NORMALISATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
IMAGE_SIZE = 112
# `special` tokens follow the words in the vocabulary, and `image` is what the chat template writes for one.
MEDIA_MODELS = {
    "idefics3": {
        "special": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES],
        "image": "<image>",
        "config": {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "image_token_id": WORDS,
            "scale_factor": 2,
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": {
                "hidden_size": 32,
                "intermediate_size": 64,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "image_size": IMAGE_SIZE,
                "patch_size": 14,
            },
        },
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 16},
        "preprocessor": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 2 * IMAGE_SIZE},  # vLLM 0.23 fails on an image that is not split into tiles.
            "max_image_size": {"longest_edge": IMAGE_SIZE},
        },
    },
    "qwen2.5-vl": {
        "special": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "image": "<|vision_start|><|image_pad|><|vision_end|>",
        "config": {
            "architectures": ["Qwen2_5_VLForConditionalGeneration"],
            "model_type": "qwen2_5_vl",
            "image_token_id": WORDS,
            "video_token_id": WORDS + 1,
            "vision_start_token_id": WORDS + 2,
            "vision_end_token_id": WORDS + 3,
            "text_config": _TEXT
            | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}},
            "vision_config": {
                "depth": 2,
                "hidden_size": 32,
                "intermediate_size": 64,
                "num_heads": 2,
                "out_hidden_size": 64,
                "fullatt_block_indexes": [1],
            },
        },
        "processor": {"processor_class": "Qwen2_5_VLProcessor"},
        "preprocessor": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "video_processor_type": "Qwen2VLVideoProcessor",
            "size": {"shortest_edge": 56 * 56, "longest_edge": 224 * 224},
        },
    },
}


def media_model_path(name):
    folder = CACHE / f"{name}-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "media-lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            _build(MEDIA_MODELS[name], CACHE / "media-unfinished").rename(folder)
    return str(folder)


def _build(model, folder):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForImageTextToText

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    tokenizer = Tokenizer(models.WordLevel({f"t{i}": i for i in range(WORDS)}, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(model["special"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        "{% for message in messages %}{% for part in message['content'] %}"
        "{% if part['type'] == 'text' %} {{ part['text'] }} {% else %}" + model["image"] + "{% endif %}"
        "{% endfor %}{% endfor %}"
    )
    for name, content in {
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "t2", "pad_token": "t2"},
        "config": model["config"] | {"tie_word_embeddings": False, "pad_token_id": 2},
        "processor_config": model["processor"],
        "preprocessor_config": model["preprocessor"] | _NORMALISATION,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))

    built = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    generator = torch.Generator().manual_seed(0)
    for key, weight in built.named_parameters():
        if weight.dim() > 1:  # Large enough that the answer depends on every token, as in `models.py`.
            deviation = 1.0 if "embed_tokens" in key else 1.4 * weight[0].numel() ** -0.5
            weight.data = torch.randn(weight.shape, generator=generator) * deviation
    built.save_pretrained(folder)
    return folder


def message(seed, image_seed):
    """20 words, an image, and 30 words. All images have the same size, and so the same placeholders."""
    from PIL import Image

    file, pixels = io.BytesIO(), random.Random(image_seed).randbytes(3 * 8 * 8)
    Image.frombytes("RGB", (8, 8), pixels).resize((IMAGE_SIZE, IMAGE_SIZE)).save(file, "PNG")
    words = [f"t{word}" for word in random.Random(seed).choices(range(3, WORDS), k=50)]
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    content = [
        {"type": "text", "text": " ".join(words[:20])},
        {"type": "image_url", "image_url": image},
        {"type": "text", "text": " ".join(words[20:])},
    ]
    return {"role": "user", "content": content}


def chat(url, message, **fields):
    """The reply of /v1/chat/completions, with its log-probabilities in the shape that `assert_same_answer` reads."""
    defaults = {"max_tokens": 8, "temperature": 0, "logprobs": True, "ignore_eos": True}
    body = {"messages": [message], "return_tokens_as_token_ids": True, **defaults, **fields}
    reply = post(f"{url}/v1/chat/completions", body)
    for choice in reply["choices"]:
        tokens = choice["logprobs"]["content"]
        choice["logprobs"] = {"tokens": [t["token"] for t in tokens], "token_logprobs": [t["logprob"] for t in tokens]}
    return reply


def torchvision_env():
    """Qwen's processor needs torchvision, which only vllm-ascend's folder has. The engine must not see the rest."""
    folder = CACHE / f"torchvision-{emulator.RELEASE}"
    folder.mkdir(parents=True, exist_ok=True)
    for path in Path(emulator.FOLDERS[1]).resolve().glob("torchvision*"):
        with contextlib.suppress(FileExistsError):
            (folder / path.name).symlink_to(path)
    paths = Path(__file__).with_name("vision_site"), folder, os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
