"""Guesses what the search may forget about a program, so that its states repeat.

    it = it + 1; wait(bar[it % 3], it // 3 % 2)       only `it % 6` matters, once `it` is large

Forgetting is always sound, so a poor guess can lose a proof but never make a wrong one.
"""

import math

from tvm import tirx

from .evaluation import COMPARISONS
from .linear import MAX_CASES
from .program import Assign, Event, Program, terms_of
from .terms import Apply, Launch, Term, Variable, leaves, parts

_BOUNDED = tirx.FloorMod, tirx.Mod, tirx.BitwiseAnd, tirx.BitwiseXor


class Hints:
    """The guesses for one program.

    - ``launch``: the values from the launch that it uses, in a fixed order.
    - ``in_operands``: those from which a stage or a phase may be computed, as in ``tile * n + k``.
    - ``running_counts``: the variables that may grow, but are never compared with a length.
    - ``period`` and ``large``: from ``large`` on, such a count matters only modulo ``period``.
    """

    def __init__(self, program: Program) -> None:
        terms = [term for instruction in program.code for term in terms_of(instruction)]
        all_parts = dict.fromkeys(part for term in terms for part in parts(term))
        self.launch = [part for part in all_parts if isinstance(part, Launch)]
        self.period, self.large = math.lcm(2, *map(_period, terms)), 0
        compared = set(program.loop_variables)
        for part in all_parts:
            if isinstance(part, Apply) and part.op in COMPARISONS:
                if leaves(part, Launch):
                    compared |= leaves(part, Variable)
                elif leaves(part, Variable):
                    small = (number for number in leaves(part, int) if number < MAX_CASES)
                    self.large = max(self.large, max(small, default=0) + 1)
        self.running_counts: set[Variable] = set()
        self.in_operands: set[Launch] = set()
        stages: set[Term] = set()
        for instruction in program.code:
            if isinstance(instruction, Assign) and instruction.variable not in compared:
                if _unbounded(instruction.value):
                    self.running_counts.add(instruction.variable)
                self.in_operands |= leaves(instruction.value, Launch)
            elif isinstance(instruction, Event):
                self.in_operands.update(*(leaves(term, Launch) for term in instruction.operands))
                stages.update(*map(_unbounded, (*instruction.operands, *instruction.addresses)))
        # A variable that is used as it is, with no remainder taken, must stay small.
        self.running_counts = {name for name in self.running_counts if name not in stages}


def _unbounded(term: Term) -> set[Term]:
    """Return the variables and the values from the launch with which a term may grow."""
    if isinstance(term, Apply) and term.op not in _BOUNDED:
        return set[Term]().union(*map(_unbounded, term.args))
    return {term} if isinstance(term, Variable | Launch) else set()


def _period(term: Term, needed: int = 1) -> int:
    """Return the modulus to which variables must be known, to know a term modulo ``needed``."""
    if not isinstance(term, Apply):
        return needed if isinstance(term, Variable) else 1
    if isinstance(number := term.args[-1], int) and 0 < number < MAX_CASES:
        if term.op in (tirx.FloorMod, tirx.Mod, tirx.BitwiseAnd):
            needed = 1 << number.bit_length() if term.op is tirx.BitwiseAnd else number
        elif term.op in (tirx.FloorDiv, tirx.Div, tirx.RShift):
            needed *= 1 << number if term.op is tirx.RShift else number
    return math.lcm(*(_period(arg, needed) for arg in term.args))
