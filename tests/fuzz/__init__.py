"""Generated kernels that are right with a buffer each. Run a campaign: python -m tests.fuzz."""
