"""Finds races: in shared memory, in global memory within a block, and between blocks."""
