"""The hand-off connectors, which move a prompt's KV from a prefill engine (P) to a decode engine (D)."""

from vllm_ascend_kv.connectors.handoff.connector import AscendKVLayerwiseConnector, AscendKVPullConnector

__all__ = ["AscendKVLayerwiseConnector", "AscendKVPullConnector"]
