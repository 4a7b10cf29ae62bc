"""How P and D learn each other's address: tickets, `kv_transfer_params`, and calls to a proxy or metaserver."""
