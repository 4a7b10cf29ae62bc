"""The store: KV blocks in host memory and in a pool that engines share. docs/store.md describes its formats.

In the scheduler's process, `tier`, `index` and `ledger` say what the host tier holds, `request` what a hit needs, and
`fetcher`, `saver` and `swap` turn that into `jobs`, which a `step` carries to the workers. In each worker, `host` has
the memory, and `pool.transfers` moves blocks between it and the pool.
"""
