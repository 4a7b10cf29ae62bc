"""vLLM's side: thin connectors and their scheduler and worker halves."""
