"""Runs lowered kernels on the CPU and finds faults. It shares no analysis with the pass.

A block's threads run together, as the rows of numpy arrays. Every value carries a *taint*, which is
nonzero where the value came from bytes that were never written. ``check.py`` is the entry point.
"""
