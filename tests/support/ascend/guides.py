"""Values of --kv-transfer-config in the shapes that vllm-ascend's guides, tests and users' launch scripts have.

The sizes are those of one-device engines, so that real engines can start with them.
"""

SIZES = {"prefill": {"dp_size": 1, "tp_size": 1}, "decode": {"dp_size": 1, "tp_size": 1}}
TAKE_OVER = {"ASCEND_KV_TAKE_OVER": "1"}
DISTRIBUTED = "vllm_ascend.distributed"
MOONCAKE_JSON = {
    "local_hostname": "localhost",
    "metadata_server": "P2PHANDSHAKE",
    "protocol": "ascend",
    "device_name": "",
    "use_ascend_direct": True,
    "master_server_address": "127.0.0.1:50088",
    "global_segment_size": "1GB",
    "preferred_segment": False,
    "prefer_alloc_in_same_node": True,
    "enable_ssd_offload": False,
    "eviction_high_watermark_ratio": 0.9,
    "eviction_ratio": 0.1,
}


def config(name, role, extra=None, module=None, **fields):
    optional = {"kv_connector_extra_config": extra, "kv_connector_module_path": module}
    return {"kv_connector": name, "kv_role": f"kv_{role}", **fields} | {k: v for k, v in optional.items() if v}


def handoff(name, role, module=None, **extra):
    port, engine = ("30000", "0") if role == "producer" else ("30100", "1")
    return config(name, role, SIZES | extra, module, kv_port=port, engine_id=engine, kv_buffer_device="npu")


def multi(role, *children, **extra):
    """vLLM gives each child the parent's `engine_id`, and refuses one of its own."""
    connectors = [{key: value for key, value in child.items() if key != "engine_id"} for child in children]
    fields = {"engine_id": role, "kv_load_failure_policy": "fail"}
    return config("MultiConnector", role, {**extra, "connectors": connectors}, **fields)


def pool(role, **extra):
    return config("AscendStoreConnector", role, {"lookup_rpc_port": "0", "backend": "mooncake", **extra})


PULL, LAYERWISE, STORE = "AscendKVPullConnector", "AscendKVLayerwiseConnector", "AscendKVStoreConnector"
_V1, _V2 = "MooncakeConnectorV1", "MooncakeConnectorV2"
_PER_RANK = {"cpu_bytes_to_use_per_rank": 17179869184, "enable_offload_prefix_caching": False}
_NPU_SPEC = {"spec_name": "NPUOffloadingSpec", "spec_module_path": "vllm_ascend.kv_offload.npu"}

# Each with the connectors that it selects under ASCEND_KV_TAKE_OVER. None is one that stays vllm-ascend's.
GUIDES = {
    "V1": (handoff(_V1, "producer", use_ascend_direct=True), [PULL]),
    "V1 by a dropped path": (handoff(_V1, "consumer", f"{DISTRIBUTED}.mooncake_connector"), [PULL]),
    "V1 by its class": (
        handoff("MooncakeConnector", "producer", f"{DISTRIBUTED}.kv_transfer.kv_p2p.mooncake_connector"),
        [PULL],
    ),
    "V1 with ranks": (handoff(_V1, "producer") | {"kv_parallel_size": "1", "kv_rank": 0}, [PULL]),
    "hybrid": (handoff("MooncakeHybridConnector", "consumer", ascend_local_comm_res_path="/etc/hixlep"), [PULL]),
    "layerwise": (handoff("MooncakeLayerwiseConnector", "producer", tls_config={"ssl_enable": False}), [LAYERWISE]),
    "layerwise by a dropped path": (
        handoff("MooncakeLayerwiseConnector", "consumer", f"{DISTRIBUTED}.mooncake_layerwise_connector"),
        [LAYERWISE],
    ),
    "layerwise by its path": (
        handoff(
            "MooncakeLayerwiseConnector", "consumer", f"{DISTRIBUTED}.kv_transfer.kv_p2p.mooncake_layerwise_connector"
        ),
        [LAYERWISE],
    ),
    "V2, bare": (config(_V2, "producer", kv_port=27000), [PULL]),
    "V2 with its options": (
        handoff(_V2, "consumer", kv_lease_duration=120, transfer_max_workers=8, pull_transfer_mode="request"),
        [PULL],
    ),
    "V2, layerwise": (handoff(_V2, "producer", use_layerwise=True), [LAYERWISE]),
    "V2 with a later release's option": (handoff(_V2, "consumer", pull_max_workers=64, qos_priority=1), [PULL]),
    "LLM-DataDist": (
        config("LLMDataDistCMgrConnector", "producer", None, f"{DISTRIBUTED}.llmdatadist_c_mgr_connector"),
        [PULL],
    ),
    "pool": (pool("both"), [STORE]),
    "pool, older name": (
        config(
            "MooncakeConnectorStoreV1",
            "both",
            {"use_layerwise": False, "mooncake_rpc_port": "0", "load_async": True, "register_buffer": True},
        ),
        [STORE],
    ),
    "pool, layerwise": (pool("both", use_layerwise=True, layerwise_prefetch_layers=2), [STORE]),
    "V1 and pool on P": (multi("producer", handoff(_V1, "producer"), pool("producer"), **SIZES), [PULL, STORE]),
    "V1 and pool on D": (
        multi(
            "consumer",
            handoff(_V1, "consumer"),
            pool("consumer", consumer_is_to_put=True, prefill_pp_size=2, prefill_pp_layer_partition="30,31"),
            use_layerwise=False,
        ),
        [PULL, STORE],
    ),
    "hybrid and pool": (
        multi("producer", handoff("MooncakeHybridConnector", "producer"), pool("producer", lookup_rpc_port=0)),
        [PULL, STORE],
    ),
    "V2 and pool, both layerwise": (
        multi("producer", config(_V2, "producer", {"use_layerwise": True}), pool("producer", use_layerwise=True)),
        [LAYERWISE, STORE],
    ),
    "V2 and a pool that D does not read": (
        multi("consumer", config(_V2, "consumer", {"use_layerwise": True}), pool("consumer", enable_lookup=False)),
        [LAYERWISE, STORE],
    ),
    "V2 and a pool that D fills as a producer": (
        multi("consumer", handoff(_V2, "consumer"), pool("producer")),
        [PULL, STORE],
    ),
    "V1 and memcache": (
        multi("producer", handoff(_V1, "producer"), pool("producer", backend="memcache")),
        [PULL, None],
    ),
    "yuanrong": (pool("both", backend="yuanrong"), [None]),
    "V1 and preempt offload": (
        multi("consumer", handoff(_V1, "consumer"), config("PreemptOffloadConnector", "consumer", _PER_RANK)),
        [PULL, STORE],
    ),
    "recompute offload": (config("RecomputeCPUOffloadConnector", "consumer", _PER_RANK), [STORE]),
    "simple offload": (
        config("SimpleCPUOffloadConnector", "both", {"cpu_bytes_to_use": 1 << 30, "lazy_offload": False}),
        [STORE],
    ),
    "offloading": (
        config(
            "OffloadingConnector",
            "both",
            {"cpu_bytes_to_use": 8589934592, "blocks_per_chunk": 8, "spec_name": "CPUOffloadingSpec"},
        ),
        [STORE],
    ),
    "offloading with one tier": (
        config("OffloadingConnector", "both", {"cpu_bytes_to_use": 1 << 33, "spec_name": "TieringOffloadingSpec"}),
        [STORE],
    ),
    "offloading in blocks": (
        config("OffloadingConnector", "both", {"num_cpu_blocks": 1000, "block_size": 128, **_NPU_SPEC}),
        [STORE],
    ),
}
