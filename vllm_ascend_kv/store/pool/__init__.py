"""The pool that engines share: the format of its objects, lookups, transfers, and the Mooncake client."""
