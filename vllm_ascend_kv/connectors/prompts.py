"""What identifies a request to another engine."""

import hashlib
import os
import re
from typing import Any

import numpy as np
import torch


def prompt_digest(request: Any) -> str:
    """Covers every input that decides the prompt's KV."""
    media = [(item.identifier, item.mm_position.offset, item.mm_position.length) for item in request.mm_features]
    lora = request.lora_request.lora_name if request.lora_request else None
    digest = hashlib.sha256(ascii((request.num_prompt_tokens, lora, request.cache_salt)).encode())
    digest.update(np.asarray(request.all_token_ids[: request.num_prompt_tokens], np.int64).tobytes())
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds.contiguous().view(torch.uint8).numpy().tobytes())
    text = digest.hexdigest()[:32]
    return f"{text}+{hashlib.sha256(ascii(media).encode()).hexdigest()[:32]}" if media else text


def lacks_media(digest: str, other: str) -> bool:
    """Whether the two prompts have the same tokens, but only the other has media."""
    return other.startswith(f"{digest}+")


def api_request_id(request: Any) -> str:
    """The id that a metaserver knows: without the sample's index and the engine's random suffix."""
    request_id = re.sub(r"^\d+_", "", request.request_id)
    if os.getenv("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "0") not in ("", "0"):
        return request_id
    return re.sub(r"-[0-9a-f]{8}$", "", request_id)
