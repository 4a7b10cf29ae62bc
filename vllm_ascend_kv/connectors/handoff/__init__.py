"""The hand-off connectors, which move a prompt's KV from a prefill engine (P) to a decode engine (D)."""

from vllm_ascend_kv.connectors.handoff.connector import AscendKVLayerwiseConnector, AscendKVPullConnector

__all__ = ["AscendKVLayerwiseConnector", "AscendKVPullConnector"]

# The old names that work with this module as `kv_connector_module_path`. A name's defaults follow from it.
MooncakeLayerwiseConnector = AscendKVLayerwiseConnector
MooncakeConnectorV1 = LLMDataDistCMgrConnector = AscendKVPullConnector
