"""Records how each version of a kernel was made. Its recipe names the changes, as plain data.

The logger ``tvm_smem_merge`` shows the kernel after each step, at the level DEBUG.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from tvm import tirx

from ..config import LOGGER
from ..ir import tree
from ..ir.tree import Path
from .analyzed import AnalyzedKernel
from .layout import Layout
from .step import Proposal, Request, Step

_log = logging.getLogger(LOGGER)


class Move(NamedTuple):
    """One change in a recipe: what a step does to some buffers, in the statement at ``path``."""

    step: str
    buffers: tuple[int, ...]
    path: Path | None
    description: str

    @classmethod
    def of(cls, step: Step[Any], proposal: Proposal[Any]) -> Move:
        done = "; ".join(verdict.reason for verdict in proposal.verdicts if verdict.made)
        return cls(step.name, tuple(sorted(proposal.buffers)), proposal.path, done)


Recipe = tuple[Move, ...]


@dataclass(frozen=True, eq=False)
class Version:
    """A kernel that ``step`` made of ``parent``, by the proposals that were ``taken``."""

    kernel: AnalyzedKernel
    recipe: Recipe = ()
    parent: Version | None = None
    step: Step[Any] | None = None
    taken: Sequence[Proposal[Any]] = ()

    def after(self, step: Step[Any], taken: Sequence[Proposal[Any]], recipe: Recipe) -> Version:
        """Return the version that some of a step's changes make of this one."""
        stmt = step.apply(self.kernel, [proposal.change for proposal in taken])
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("after %s:\n%s", step.name, stmt.script())
        return Version(self.kernel.changed_to(stmt), recipe, self, step, taken)

    def history(self) -> list[Version]:
        """Return the versions from the original to this one."""
        return [*(self.parent.history() if self.parent else ()), self]

    def changes(self) -> Iterator[Proposal[Any]]:
        """Yield every proposal that was taken on the way to this version."""
        return (proposal for version in self.history() for proposal in version.taken)

    def before(self, step: Step[Any]) -> Version:
        """Return the version to which a step was applied, or this one if it was not."""
        return next((v.parent for v in self.history() if v.parent and v.step is step), self)

    def changed_by(self, step: Step[Any]) -> frozenset[int]:
        """Return the buffers that a step has changed."""
        return frozenset(i for move in self.recipe if move.step == step.name for i in move.buffers)

    @property
    def needs_layout(self) -> frozenset[int]:
        """The buffers in which the changes make bank conflicts."""
        return frozenset().union(*(proposal.needs_layout for proposal in self.changes()))

    @property
    def growth(self) -> Counter[int]:
        """The bytes that each shared buffer has gained, if it has."""
        return sum((Counter(proposal.cost.bytes) for proposal in self.changes()), Counter())

    @property
    def layouts(self) -> dict[int, Layout]:
        """The map from the author's bytes to the present ones, for each buffer that has moved."""
        layouts: dict[int, Layout] = {}
        for position, new in (pair for each in self.changes() for pair in each.layouts.items()):
            layouts[position] = layouts[position].then(new) if position in layouts else new
        return layouts

    @property
    def moved_lines(self) -> frozenset[str | None]:
        """The source lines of the stores that were moved. Every rewrite keeps a store's line."""
        moved = [stmt for proposal in self.changes() for stmt in proposal.moves]
        calls = (each for each in tree.find_all(moved, tirx.Evaluate) if not tree.is_no_op(each))
        return frozenset(map(tree.location, [*tree.find_all(moved, tirx.BufferStore), *calls]))

    def log_recipe(self) -> None:
        """Show the recipe in the debug log, with a line for each change."""
        if self.recipe and _log.isEnabledFor(logging.DEBUG):
            names = [buffer.name for buffer in self.kernel.positions]
            lines = (
                f"  {step}({', '.join(names[i] for i in buffers)}) {description}".rstrip()
                for step, buffers, _, description in self.recipe
            )
            _log.debug("recipe:\n%s", "\n".join(lines))


class Versions:
    """Makes the versions of one kernel. Each recipe is applied and analysed only once."""

    def __init__(self, kernel: AnalyzedKernel, request: Request) -> None:
        self.original, self.request = Version(kernel), request
        self.proposals, self._made = cache(self._proposals), dict[Recipe, Version]()

    def _proposals(self, version: Version, step: Step[Any]) -> Sequence[Proposal[Any]]:
        """Return what a step proposes for a version."""
        request = replace(self.request, needs_layout=version.needs_layout)
        return list(step.proposals(version.kernel, request))

    def applied(
        self, version: Version, step: Step[Any], chosen: Sequence[Proposal[Any]]
    ) -> Version:
        """Return the version that the changes among some proposals make of another."""
        taken = [proposal for proposal in chosen if proposal.change is not None]
        recipe = (*version.recipe, *(Move.of(step, proposal) for proposal in taken))
        if taken and recipe not in self._made:
            self._made[recipe] = version.after(step, taken, recipe)
        return self._made[recipe] if taken else version
