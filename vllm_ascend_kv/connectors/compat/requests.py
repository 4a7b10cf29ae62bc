"""The fields of vLLM's `Request` and `LoRARequest` that differ between releases, or that vLLM keeps private."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from vllm.v1.core import kv_cache_utils

from vllm_ascend_kv.connectors.compat.connector_api import CAN_FAIL_REQUESTS

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.request import Request


def skips_external_kv(request: Request) -> bool:
    """True for requests such as those with prompt log-probabilities, whose every token must be computed."""
    if hasattr(request, "skip_reading_external_kv"):  # 0.23 has one flag for its own cache and for connectors.
        return request.skip_reading_external_kv
    return request.skip_reading_prefix_cache


def clear_hit_limit(request: Request) -> None:
    """0.35 can limit a request's cache hit, and then ignores what a connector matches. 0.23 has no such limit."""
    if hasattr(request, "prefix_cache_hit_limit"):
        request.prefix_cache_hit_limit = None


def is_tensorized(lora_request: LoRARequest) -> bool:
    """Only 0.23 can load an adapter through Tensorizer, in place of the files under its path."""
    return bool(getattr(lora_request, "tensorizer_config_dict", None))


def restart_if_load_failed(request: Request, loaded_until: int) -> None:
    """0.23 resumes at the first failed block, though a window or a recurrent state has no blocks before it."""
    if not CAN_FAIL_REQUESTS and request.num_computed_tokens < loaded_until:
        request.num_computed_tokens = 0


def event_extra_keys(request: Request, start: int, stop: int) -> list[Any]:
    """A block's `extra_keys` for a KV event. 0.35 converts them for events, and 0.23 sends them as they are."""
    keys = [kv_cache_utils.generate_block_hash_extra_keys(request, start, stop, 0)[0]]
    return getattr(kv_cache_utils, "to_event_extra_keys", list)(keys)


def drop_last_prompt_token(request: Request) -> None:
    """Recurrent state cannot step back, so P stops one token early and D computes that token."""
    # The samples of one prompt can share these objects, so they are replaced and not changed.
    if request.prompt_token_ids is not None:
        request.prompt_token_ids = type(request.prompt_token_ids)(request.prompt_token_ids[:-1])
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:-1]
    if request.prompt_is_token_ids is not None:
        request.prompt_is_token_ids = request.prompt_is_token_ids[:-1]
    request._all_token_ids.pop()
    request.num_prompt_tokens -= 1
    request.block_hashes = []
    request.update_block_hashes()
    # A decoding step would advance the recurrent state that D is to read.
    request.max_tokens = 1
    if request.sampling_params is not None:
        request.sampling_params = copy.copy(request.sampling_params)
        request.sampling_params.min_tokens = 0


def ends_in_media(request: Request) -> bool:
    """Whether media end the prompt. It cannot lose its last token then: the model runner would index past it."""
    ends = (item.mm_position.offset + item.mm_position.length for item in request.mm_features)
    return max(ends, default=0) >= request.num_prompt_tokens
