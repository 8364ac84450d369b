"""What can be proved about a kernel's indices: their alignment, and the bytes that they cover.

    for i in range(4):
        a[i * 256 + tx * 4 + n * 8] = ...

The index is a multiple of 4. With 64 threads, no two of its 256 values are equal, whatever n is.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer

from ..ir import effects, tree
from ..ir.bindings import inliner
from ..ir.sizes import size_in_bytes
from ..ir.tree import Path, is_global, key
from .indices import Grid, IndexExprs, LaunchVariable, LoopVariable
from .outline import Access, Block, Outline
from .table import AccessTable

MAX_POINTS = 1 << 16
_ANY_ALIGNMENT = 1 << 12
_WORDS = "int32", "uint32", "int64", "uint64"


class Axis(NamedTuple):
    """A thread index or a loop's variable, which runs from 0 to below ``extent``."""

    variable: Var
    extent: int


class IndexProver:
    """Answers questions on one kernel's accesses. What it cannot prove, it denies.

    ``inlined`` expands each binding whose value would be the same at any other time.
    """

    def __init__(self, outline: Outline, table: AccessTable, trusting: bool) -> None:
        self.outline, self.table, self.definitions = outline, table, outline.definitions
        self.indices, self.analyzer = IndexExprs(self.definitions, trusting), tvm.sym.Analyzer()
        self._ranged: set[int] = set()
        self.inlined = inliner(self._invariant_value)
        self.writes_are_disjoint = cache(self._writes_are_disjoint)
        self.is_only_written = cache(self._is_only_written)
        self.footprint = cache(self._find_footprint)
        self._alignments: dict[Expr, int] = {}

    def _invariant_value(self, var: Var) -> Expr | None:
        value = self.definitions.get(key(var))
        if isinstance(value, Expr) and isinstance(value.ty, ir.PrimType):
            return value if self.is_invariant(value) else None
        return None

    def is_invariant(self, expr: Expr, but_for_shared: bool = False) -> bool:
        """Return whether ``expr`` loads only from global buffers that the kernel never writes."""
        table = self.table
        shared = {each.buffer for each in self.outline.allocations if but_for_shared}
        roots = (table.root(load.source) for load in tree.find_all(expr, ir.TensorLoad))
        fixed = (
            each not in table.changing if is_global(each) else each in shared for each in roots
        )
        return effects.is_pure(expr) and all(fixed)

    def simplified(self, expr: Expr) -> Expr:
        """Simplify, knowing the ranges of threads and loops."""
        return self.analyzer.simplify(self._with_ranges(expr))

    def bounds(self, expr: Expr) -> tuple[int, int]:
        """Return numbers that ``expr`` is never below or above."""
        known = self.analyzer.const_int_bound(_in_integers(self._with_ranges(expr)))
        wraps = known.min_value < 0 and str(expr.ty.dtype).startswith("uint")
        return (0, 1 << 64) if wraps else (known.min_value, known.max_value)

    def _with_ranges(self, expr: Expr) -> Expr:
        expr = self.inlined(expr)
        for var in tree.find_all(expr, ir.Var):
            if key(var) not in self._ranged and (extent := self._extent(var)):
                self.bound(Axis(var, extent))
        return expr

    def bound(self, axis: Axis) -> None:
        """Tell the simplifier a variable's range."""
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
        if index not in self._alignments:
            known = self.analyzer.modular_set(_in_integers(self.inlined(index)))
            bits = known.coeff | known.base | _ANY_ALIGNMENT
            self._alignments[index] = bits & -bits
        return self._alignments[index]

    def constant(self, expr: Expr) -> int | None:
        value = self.simplified(expr)
        return value.value if isinstance(value, tirx.IntImm) else None

    def parameters(self, expr: Expr) -> list[Var]:
        """Return the integers in ``expr`` that are given at launch."""
        variables = dict.fromkeys(tree.find_all(self.inlined(expr), ir.Var))
        bound = {each.var for each in tree.find_all(self.inlined(expr), tirx.Let)}
        given = (v for v in variables if key(v) not in self.definitions and v not in bound)
        return [v for v in given if isinstance(v.ty, ir.PrimType) and "int" in str(v.ty.dtype)]

    def axes(
        self, access: Access, within: Path, exact: bool = True
    ) -> tuple[list[Axis], list[Axis]] | None:
        """Return the loops at or below ``within``, and the threads, each with the fastest last.

        Unless ``exact``, a loop may have more iterations here than it runs.
        """
        threads = {tag: var for tag, var in access.scope.threads if tag.startswith("threadIdx")}
        if any(tag.startswith("thread") for tag in self.outline.extents.keys() - threads):
            return None
        around = [loop for path, loop in access.scope.loops if len(path) >= len(within)]
        if len(loops := [loop for loop in around if isinstance(loop, tirx.For)]) < len(around):
            return None
        groups = [loop.loop_var for loop in loops], [threads[t] for t in sorted(threads)[::-1]]
        extent = self._extent if exact else partial(self._most_iterations, access)
        outer, inner = ([Axis(var, extent(var) or 0) for var in group] for group in groups)
        points = math.prod(axis.extent for axis in outer + inner)
        return (outer, inner) if 0 < points <= MAX_POINTS else None

    def _most_iterations(self, access: Access, var: Var) -> int | None:
        """An index that grows from zero leaves its buffer, however long the loop may be."""
        definition = self.definitions.get(key(var))
        if (extent := self._extent(var)) or not isinstance(definition, LoopVariable):
            return extent
        if not tree.is_constant(definition.loop.min, 0) or definition.loop.step is not None:
            return None
        most, index = self.bounds(definition.loop.extent)[1], self.inlined(access.index)
        start = tree.substituted(index, {var: tirx.const(0, var.ty.dtype)})
        step = self.constant(tree.substituted(index, {var: var + 1}) - index) or 0
        size = 0 if is_global(access.buffer) else size_in_bytes(access.buffer, definition.loop)
        if step > 0 and self.bounds(start)[0] >= 0 and isinstance(size, int) and size:
            return min(most, -(-size // (step * access.unit)))
        return most

    def on_grid(self, expr: Expr, axes: Sequence[Axis]) -> Any:
        """Return the value at every point of ``axes``, or None if it depends on anything else."""
        value, ranges = self.indices.of(expr), {self.indices.of(v): range(n) for v, n in axes}
        if not value.is_function_of(ranges):
            return None
        grid = Grid(ranges)
        return np.broadcast_to(grid.at(value), grid.shape).astype(np.int64)

    def are_disjoint(self, accesses: Sequence[tuple[Access, Path]]) -> bool:
        """Return whether no byte is touched twice as the block runs each statement at its path."""
        return Coverage(self).add(accesses)

    def _writes_are_disjoint(self, block: Block, buffer: Buffer) -> bool:
        """Unrolling leaves many stores side by side, so this is proved once for them all."""
        return self.are_disjoint([pair for pair in self._beside(block, buffer) if pair[0].writes])

    def _is_only_written(self, block: Block, buffer: Buffer) -> bool:
        """Return whether all that the kernel does to a buffer is such stores in ``block``."""
        writes = sum(access.writes for access, _ in self._beside(block, buffer))
        is_all = writes == len(self.table.of(buffer)) and buffer not in self.table.unlisted
        return is_all and self.writes_are_disjoint(block, buffer)

    def _beside(self, block: Block, buffer: Buffer) -> list[tuple[Access, Path]]:
        paths = (item.path for item in block.items if item.only_accesses)
        return [(access, path) for path in paths for access in self.table.within(buffer, path)]

    def _find_footprint(self, access: Access, within: Path) -> tuple[Expr, Any] | None:
        """Return a byte offset that the whole block agrees on, and all the starts from there."""
        pitch = self.constant(access.pitch) if access.rows > 1 else 0
        if (groups := self.axes(access, within, exact=False)) is None or pitch is None:
            return None
        axes, index = [*groups[0], *groups[1]], self.inlined(access.index)
        zeros = {axis.variable: tirx.const(0, axis.variable.ty.dtype) for axis in axes}
        origin = tirx.const(0, "int32")
        if (offsets := self.on_grid(index, axes)) is None:
            origin = self.simplified(tree.substituted(index, zeros))
            offsets = self.on_grid(self.simplified(index - origin), axes)
        if offsets is None or not self.indices.of(origin).uniform:
            return None
        guards = (self.on_grid(guard, axes) for guard in access.guards)
        happens = np.logical_and.reduce([offsets == offsets, *(g for g in guards if g is not None)])
        rows = offsets[happens][:, None] + pitch * np.arange(access.rows)
        return origin * access.unit, rows.ravel().astype(np.int64) * access.unit


def _in_integers(expr: Expr) -> Expr:
    """TVM's analyzer looks through any cast, so one that rounds or wraps becomes a variable."""

    def opaque(cast: tirx.Cast) -> Expr:
        is_exact = str(cast.ty.dtype) in _WORDS and str(cast.value.ty.dtype) in _WORDS
        return cast if is_exact else Var("cast", cast.ty)

    return tree.mapped(expr, (tirx.Cast, opaque))


class Coverage:
    """The bytes of one buffer that some accesses touch, to which more can be added."""

    def __init__(self, prover: IndexProver) -> None:
        self.prover = prover
        self.origin: Expr | None = None
        self.touched: set[int] = set()
        self.is_disjoint = True

    def add(self, accesses: Sequence[tuple[Access, Path]]) -> bool:
        """Return whether it is proved that no byte has yet been touched twice."""
        self.is_disjoint = self.is_disjoint and all(starmap(self._adds_only_new_bytes, accesses))
        return self.is_disjoint

    def _adds_only_new_bytes(self, access: Access, within: Path) -> bool:
        if (found := self.prover.footprint(access, within)) is None:
            return False
        origin, offsets = found
        self.origin = origin if self.origin is None else self.origin
        if (shift := self.prover.constant(origin - self.origin)) is None:
            return False
        before = len(self.touched)
        new = (offsets[:, None] + shift + np.arange(access.width)).ravel()
        self.touched.update(new.tolist())
        return len(self.touched) == before + len(new)
