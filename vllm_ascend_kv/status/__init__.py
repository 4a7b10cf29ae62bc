"""What `ascend-kv status` reads and shows."""
