"""For --worker-extension-cls, in a negative control: each of two ranks takes the other's tokens for its own."""

from vllm_ascend_kv.connectors import compat

_context_shard = compat.context_shard
compat.context_shard = lambda parallel: 1 - _context_shard(parallel)


class SwappedShards:
    """Importing it does the work, before the worker has a connector."""
