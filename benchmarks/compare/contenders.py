"""Who is measured, and the settings that serve each best."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.compare.wheels import NIXL, VLLM_ASCEND, Wheels

SINGLE = "single"
# What our own transport sets. Without the first, a fragmented cache overflows Mooncake's queue.
MOONCAKE_ENV = {"MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": 65535, "MC_FORCE_TCP": 1, "MC_LOG_LEVEL": "WARNING"}


class Contender(NamedTuple):
    """A connector to measure, or the single engine, with its settings.

    `engine` maps a free port to an engine's KV configuration and environment. `params` says where P is.
    """

    label: str
    engine: Callable[[int], tuple[dict, dict]] | None = None
    router: str | None = None  # One of the protocols of `routers.Router`. Ours use our proxy.
    params: Callable[[str, int], dict] = lambda host, port: {}
    layout: str = "split"
    layerwise: bool = False
    spins: bool = False  # It burns a core while idle.
    wheels: Wheels | None = None

    @property
    def is_peer(self):
        return self.router is not None


def ours(connector):
    return lambda port: ({"kv_connector": connector}, {})


def vllm_ascend(port):
    sizes = {"tp_size": 1, "dp_size": 1}
    config = {
        "kv_connector": "PeerConnector",
        "kv_connector_module_path": "benchmarks.compare.ascend_shim",
        "kv_port": port,
        "kv_connector_extra_config": {"prefill": sizes, "decode": sizes},
    }
    return config, MOONCAKE_ENV


def mooncake(port):
    config = {"kv_connector": "MooncakeConnector", "kv_connector_extra_config": {"mooncake_protocol": "tcp"}}
    return config, MOONCAKE_ENV | {"VLLM_MOONCAKE_BOOTSTRAP_PORT": port}


def nixl(port):
    config = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
    config["kv_connector_extra_config"] = {"num_threads": 0}
    return config, {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "VLLM_NIXL_SIDE_CHANNEL_PORT": port}


CONTENDERS = {
    SINGLE: Contender("single engine"),
    "layerwise": Contender("ours, layerwise", ours("AscendKVLayerwiseConnector"), layerwise=True),
    "pull": Contender("ours, pull", ours("AscendKVPullConnector")),
    "vllm-ascend": Contender("vllm-ascend layerwise", vllm_ascend, "decode_first", layerwise=True, wheels=VLLM_ASCEND),
    "mooncake": Contender(
        "vLLM Mooncake",
        mooncake,
        "both_at_once",
        lambda host, port: {"remote_bootstrap_addr": f"http://{host}:{port}", "remote_engine_id": "prefill"},
        layout="fused",
    ),
    "nixl": Contender("vLLM NIXL", nixl, "prefill_first", layout="fused", spins=True, wheels=NIXL),
}
