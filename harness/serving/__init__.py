"""Real servers as processes on loopback: `vllm serve` with tiny models, the proxy and a pool."""
