"""`ascend-kv doctor`: checks a host, a configuration and the path to a peer."""
