"""Changes that must be made before some of TVM's own passes, and so before the merge."""
