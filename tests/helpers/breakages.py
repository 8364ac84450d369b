"""Breaks the pass on purpose, to show that the generated kernels notice."""

from tvm_smem_merge.optimize.costs import Cost
from tvm_smem_merge.optimize.search import Candidate
from tvm_smem_merge.optimize.steps import PREPARATIONS, rotation
from tvm_smem_merge.optimize.validation import Rejections
from tvm_smem_merge.passes import ordering, verification
from tvm_smem_merge.planner import barriers, verify


def no_barriers(patch):
    patch.setattr(barriers, "place", lambda *_: {})


_SCORE = Candidate.score.func


def no_hazards(patch):
    patch.setattr(ordering, "with_hazards", lambda given, *_: given)


def no_plan_check(patch):
    patch.setattr(verify, "objections", lambda *_: [])


def every_preparation_pays(patch):
    """Make the cost model find each prepared kernel faster than the one before."""

    def biased(self):
        names = {move.step for move in self.version.recipe} & {s.name for s in PREPARATIONS}
        return _SCORE(self)._replace(cycles=0.5 ** len(names))

    patch.setattr(Candidate, "score", property(biased))
    patch.setattr(Candidate, "score_in_place_of", lambda self, _: self.score)


def every_rotation_pays(patch):
    """Make the cost model expect a gain from each rotation, and no price."""
    patch.setattr(rotation, "Cost", lambda **_: Cost(-1e12, -1e12, -1e12, -1e12))


def no_validator(patch):
    patch.setattr(Rejections, "accept", lambda *_: True)


def no_verifiers(patch):
    """Let a broken kernel through, so that ``check`` can see it."""
    no_plan_check(patch)
    patch.setattr(verification, "objections", lambda *_: [])
