"""Breaks the pass on purpose, to show that the generated kernels notice."""

from tvm_smem_merge.optimize.validation import Rejections
from tvm_smem_merge.pipeline import ordering, verification
from tvm_smem_merge.planner import barriers, verify


def no_barriers(patch):
    patch.setattr(barriers, "place", lambda *_: {})


def no_hazards(patch):
    patch.setattr(ordering, "with_hazards", lambda given, *_: given)


def no_plan_check(patch):
    patch.setattr(verify, "objections", lambda *_: [])


def no_validator(patch):
    patch.setattr(Rejections, "accept", lambda *_: True)


def no_verifiers(patch):
    """Let a broken kernel through, so that ``check`` can see it."""
    no_plan_check(patch)
    patch.setattr(verification, "objections", lambda *_: [])
