"""Reads a kernel: its accesses, their indices and footprints, uniformity and kills."""
