"""Breaks the pass on purpose, to show that the generated kernels notice."""

from tvm_smem_merge.planner import barriers


def no_barriers(patch):
    patch.setattr(barriers, "place", lambda *_: {})
