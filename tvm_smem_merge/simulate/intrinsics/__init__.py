"""Simulates intrinsic calls, except those of ``T.ptx``."""
