"""KV-cache connectors for vLLM on Ascend NPUs. Importing this module imports neither vLLM nor PyTorch."""

import importlib
import importlib.util
from typing import Any

_CONNECTORS = {
    "AscendKVLayerwiseConnector": "connectors.handoff",
    "AscendKVPullConnector": "connectors.handoff",
    "AscendKVStoreConnector": "connectors.store",
    "LLMDataDistCMgrConnector": "connectors.handoff",
}
# vllm-ascend registers these itself, and its plugin fails if they are taken.
_VLLM_ASCEND_NAMES = {
    "MooncakeLayerwiseConnector": "connectors.handoff",
    "MooncakeConnectorV1": "connectors.handoff",
    "MooncakeConnectorStoreV1": "connectors.store",
    "AscendStoreConnector": "connectors.store",
}
_EXPORTS = {**_CONNECTORS, **_VLLM_ASCEND_NAMES, "PausingScheduler": "scheduling.scheduler"}


def register() -> None:
    """vLLM's plugin entry point: make the connector names known without importing the connectors."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    names = [*_CONNECTORS, *(() if importlib.util.find_spec("vllm_ascend") else _VLLM_ASCEND_NAMES)]
    for name in names:
        try:
            KVConnectorFactory.register_connector(name, __name__, name)
        except ValueError:
            continue  # Plugins load several times in one process.
    importlib.import_module(f"{__name__}.scheduling").prepare()


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"{__name__} has no {name!r}; it offers {', '.join(_EXPORTS)}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)
