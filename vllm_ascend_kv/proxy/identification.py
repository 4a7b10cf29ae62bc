"""Reads an engine's connector and role from its /metrics. A hand-off request could crash one that is set up wrongly."""

import logging
import math
import re

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from vllm_ascend_kv.engine_info import INFO_METRIC, EngineInfo
from vllm_ascend_kv.metrics import PREFIX
from vllm_ascend_kv.proxy.engines import EngineInstance

logger = logging.getLogger(__name__)

_ROLES = {"prefill": ("kv_producer", "kv_both"), "decode": ("kv_consumer", "kv_both")}
_HOW_TO_SELECT_OURS = (
    'name an AscendKV connector in --kv-transfer-config, add "kv_connector_module_path": "vllm_ascend_kv" '
    "to an old name, or set ASCEND_KV_TAKE_OVER=1"
)


async def identify(engine: EngineInstance, session: aiohttp.ClientSession) -> str:
    """Notes what the engine says. Returns what is wrong with its set-up, if anything."""
    async with session.get(f"{engine.address}/metrics", allow_redirects=False) as response:
        if response.status >= 500:
            response.raise_for_status()
        # A gateway in front of the engine may not pass this route on. The set-up is then assumed to be right.
        lines = (await response.text(errors="replace")).splitlines() if response.status == 200 else []
    try:
        connectors = _connectors(lines)
    except (ValueError, TypeError) as error:
        return f"its {INFO_METRIC} cannot be read: {error}"
    has_statistics = any(line.startswith("vllm:") for line in lines)
    engine.info = next((info for info in connectors if info.connector == "handoff"), None)
    engine.cache_tokens = _cache_tokens(lines)
    was_hiding = engine.hides_connector
    engine.hides_connector = response.status == 200 and not has_statistics
    if engine.hides_connector and not was_hiding:
        logger.warning("The set-up of the %s cannot be checked; start it without --disable-log-stats", engine)
    if engine.info and engine.info.role not in _ROLES[engine.role]:
        return f"its kv_role is {engine.info.role}, and a {engine.role} engine needs {_ROLES[engine.role][0]}"
    is_earlier_release = not connectors and any(line.startswith(f"{PREFIX}tokens_total") for line in lines)
    if has_statistics and not engine.info and not is_earlier_release:
        return f"it runs no hand-off connector of vllm-ascend-kv; {_HOW_TO_SELECT_OURS}"
    return ""


def _cache_tokens(lines: list[str]) -> float:
    """The size of the prefix cache, or of the first rank's under data parallelism."""
    line = next((line for line in lines if line.startswith("vllm:cache_config_info{")), "")
    if 'enable_prefix_caching="False"' in line:
        return 0
    sizes = re.findall(r'[{,](?:block_size|num_gpu_blocks)="(\d{1,12})"', line)
    return math.prod(map(int, sizes)) if len(sizes) == 2 else math.inf


def _connectors(lines: list[str]) -> list[EngineInfo]:
    families = text_string_to_metric_families("\n".join(line for line in lines if line.startswith(INFO_METRIC)))
    found = [
        EngineInfo(**{name: value for name, value in sample.labels.items() if name in EngineInfo._fields})
        for family in families
        for sample in family.samples
    ]
    for info in found:
        msgspec.json.decode(info.fingerprint, type=dict[str, str])  # Raises here, rather than when routing compares it.
    return found
