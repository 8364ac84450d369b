"""Implements ``autotune``, which chooses each kernel's options by timing them on the GPU."""
