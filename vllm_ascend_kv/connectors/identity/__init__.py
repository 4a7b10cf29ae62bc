"""Reads what decides the KV from vLLM's configuration, requests and workers, and follows live updates."""
