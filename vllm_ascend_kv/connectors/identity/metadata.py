"""What the scheduler asks its workers about the weights and adapters that they hold, and what they answer."""

from dataclasses import dataclass, field
from typing import Any

from vllm_ascend_kv.identity.parameters import WeightSample


@dataclass
class IdentityQuery:
    """Goes with every step."""

    step: int
    heard: int  # The latest step whose answers the scheduler has received.
    must_answer: bool = False  # Otherwise a worker answers only if something has changed.
    sample_weights: bool = False
    adapters: list[Any] = field(default_factory=list)  # `LoRARequest`s whose files to compare with what is loaded.


@dataclass
class IdentityReport:
    """One worker's, about the moment before the step ran."""

    step: int
    rank: int
    weights: WeightSample | None = None  # If they have changed.
    replaced_adapters: list[int] = field(default_factory=list)
    adapters_unlike_files: list[int] = field(default_factory=list)
