"""What an engine says about itself: the labels of one series on its /metrics, which `ascend-kv proxy` reads."""

from collections.abc import Mapping
from typing import NamedTuple

INFO_METRIC = "ascend_kv_engine_info"
# A fingerprint's "weights" on an engine that expects live updates. The proxy leaves those to the engines to compare.
CHANGING_WEIGHTS = "changing"


class EngineInfo(NamedTuple):
    """What one connector of an engine reports. Each field is a label of `INFO_METRIC`."""

    connector: str  # "handoff" or "store".
    role: str
    fingerprint: str = "{}"  # JSON. Empty if it is not known.
    cannot_prefill: str = ""  # Why the engine cannot compute prompts. Empty if it can.
    scheduler: str = ""  # "recompute" for vllm-ascend's scheduler of that name.
    max_model_len: str = ""
    sampling_defaults: str = ""  # The parameters for which the server has defaults of its own, with commas between.


def fingerprint_differences(on_prefill: Mapping[str, str], on_decode: Mapping[str, str]) -> str:
    """Names each entry in which two fingerprints differ. Empty if they agree."""
    return "; ".join(
        f"{name} differs: {on_prefill.get(name)} on P, {on_decode.get(name)} on D"
        for name in {**on_decode, **on_prefill}
        if on_prefill.get(name) != on_decode.get(name)
    )
