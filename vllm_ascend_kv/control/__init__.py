"""The authenticated message channel between processes, and the addresses that it uses."""
