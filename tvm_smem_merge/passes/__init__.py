"""Runs the merge on one kernel, wraps it in TVM passes, and lowers modules."""
