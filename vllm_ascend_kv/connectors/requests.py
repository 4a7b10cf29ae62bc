"""Fields of vLLM's request that routers and clients control: its id, and the shift of its M-RoPE positions."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.v1.request import Request


# In this key of `kv_transfer_params`, vLLM's own prefill engine reports how far the M-RoPE positions trail the token
# indices, for a decode engine that gets the prompt without its media.
_POSITION_DELTA = "mrope_position_delta"


def position_delta(request: Request) -> int:
    """The shift of M-RoPE positions that the request asks of the model runner, or 0."""
    delta: Any = _runner_params(request).get(_POSITION_DELTA)
    is_whole = type(delta) is int or (type(delta) is float and delta.is_integer())  # Protobuf has only floats.
    return int(delta) if is_whole else 0


def drop_unusable_position_delta(request: Request, max_model_len: int) -> None:
    """Remove a shift that would kill vLLM's worker: unhashable, or beyond the table of rotations. No P sends one."""
    params, delta = _runner_params(request), position_delta(request)
    if params.get(_POSITION_DELTA) != delta or not -request.num_prompt_tokens <= delta <= max_model_len:
        params.pop(_POSITION_DELTA, None)


def _runner_params(request: Request) -> dict[str, Any]:
    """The model runner reads its own copy of `kv_transfer_params`."""
    params = (getattr(request.sampling_params, "extra_args", None) or {}).get("kv_transfer_params")
    return params if isinstance(params, dict) else {}


def api_request_id(request: Request) -> str:
    """The id that a metaserver knows: without the sample's index and the engine's random suffix."""
    request_id = re.sub(r"^\d+_", "", request.request_id)
    if os.getenv("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "0") not in ("", "0"):
        return request_id
    return re.sub(r"-[0-9a-f]{8}$", "", request_id)
