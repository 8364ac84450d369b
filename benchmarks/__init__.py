"""Benchmarks, and the kernels that they and the tests use. See docs/benchmarks.md."""
