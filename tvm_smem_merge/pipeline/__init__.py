"""One kernel's way through the merge, the passes, and lowering."""
