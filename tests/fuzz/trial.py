"""Judges one generated kernel, and shrinks one that fails."""

import copy
import warnings

import numpy as np
import tvm

from tvm_smem_merge import check
from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.pipeline.lowering import lower

from ..helpers.kit import ASYNC_COPY, config
from .complete import completed
from .generate import generate
from .program import INPUT_ROWS, PARAMETER, THREADS, Nest, walk
from .reference import Reference
from .script import script

REFUSED = "refused by TVM"


class Trial:
    config = ASYNC_COPY

    def __init__(self, seed, program=None, target="sm_80"):
        self.seed, self.target = seed, target
        self.program = generate(seed, target) if program is None else program
        data = np.random.default_rng(seed).integers(0, 100, (INPUT_ROWS, THREADS), np.int32)
        whole = completed(self.program, data)
        self.script, self.expected = script(whole), Reference(whole, data).output
        self.arguments = [data, np.zeros(THREADS, np.int32), PARAMETER]
        self.func = tvm.script.from_source(self.script)

    def fault(self, **options):
        """Return what is wrong with the merged kernel: nothing, REFUSED, or a description."""
        given = config(**options) | self.config
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", MergeWarning)
                result = check(self.func, self.target, self.arguments, given)
        except Exception as error:
            return REFUSED if self._is_tvms(error) else f"{type(error).__name__}: {error}"
        if result.findings:
            return str(result.findings[0])
        return "" if (result.outputs[1] == self.expected).all() else "wrong output"

    def _is_tvms(self, error):
        """TVM cannot lower some sound kernels. ThreadSync runs before our pass."""
        if "Cannot insert syncs inside condition" in str(error):
            return True
        try:
            lower(self.func, self.target, self.config)
        except Exception as with_flag_off:
            return str(with_flag_off) == str(error.__cause__)
        return False

    def shrunk(self, **options):
        """Return the smallest trial found that has a fault of the same kind."""
        best, kind = self, self.fault(**options).split()[0]
        position = 0
        while position < len(list(walk(best.program))):
            smaller = (
                Trial(self.seed, each, self.target) for each in _without(best.program, position)
            )
            found = next((t for t in smaller if t.fault(**options).startswith(kind)), None)
            best, position = (found, position) if found else (best, position + 1)
        return best


def _without(program, position):
    """Yield the program without one node, and then with a uniform branch's arm in its place."""
    node = list(walk(program))[position]
    is_branch = isinstance(node, Nest) and node.kind == "if" and node.together
    for replacement in [[], *(node.blocks if is_branch else [])]:
        smaller, victim, instead = copy.deepcopy((program, node, replacement))
        for block in [smaller, *(b for each in walk(smaller) for b in getattr(each, "blocks", ()))]:
            block[:] = [new for old in block for new in (instead if old is victim else [old])]
        yield smaller
