"""The hand-off connectors beside their peers and a single engine: `python -m benchmarks.compare`."""
