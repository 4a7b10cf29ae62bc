"""What `ascend-kv demo` does and shows."""
