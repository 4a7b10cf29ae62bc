"""The pausing scheduler's options. They are environment variables: vllm-ascend refuses foreign configuration keys."""

import os
import sys
from dataclasses import dataclass

from vllm_ascend_kv.options.parsing import OptionError, PositiveInteger, parse_fields

VARIABLES = {
    "requests": "ASCEND_KV_MAX_STEP_REQUESTS",
    "context": "ASCEND_KV_MAX_STEP_CONTEXT",
    "turn_steps": "ASCEND_KV_TURN_STEPS",
}


@dataclass(frozen=True)
class Caps:
    """The most requests and context tokens that one step may hold, and the steps between changes of who is paused."""

    requests: int = sys.maxsize
    context: int = sys.maxsize
    turn_steps: int = 8


def caps_from_environment() -> Caps | None:
    """None if neither cap is set."""
    fields = {name: field for field, name in VARIABLES.items()}
    variables = {name: os.environ[name] for name in fields if os.environ.get(name)}
    given = parse_fields(variables, dict.fromkeys(VARIABLES, PositiveInteger), spellings=fields)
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
