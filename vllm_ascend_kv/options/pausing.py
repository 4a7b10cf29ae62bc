"""The pausing scheduler's options. They are environment variables: vllm-ascend refuses foreign configuration keys."""

import os
import sys
from dataclasses import dataclass

from vllm_ascend_kv.options.parsing import OptionError

VARIABLES = {
    "requests": "ASCEND_KV_MAX_STEP_REQUESTS",
    "context": "ASCEND_KV_MAX_STEP_CONTEXT",
    "turn_steps": "ASCEND_KV_TURN_STEPS",
}


@dataclass(frozen=True)
class Caps:
    requests: int = sys.maxsize
    context: int = sys.maxsize
    turn_steps: int = 8


def caps_from_environment() -> Caps | None:
    """None if neither cap is set."""
    given = {field: _positive(name) for field, name in VARIABLES.items() if os.environ.get(name)}
    return Caps(**given) if given.keys() & {"requests", "context"} else None


def required_caps(max_num_seqs: int) -> Caps:
    caps = caps_from_environment()
    if caps is None:
        raise OptionError(f"PausingScheduler needs a cap: set {VARIABLES['requests']}, {VARIABLES['context']} or both")
    if os.environ.get(VARIABLES["requests"]) and caps.requests >= max_num_seqs:
        raise OptionError(
            f"{VARIABLES['requests']}={caps.requests} must be below --max-num-seqs ({max_num_seqs}), "
            "which also counts paused requests"
        )
    return caps


def _positive(name: str) -> int:
    text = os.environ[name]
    if not text.strip().isdecimal() or int(text) < 1:
        raise OptionError(f"{name} must be a whole number above 0, not {text!r}")
    return int(text)
