"""The store connector, which reuses KV from host memory and from a pool."""

from vllm_ascend_kv.connectors.store.connector import AscendKVStoreConnector

__all__ = ["AscendKVStoreConnector"]

# The old names that work with this module as `kv_connector_module_path`.
MooncakeConnectorStoreV1 = AscendStoreConnector = AscendKVStoreConnector
