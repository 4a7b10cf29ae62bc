"""What vLLM's connector API offers, and how its scheduler treats a connector."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

# 0.23 takes a load error only as a list of blocks.
CAN_FAIL_REQUESTS = hasattr(base, "KVConnectorTransferResults")
# 0.23 asks the scheduler's connector for statistics only in steps where a worker returned some.
STATS_NEED_A_WORKER = not CAN_FAIL_REQUESTS
# 0.23 loses track of a preempted request that ends while a connector makes it wait.
LOSES_WAITING_REQUESTS = not CAN_FAIL_REQUESTS
# 0.35 keeps stepping while a connector says that it has work. 0.23 steps only while it has requests.
STEPS_FOR_CONNECTORS = hasattr(base.KVConnectorBase_V1, "has_pending_push_work")
# 0.23 puts an engine to sleep without calling its connectors.
ANNOUNCES_SLEEP = hasattr(base.KVConnectorBase_V1, "unregister_kv_caches")


def transfer_results(received: set[str], failed: set[str]) -> Any:
    """A `KVConnectorTransferResults`. Only 0.35 has that class, and only 0.35 asks for one."""
    return base.KVConnectorTransferResults(set(), received, failed)


def registers_memory() -> Any:
    """The `KVCacheAccess` of a connector that registers the cache with a transport. Only 0.35 asks for it."""
    return base.KVCacheAccess.REGISTERS


def hit_sources(**tokens: int) -> dict[Any, int]:
    """The token counts by `CacheHitSource`. Only 0.35 asks for them."""
    return {base.CacheHitSource(source): count for source, count in tokens.items() if count}
