"""The store: KV blocks in host memory and in a Mooncake pool. docs/store.md describes its formats."""
