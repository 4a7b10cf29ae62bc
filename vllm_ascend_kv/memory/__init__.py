"""Where KV bytes are, and how to copy them within one process."""
