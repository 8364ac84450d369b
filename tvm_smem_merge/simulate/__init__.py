"""Runs lowered kernels on the CPU and finds faults. It shares no analysis with the pass."""
