"""The stores that are compared, and the links by which they reach the pool."""

from dataclasses import dataclass, field

from benchmarks.ascend.cases import BLOCK_TOKENS, TOKENS
from benchmarks.ascend.costs import FABRIC_TO_DEVICE, OLD_ROCE_TO_DEVICE, ROCE_TO_DEVICE, Link

SPARE_BLOCKS = 4


@dataclass(frozen=True)
class Store:
    """A connector with its defaults, but for `options`."""

    name: str
    connector: str
    options: dict = field(default_factory=dict)

    @property
    def tiers(self) -> tuple[str, ...]:
        return ("pool", "host") if self is OURS else ("pool",)

    def kv_config(self, case) -> dict:
        options = dict(self.options)
        if self is OURS:  # With no more room than this, the warm-up touches all memory that a timed hit uses.
            options["host_size"] = (TOKENS + SPARE_BLOCKS * BLOCK_TOKENS) * case.token_bytes
        return {"kv_connector": self.connector, "kv_role": "kv_both", "kv_connector_extra_config": options}


# The long deadlines keep a busy machine from causing a miss.
OURS = Store("ours", "AscendKVStoreConnector", {"weights_id": "none", "lookup_seconds": 60, "fetch_seconds": 60})
PEERS = (Store("store", "AscendStoreConnector"), Store("store-async", "AscendStoreConnector", {"load_async": True}))


@dataclass(frozen=True)
class PoolLink:
    """One way to read the pool into the device."""

    name: str
    variable: str  # Which is set to 1.
    costs: Link


POOL_LINKS = (
    PoolLink("a2-roce-hixl_cs", "HCCL_INTRA_ROCE_ENABLE", ROCE_TO_DEVICE),
    PoolLink("a2-roce-comm", "HCCL_INTRA_ROCE_ENABLE", OLD_ROCE_TO_DEVICE),
    PoolLink("a3-fabric", "ASCEND_ENABLE_USE_FABRIC_MEM", FABRIC_TO_DEVICE),
)
