"""What becomes of the options and variables of the connectors that ours replace: vllm-ascend's, and vLLM's own.

An old option that has kept its name and meaning is not listed here. It is a field in `options/connectors.py`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Refusal:
    """An option that asks for behaviour that our connectors lack, unless it has a value that `allows` accepts."""

    reason: str
    allows: Callable[[Any], bool]
    names_back_end: bool = False  # It picks a back end. ASCEND_KV_TAKE_OVER skips one that we lack.


@dataclass(frozen=True)
class OldOptions:
    """What becomes of one kind of connector's old options. `unneeded` and `variables` map to the text to log."""

    renamed: Mapping[str, str] = field(default_factory=dict)
    unneeded: Mapping[str, str] = field(default_factory=dict)
    refused: Mapping[str, Refusal] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)


def _because(reason: str, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, reason)


def is_off(value: Any) -> bool:
    return str(value).lower() in ("false", "none", "", "0", "[]")


def _back_end(ours: str, allows: Callable[[Any], bool]) -> Refusal:
    remedy = "Remove it, or select the original connector by its name and without this package's module path"
    return Refusal(f"{ours}. {remedy}", allows, names_back_end=True)


def _one_of(*allowed: str) -> Callable[[Any], bool]:
    return lambda value: value is None or str(value).lower() in map(str.lower, allowed)


# vLLM or vllm-ascend reads these options itself, whatever the connector.
READ_BY_THE_ENGINE = ("ascend_local_comm_res_path", "dspark_aux_hidden_state_layer_ids", "custom_mem_pool")
# Old variables for `offer_seconds`, the time that a prefill engine keeps unclaimed KV. The first that is set counts.
OFFER_VARIABLES = ("VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", "VLLM_NIXL_ABORT_REQUEST_TIMEOUT")

_EVERYWHERE = {
    **_because("peers learn each other's parallel sizes", "prefill", "decode"),
    "use_ascend_direct": "the Ascend transport is chosen by itself on an NPU",
    "qos_priority": "it has no effect here; set Mooncake's ASCEND_RDMA_TC and ASCEND_RDMA_SL to prioritise KV",
}

HANDOFF = OldOptions(
    renamed={"kv_lease_duration": "offer_seconds"},
    unneeded={
        **_EVERYWHERE,
        **_because(
            "reads are batched and run in the background", "transfer_max_workers", "pull_transfer_mode", "num_workers"
        ),
        **_because(
            "the protocol follows from the device", "mooncake_protocol", "device_name", "memfabric_transfer_protocol"
        ),
        "bootstrap_server_address": "an engine's address travels with each request",
    },
    refused={
        "tls_config": Refusal(
            "it would not be applied; use ASCEND_KV_SECRET, and SSL_CERT_FILE for an https metaserver",
            lambda value: all(map(is_off, value.values())) if isinstance(value, dict) else is_off(value),
        ),
        "local_decode_benchmark": Refusal(
            "no request is answered from KV that was never computed. For that, use vLLM's DecodeBenchConnector",
            is_off,
        ),
        "minimax_fp8_wire_pages": Refusal(
            "only vllm-ascend's connector packs P's FP8 cache for D. Set it to 0, since vllm-ascend otherwise chooses "
            "a value, and empty any pool of another back end, whose pages would still be FP8",
            is_off,
        ),
        "transfer_backend": _back_end("the option 'transport' lists the ways to move KV", _one_of("mooncake")),
    },
    variables={
        **_because(
            "is no longer needed: addresses are discovered. See the options 'host' and 'ports'",
            "VLLM_ASCEND_LLMDD_RPC_IP",
            "VLLM_ASCEND_LLMDD_RPC_PORT",
            "DISAGGREGATED_PREFILL_RANK_TABLE_PATH",
            "VLLM_MOONCAKE_BOOTSTRAP_PORT",
        ),
        "VLLM_MOONCAKE_CONNECTOR_TIMEOUT": "is no longer needed: 'lease_seconds' ends the wait for a dead peer",
        "VLLM_ASCEND_FUSION_OP_TRANSPOSE_KV_CACHE_BY_BLOCK": "is no longer needed: heads are copied to their places",
    },
)

STORE = OldOptions(
    renamed={"enable_lookup": "load", "consumer_is_to_load": "load", "consumer_is_to_put": "save"},
    unneeded={
        **_EVERYWHERE,
        **_because(
            "the scheduler asks the pool itself, on a thread",
            *("lookup_rpc_port", "mooncake_rpc_port", "use_scheduler_lookup", "lookup_async"),
            "parallel_prefix_group_lookup",
        ),
        **_because(
            "engines of any TP and PP share the pool's entries",
            *("prefill_pp_size", "prefill_pp_layer_partition", "store_tp_size"),
        ),
        **_because(
            "layers are loaded from host memory, as far ahead as they can be",
            *("layerwise_prefetch_layers", "layerwise_max_transfer_blocks", "layerwise_max_transfer_bytes"),
            "h2d_stagger_us",
        ),
        **_because(
            "a hit is fetched into host memory, once, before it is claimed",
            *("coalesce_prefix_reads", "shared_pool_prefetch", "store_lease_ttl_ms"),
        ),
        "layerwise_independent_layers": "every layer keeps its own KV cache",
        "discard_partial_chunks": "only full blocks are stored",
        "register_buffer": "memory is always registered",
    },
    refused={
        "layerwise_num_shared_buffers": Refusal(
            "every layer keeps its own KV cache. Remove it, and allow for the larger cache", lambda value: value is None
        ),
        "backend": _back_end("the pool is always a Mooncake Store", _one_of("mooncake")),
    },
)

_HOST_ONLY = "under this name KV is kept in host memory only"
OFFLOAD = OldOptions(
    renamed={"cpu_bytes_to_use_per_rank": "host_size"},
    unneeded={
        **_EVERYWHERE,
        **_because(
            "each block is saved as it fills",
            *("lazy_offload", "blocks_per_chunk", "store_threshold", "max_tracker_size", "offload_prompt_only"),
        ),
        **_because("the least recently used prefix is evicted", "eviction_policy", "cache_policy_module_path"),
        **_because(
            "the host tier is pinned memory of each worker, allocated at start-up",
            *("async_init", "async_init_pin_pace", "cpu_hugepage_block_size", "pin_shared_mmap", "canonical_layout"),
        ),
        **_because(
            _HOST_ONLY,
            *("disk_path", "disk_capacity_bytes", "disk_buffer_slots", "use_page_cache"),
            *("backpressure", "tier_poll_interval_s"),
        ),
        "sync_load_budget_bytes": "the option 'load_async' decides whether a step waits for a load",
        "self_describing_kv_events": "events always carry their tokens",
    },
    refused={
        "spec_name": _back_end(_HOST_ONLY, _one_of("CPUOffloadingSpec", "NPUOffloadingSpec", "TieringOffloadingSpec")),
        "spec_module_path": _back_end(_HOST_ONLY, lambda path: not path or str(path).startswith("vllm_ascend.")),
        "secondary_tiers": _back_end(_HOST_ONLY, is_off),
        "kv_offload_backend": _back_end(_HOST_ONLY, _one_of("cpu")),
    },
)
