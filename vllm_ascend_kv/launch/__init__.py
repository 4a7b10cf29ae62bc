"""Starts and supervises a deployment on one host, for `ascend-kv up` and `ascend-kv demo`."""
