"""Engines inside this process: vLLM's real scheduler and our real connectors, around a fake model."""
