"""The pool that engines share: its objects' format, lookups, transfers, the back ends' interface, and Mooncake."""
