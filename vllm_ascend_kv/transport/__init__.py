"""Moves KV bytes between workers. `mover` is the way in, and `backends` has each vendor's library."""
