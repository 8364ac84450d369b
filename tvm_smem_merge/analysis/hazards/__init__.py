"""Finds what threads may do to each other within one shared buffer."""
