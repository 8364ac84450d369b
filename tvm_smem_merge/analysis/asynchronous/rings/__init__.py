"""Proves when the bulk loads of a ring have landed, whether or not its length is known."""
