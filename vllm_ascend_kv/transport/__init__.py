"""Moves bytes and control messages between processes."""
