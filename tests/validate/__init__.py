"""The validator of rewrites."""
