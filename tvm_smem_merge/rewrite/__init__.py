"""Emits the pool and its barriers."""
