"""What decides the KV: the weights, the adapter, the settings of the engine, and the prompt."""
