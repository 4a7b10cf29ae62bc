"""The connectors that are compared, each with its defaults."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Contender:
    """With `layerwise`, D hears of a request first and calls a metaserver. Otherwise P's answer starts D."""

    name: str
    connector: str
    layerwise: bool
    options: dict = field(default_factory=dict)
    needs_dense_cache: bool = False

    def kv_config(self, role: str, prefill_ranks: int, port: int) -> dict:
        config = {"kv_connector": self.connector, "kv_role": role, "kv_load_failure_policy": "fail"}
        if self is OURS:
            return config | {"kv_connector_extra_config": dict(self.options)}
        sizes = {"prefill": {"dp_size": 1, "tp_size": prefill_ranks}, "decode": {"dp_size": 1, "tp_size": 1}}
        return config | {"kv_port": port, "kv_connector_extra_config": sizes | self.options}


OURS = Contender("ours", "AscendKVLayerwiseConnector", True, {"weights_id": "none"})
PEERS = (
    Contender("v2-pull", "MooncakeConnectorV2", False),
    Contender("v2-layerwise", "MooncakeConnectorV2", True, {"use_layerwise": True}),
    Contender("v1-pull", "MooncakeConnectorV1", False),
    # It ignores strides, and so moves wrong bytes from the pages of K and V that 0.35 allocates.
    Contender("v1-layerwise", "MooncakeLayerwiseConnector", True, needs_dense_cache=True),
)
