"""Tests of the verifier of emitted kernels."""
