"""Checks that an --additional-config leaves the pausing scheduler in place."""

from collections.abc import Iterator
from typing import Any

import msgspec

from vllm_ascend_kv.doctor.findings import Finding

# Keys of --additional-config for which vllm-ascend 0.23 or 0.35 overwrites --scheduler-cls.
SCHEDULER_SWITCHES = (
    "recompute_scheduler_enable",
    "decoder_append_prefill_enable",
    "SLO_limits_for_dynamic_batch",
    "profiling_chunk_config",
    "dyntra_lb_config",
    "batch_job_sched_config",
    "short_request_first_config",
)


def check_scheduler(additional_config: str | None, has_vllm_ascend: bool) -> Iterator[Finding]:
    """Warns of the settings with which vllm-ascend silently replaces the class given in --scheduler-cls."""
    flag = "--scheduler-cls vllm_ascend_kv.PausingScheduler"
    if additional_config is None:
        if has_vllm_ascend:
            summary = f"Some settings of vllm-ascend replace {flag}."
            yield Finding("note", "scheduler", summary, "Pass --additional-config to check yours.")
        return
    try:
        given = msgspec.json.decode(additional_config, type=dict[str, Any])
        given |= msgspec.convert(given.get("scheduler_config") or {}, dict[str, Any])
    except msgspec.MsgspecError as error:
        yield Finding("problem", "scheduler", f"--additional-config: {error}", "Give it as one JSON object.")
        return
    switches = [name for name in SCHEDULER_SWITCHES if _is_on(given.get(name))]
    for name in switches:
        remedy = f"To pause and resume requests, remove {name} from --additional-config."
        yield Finding("warning", "scheduler", f"With {name}, vllm-ascend can replace {flag} with its own.", remedy)
    if not switches:
        yield Finding("ok", "scheduler", f"vllm-ascend keeps {flag}.")


def _is_on(value: object) -> bool:
    value = value.get("enabled") if isinstance(value, dict) else value
    return str(value).lower() not in ("none", "false", "0", "-1")
