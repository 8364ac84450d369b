"""What can be proved about a kernel's indices: their alignment, and the bytes that they cover."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, tirx

from ..errors import warn
from ..ir import effects, tree
from ..ir.tree import Expr, Path, Var, key
from .indices import IndexExprs
from .outline import Block, LaunchVariable, LoopVariable
from .survey import Access, Survey, is_global

MOST_POINTS = 1 << 16
# A chain of bindings can double in size with each link.
MOST_INLINED_NODES = 500
_ANY_ALIGNMENT = 1 << 12


class Axis(NamedTuple):
    """A thread index or a loop's variable, which runs from 0 to below ``extent``."""

    variable: Var
    extent: int


class IndexProver:
    def __init__(self, survey: Survey) -> None:
        self.survey, self.definitions = survey, survey.outline.definitions
        self.formulas, self.analyzer = IndexExprs(self.definitions), tvm.sym.Analyzer()
        self._inlined: dict[int, Expr] = {}
        self._ranged: set[int] = set()
        self.writes_are_disjoint = cache(self._writes_are_disjoint)
        self.is_only_written = cache(self._is_only_written)
        self.footprint = cache(self._find_footprint)

    def inlined(self, expr: Expr) -> Expr:
        """Expand each binding whose value would be the same at any other time."""
        return tvm_ffi.structural_map(expr, (ir.Var, self._expanded))

    def _expanded(self, var: Var) -> Expr:
        if (name := key(var)) not in self._inlined:
            value = self.definitions.get(name)
            is_number = isinstance(value, ir.Expr) and isinstance(value.ty, ir.PrimType)
            value = self.inlined(value) if is_number and self.is_invariant(value) else var
            if len(tree.found(value, ir.Expr)) > MOST_INLINED_NODES:
                warn(
                    f"an index expands to more than {MOST_INLINED_NODES} operations, "
                    "so the accesses that use it may not be optimised"
                )
                value = var
            self._inlined[name] = value
        return self._inlined[name]

    def is_invariant(self, expr: Expr, but_for_shared: bool = False) -> bool:
        """Return whether ``expr`` loads only from global buffers that the kernel never writes."""
        survey = self.survey
        shared = {each.buffer for each in survey.outline.allocations if but_for_shared}
        roots = (survey.root(load.source) for load in tree.found(expr, ir.TensorLoad))
        return effects.is_pure(expr) and all(
            root not in survey.changing if is_global(root) else root in shared for root in roots
        )

    def simplified(self, expr: Expr) -> Expr:
        expr = self.inlined(expr)
        for var in tree.found(expr, ir.Var):
            if key(var) not in self._ranged and (extent := self._extent(var)):
                self.bound(Axis(var, extent))
        return self.analyzer.simplify(expr)

    def bound(self, axis: Axis) -> None:
        self._ranged.add(key(axis.variable))
        ends = (tirx.const(end, axis.variable.ty.dtype) for end in (0, axis.extent))
        self.analyzer.bind(axis.variable, ir.Range(*ends))

    def _extent(self, var: Var) -> int | None:
        match self.definitions.get(key(var)):
            case LaunchVariable(_, tirx.IntImm() as extent):
                return extent.value
            case LoopVariable(loop, _) if tree.is_constant(loop.min, 0) and loop.step is None:
                return loop.extent.value if isinstance(loop.extent, tirx.IntImm) else None
        return None

    def alignment(self, index: Expr) -> int:
        """Return a power of two that divides ``index``."""
        known = self.analyzer.modular_set(self.inlined(index))
        bits = known.coeff | known.base | _ANY_ALIGNMENT
        return bits & -bits

    def constant(self, expr: Expr) -> int | None:
        value = self.simplified(expr)
        return value.value if isinstance(value, tirx.IntImm) else None

    def axes(self, access: Access, within: Path) -> tuple[list[Axis], list[Axis]] | None:
        """Return the loops at or below ``within``, and the threads, each with the fastest last."""
        threads = {tag: var for tag, var in access.scope.threads if tag.startswith("threadIdx")}
        if any(tag.startswith("thread") for tag in self.survey.outline.extents.keys() - threads):
            return None
        loops = [loop for path, loop in access.scope.loops if len(path) >= len(within)]
        if not all(isinstance(loop, tirx.For) for loop in loops):
            return None
        groups = [loop.loop_var for loop in loops], [threads[t] for t in sorted(threads)[::-1]]
        outer, inner = ([Axis(var, self._extent(var) or 0) for var in group] for group in groups)
        points = math.prod(axis.extent for axis in outer + inner)
        return (outer, inner) if 0 < points <= MOST_POINTS else None

    def on_grid(self, expr: Expr, axes: Sequence[Axis]) -> Any:
        """Return the value at every point of ``axes``, or None if it depends on anything else."""
        formula, variables = self.formulas.of(expr), [self.formulas.of(a.variable) for a in axes]
        if not formula.exact or not formula.variables <= set(variables):
            return None
        shape = [axis.extent for axis in axes]
        known = dict(zip(variables, np.ix_(*map(np.arange, shape)), strict=True))
        with np.errstate(all="ignore"):
            return np.broadcast_to(formula.evaluate(known), shape).astype(np.int64)

    def are_disjoint(self, accesses: Sequence[tuple[Access, Path]]) -> bool:
        """Return whether no byte is touched twice as the block runs each statement at its path."""
        return Coverage(self).add(accesses)

    def _writes_are_disjoint(self, block: Block, buffer: Var) -> bool:
        """Unrolling leaves many stores side by side, so this is proved once for them all."""
        return self.are_disjoint([pair for pair in self._beside(block, buffer) if pair[0].writes])

    def _is_only_written(self, block: Block, buffer: Var) -> bool:
        """Return whether all that the kernel does to a buffer is such stores in ``block``."""
        writes = sum(access.writes for access, _ in self._beside(block, buffer))
        return writes == len(self.survey.of(buffer)) and self.writes_are_disjoint(block, buffer)

    def _beside(self, block: Block, buffer: Var) -> list[tuple[Access, Path]]:
        paths = (item.path for item in block.items if item.only_accesses)
        return [(access, path) for path in paths for access in self.survey.within(buffer, path)]

    def _find_footprint(self, access: Access, within: Path) -> tuple[Expr, Any] | None:
        """Return a byte offset that the whole block agrees on, and all the starts from there."""
        pitch = self.constant(access.pitch) if access.rows > 1 else 0
        if (groups := self.axes(access, within)) is None or pitch is None:
            return None
        axes, index = [*groups[0], *groups[1]], self.inlined(access.index)
        zeros = {axis.variable: tirx.const(0, axis.variable.ty.dtype) for axis in axes}
        origin = tirx.const(0, "int32")
        if (offsets := self.on_grid(index, axes)) is None:
            origin = self.simplified(tree.substituted(index, zeros))
            offsets = self.on_grid(self.simplified(index - origin), axes)
        if offsets is None or not self.formulas.of(origin).uniform:
            return None
        guards = (self.on_grid(guard, axes) for guard in access.scope.guards)
        happens = np.logical_and.reduce([offsets == offsets, *(g for g in guards if g is not None)])
        rows = offsets[happens][:, None] + pitch * np.arange(access.rows)
        return origin * access.unit, rows.ravel().astype(np.int64) * access.unit


class Coverage:
    """The bytes of one buffer that some accesses touch, to which more can be added."""

    def __init__(self, facts: IndexProver) -> None:
        self.facts, self.origin = facts, None
        self.touched: set[int] = set()
        self.is_disjoint = True

    def add(self, accesses: Sequence[tuple[Access, Path]]) -> bool:
        """Return whether it is proved that no byte has yet been touched twice."""
        for access, within in accesses:
            self.is_disjoint = self.is_disjoint and self._adds_only_new_bytes(access, within)
        return self.is_disjoint

    def _adds_only_new_bytes(self, access: Access, within: Path) -> bool:
        if (found := self.facts.footprint(access, within)) is None:
            return False
        origin, offsets = found
        self.origin = origin if self.origin is None else self.origin
        if (shift := self.facts.constant(origin - self.origin)) is None:
            return False
        new, before = (
            (offsets[:, None] + shift + np.arange(access.width)).ravel(),
            len(self.touched),
        )
        self.touched.update(new.tolist())
        return len(self.touched) == before + len(new)
