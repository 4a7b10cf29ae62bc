"""What an engine says about itself: the labels of one series on its /metrics, which `ascend-kv proxy` reads."""

from collections.abc import Mapping
from typing import NamedTuple

INFO_METRIC = "ascend_kv_engine_info"
# In place of weights that may be replaced while the engine runs. Only the engines can compare those.
CHANGING_WEIGHTS = "changing"


class EngineInfo(NamedTuple):
    """One connector of an engine."""

    connector: str  # "handoff" or "store".
    role: str
    fingerprint: str = "{}"  # JSON. Empty if it is not known.
    cannot_prefill: str = ""  # The reason, if so.
    scheduler: str = ""  # "recompute" for vllm-ascend's scheduler of that name.
    max_model_len: str = ""
    sampling_defaults: str = ""  # The parameters for which the server has defaults of its own, with commas between.


def fingerprint_differences(on_prefill: Mapping[str, str], on_decode: Mapping[str, str]) -> str:
    return "; ".join(
        f"{name} differs: {on_prefill.get(name)} on P, {on_decode.get(name)} on D"
        for name in {**on_decode, **on_prefill}
        if on_prefill.get(name) != on_decode.get(name)
    )
