"""Generated kernels that are right unmerged. Run a campaign: python -m tests.fuzz."""
