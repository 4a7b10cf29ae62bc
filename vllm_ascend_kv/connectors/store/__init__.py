"""The store connector, which reuses KV from host memory and from a pool."""

from vllm_ascend_kv.connectors.store.connector import AscendKVStoreConnector

__all__ = ["AscendKVStoreConnector"]
