"""One version of a kernel, and the model's figures for it, each worked out at most once."""

from __future__ import annotations

from functools import cache

from ..analysis.outline import Outline
from ..analysis.proofs import IndexProver
from ..analysis.survey import Aliases, is_global, survey
from ..analysis.walk import scan
from ..ir.sizes import is_symbolic, size_in_bytes
from ..ir.tree import Stmt, Var
from . import banks, traffic
from .sampling import Sampler
from .traffic import Count, Phases


class AnalyzedKernel:
    """The kernel's block must be of constant size. ``positions`` numbers its shared buffers."""

    def __init__(self, stmt: Stmt, outline: Outline, aliases: Aliases) -> None:
        self.stmt, self.aliases = stmt, aliases
        self.survey = survey(stmt, outline, aliases)
        self.facts, self.sampler = IndexProver(self.survey), Sampler(self.survey)
        self.positions = {each.buffer: i for i, each in enumerate(outline.allocations)}
        self.phases, self.choice = cache(self._phases), cache(self._choice)

    def of(self, stmt: Stmt) -> AnalyzedKernel:
        """Return the study of another version."""
        return self if stmt.same_as(self.stmt) else AnalyzedKernel(stmt, scan(stmt), self.aliases)

    def size(self, buffer: Var) -> int:
        return 0 if is_symbolic(buffer) else size_in_bytes(buffer, self.stmt)

    def count(self, buffer: Var) -> Count:
        if is_global(buffer):
            return traffic.requests(self.survey.of(buffer), self.sampler)
        return self.phases(buffer).wavefronts()

    def _phases(self, buffer: Var) -> Phases:
        return traffic.phases(self.survey.of(buffer), self.sampler)

    def _choice(self, buffer: Var, may_grow: bool) -> banks.Choice:
        if not (accesses := self.survey.of(buffer)):
            return banks.Choice(None, Count(), self.survey.obstacles.get(buffer, "it is not used"))
        return banks.choose(accesses, self.phases(buffer), self.size(buffer), self.facts, may_grow)
