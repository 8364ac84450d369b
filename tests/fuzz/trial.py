"""Judges one generated kernel, and shrinks one that fails."""

import copy

import numpy as np
import tvm

from ..helpers.kit import ASYNC_COPY
from .complete import completed
from .generate import generate
from .program import BLOCKS, INPUT_ROWS, PARAMETER, THREADS, Nest, walk
from .reference import Reference
from .script import script
from .verdicts import fault_of


class Trial:
    config = ASYNC_COPY

    def __init__(self, seed, program=None, target="sm_80"):
        self.seed, self.target = seed, target
        self.program = generate(seed, target) if program is None else program
        data = np.random.default_rng(seed).integers(0, 100, (INPUT_ROWS, THREADS), np.int32)
        whole, self.shape = completed(self.program, data), BLOCKS[seed // 4 % len(BLOCKS)]
        has_barriers = seed % 4 == 0
        self.script = script(whole, self.shape, has_barriers)
        self.expected = Reference(whole, data).output
        self.tally = [
            f"{len(self.shape)}-D block",
            *["no barriers of its own"] * (not has_barriers),
        ]
        self.arguments = [data, np.zeros(THREADS, np.int32), PARAMETER]
        self.func = tvm.script.from_source(self.script)

    def fault(self, **options):
        return fault_of(self, options, {1: self.expected})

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
