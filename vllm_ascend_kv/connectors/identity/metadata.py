"""What the scheduler asks its workers about the weights and adapters that they hold, and what they report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm_ascend_kv.identity.parameters import WeightSample

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest


@dataclass
class IdentityQuery:
    """What the scheduler wants its workers to check. One goes with every step."""

    step: int
    acknowledged: int  # The latest step whose reports the scheduler has received.
    must_report: bool = False  # Otherwise a worker reports only if something has changed.
    sample_weights: bool = False
    adapters: list[LoRARequest] = field(default_factory=list)  # To compare their files with what is loaded.


@dataclass
class IdentityReport:
    """What one worker found out about its weights and adapters just before a step ran."""

    step: int
    rank: int
    weights: WeightSample | None = None  # If they have changed.
    replaced_adapters: list[int] = field(default_factory=list)
    adapters_unlike_files: list[int] = field(default_factory=list)
