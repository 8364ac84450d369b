"""Has Triton, where it is installed, compile the benchmarks' matmuls for comparison."""
