"""Stands in for memcache, which needs an Ascend driver: a store that accepts every write and holds nothing."""


class DistributedObjectStore:
    def _succeed(self, *arguments, **keywords):
        return 0

    def _zero_for_each(self, keys, *arguments):
        """From a lookup 0 means "absent", and from a write "done"."""
        return [0] * len(keys)

    init = close = register_buffer = unregister_buffer = _succeed
    batch_is_exist = batch_put_from_layers = _zero_for_each
