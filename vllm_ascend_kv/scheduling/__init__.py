"""The pausing scheduler. Only `scheduler` and `compat` import vLLM."""

import importlib.util
import logging

from vllm_ascend_kv.options.pausing import caps_from_environment
from vllm_ascend_kv.scheduling import metrics

logger = logging.getLogger("vllm.ascend_kv")

# With any of these in --additional-config, vllm-ascend 0.23 or 0.35 overwrites --scheduler-cls without a word.
REPLACING_OPTIONS = (
    "recompute_scheduler_enable",
    "SLO_limits_for_dynamic_batch",
    "profiling_chunk_config",
    "short_request_first_config",
    "dyntra_lb_config",
    "decoder_append_prefill_enable",
    "batch_job_sched_config",
)


def prepare() -> None:
    """Export the pause counters as vLLM loads its plugins, and warn that vllm-ascend may replace the scheduler.

    The scheduler cannot give that warning itself: once it is replaced, it is never imported.
    """
    if caps_from_environment() and metrics.export() and importlib.util.find_spec("vllm_ascend"):
        logger.warning(
            "vllm-ascend replaces PausingScheduler, and the step caps then do nothing, if --additional-config enables "
            "any of: %s. The engine logs 'PausingScheduler is on' if it was kept.",
            ", ".join(REPLACING_OPTIONS),
        )
