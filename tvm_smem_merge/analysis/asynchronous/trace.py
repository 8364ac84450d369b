"""Runs a kernel's control flow for all of its threads, to list when some statements run.

    for k in range(4):
        if tx == 0:
            arrive(bar[k % 2])        four times, by thread 0, with k at 0, 1, 2 and 3

It tracks the integers in variables and scalar locals that follow from constants and thread indices.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...errors import Unprovable
from ...ir import tree
from ...ir.tree import Path, key
from ...planner import model
from ..indices import Grid, IndexExpr, IndexExprs, LaunchVariable
from ..locals import plain_locals, stored
from ..outline import Outline

MAX_STEPS = 100_000
Mask = Any
"""A boolean for each thread."""
Steps = Iterator[tuple[Path | None, Mask]]


class Undecided(Exception):
    """A branch depends on a launch argument, so the caller must trace both of its outcomes."""


class _Values(IndexExprs):
    """Translates expressions without expanding bindings, whose values the trace tracks itself.

    A load of one of ``locals_`` is treated as a variable.
    """

    def __init__(self, outline: Outline, locals_: Collection[tirx.Buffer]) -> None:
        launched = outline.definitions.items()
        super().__init__({k: v for k, v in launched if isinstance(v, LaunchVariable)})
        self.locals = locals_

    def of(self, expr: Expr) -> IndexExpr:
        if isinstance(expr, ir.TensorLoad) and expr.source in self.locals:
            return super().of(expr.source)
        return super().of(expr)


class Trace:
    """One run of a kernel, which lists each execution of the statements in ``wanted``.

    ``outcomes`` fixes the value of conditions that depend on launch arguments.
    """

    def __init__(
        self,
        kernel: Stmt,
        outline: Outline,
        indices: IndexExprs,
        wanted: Collection[Path],
        outcomes: Mapping[Hashable, bool],
    ) -> None:
        if outline.threads is None:
            raise Unprovable("the block's size is not constant", "trace-block-size")
        self.kernel, self.outline, self.indices, self.outcomes = kernel, outline, indices, outcomes
        self.wanted, self.ancestors = {*wanted}, {p[:i] for p in wanted for i in range(len(p))}
        self.barriers = {item.path for item in outline.body.walk() if item.event == model.Barrier()}
        self.exits = {item.path: item.jump for item in outline.body.walk() if item.jump}
        self.locals = scalar_locals(kernel)
        self.of = cache(_Values(outline, self.locals).of)
        self.children, self.stored = cache(tree.children), cache(lambda s: stored(s) & self.locals)
        self.everyone, self.steps = np.ones(outline.threads, bool), 0
        self.known: dict[IndexExpr, tuple[Any, Mask]] = {}
        self.alive, self.lost = self.everyone.copy(), ""

    def run(self) -> Steps:
        """Yield each wanted path with the threads that run it. A block-wide barrier has None."""
        return self._statement(self.kernel, (), self.everyone)

    def values(self, expr: Expr, active: Mask) -> Any:
        """Return each thread's value of ``expr``, or None if it is unknown for an active thread."""
        value = self.of(expr)
        for variable in value.variables - self.known.keys():
            if (ids := thread_values(self.outline, variable.op)) is not None:
                self.known[variable] = ids, self.everyone
        if not value.is_function_of(self.known):
            return None
        if not all(self.known[var][1][active].all() for var in value.variables):
            return None
        grid = Grid({}, ((var, self.known[var][0]) for var in value.variables))
        return np.broadcast_to(grid.at(value), active.shape)

    def _assign(self, var: Expr, values: Any, active: Mask) -> None:
        """Set a variable for the active threads. ``values`` is None if they are unknown."""
        old, is_known = self.known.get(variable := self.of(var), (0, ~self.everyone))
        if values is None:
            self.known[variable] = old, is_known & ~active
        else:
            self.known[variable] = np.where(active, values, old), is_known | active

    def _statement(self, stmt: Stmt, path: Path, active: Mask) -> Steps:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise Unprovable(
                f"its loops take more than {MAX_STEPS:,} steps to follow", "trace-too-long"
            )
        if not (active := active & self.alive).any():
            return
        if path in self.wanted:
            if self.lost:
                raise Unprovable(self.lost, "trace-lost-threads")
            yield path, active
        elif path in self.barriers and active.all():
            yield None, active
        elif path in self.exits:
            if self.exits[path] != "return":
                raise Unprovable("its loop may be left early", "trace-early-exit")
            self.alive &= ~active
        elif isinstance(stmt, tirx.Bind):
            value = self.outline.definitions.get(key(stmt.var))
            value = value if isinstance(value, Expr) else stmt.value
            values = self.values(value, active) if is_integer(value) else None
            self._assign(stmt.var, values, active)
        elif isinstance(stmt, tirx.BufferStore) and stmt.buffer in self.locals:
            values = self.values(stmt.value, active) if is_integer(stmt.value) else None
            self._assign(stmt.buffer, values, active)
        elif isinstance(stmt, tirx.IfThenElse):
            yield from self._branch(stmt, path, active)
        elif isinstance(stmt, tirx.For | tirx.While):
            yield from self._loop(stmt, path, active)
        else:
            for position, child in enumerate(self.children(stmt)):
                yield from self._statement(child, (*path, position), active)

    def holds(self, condition: Expr, active: Mask, matters: bool = True) -> Mask | None:
        """Return the threads for which a condition holds, or None if that is unknown.

        Raise ``Undecided`` if it ``matters``, depends only on the launch, and has no outcome yet.
        """
        if (values := self.values(condition, active)) is not None:
            return values != 0
        meaning = self.indices.of(condition)
        if (
            not matters
            or not meaning.uniform
            or any(v.depth is not None for v in meaning.variables)
        ):
            return None
        if meaning not in self.outcomes:
            raise Undecided(meaning)
        return self.everyone & self.outcomes[meaning]

    def _branch(self, stmt: tirx.IfThenElse, path: Path, active: Mask) -> Steps:
        matters = path in self.ancestors or any(tree.is_within(jump, path) for jump in self.exits)
        if (taken := self.holds(stmt.condition, active, matters)) is None:
            return self._skip(
                stmt, path, active, "it is under a condition that is known only at run time"
            )
        for position, arm in enumerate(self.children(stmt)):
            in_arm = taken if position == 0 else np.logical_not(taken)
            yield from self._statement(arm, (*path, position), active & in_arm)

    def _loop(self, loop: tirx.For | tirx.While, path: Path, active: Mask) -> Steps:
        reason = "its loop's iterations are counted only at run time"
        if path not in self.ancestors:
            return self._skip(loop, path, active, reason, ("return",))
        test = _test(loop)
        if isinstance(loop, tirx.For):
            self._assign(loop.loop_var, self.values(loop.min, active), active)
            following = loop.loop_var + (1 if loop.step is None else loop.step)
        while (active := active & self.alive).any():
            if (going_on := self.values(test, active)) is None:
                raise Unprovable(reason, "trace-loop-length")
            active = active & (going_on != 0)
            yield from self._statement(loop.body, (*path, 0), active)
            if isinstance(loop, tirx.For):
                self._assign(loop.loop_var, self.values(following, active), active)

    def _skip(
        self,
        stmt: Stmt,
        path: Path,
        active: Mask,
        reason: str,
        jumps: Collection[str] = ("return", "break", "continue"),
    ) -> None:
        """Forget what a statement may change, as it is not known whether or how often it runs."""
        if path in self.ancestors:
            raise Unprovable(reason, "trace-control-flow")
        for local in self.stored(stmt):
            self._assign(local, None, active)
        if any(tree.is_within(at, path) and jump in jumps for at, jump in self.exits.items()):
            self.lost = "some threads may have jumped past it"


def _test(loop: tirx.For | tirx.While) -> Expr:
    if isinstance(loop, tirx.While):
        return loop.condition
    return loop.loop_var < loop.min + loop.extent


def scalar_locals(kernel: Stmt) -> set[tirx.Buffer]:
    """Return the locals of one element that only their own loads and stores reach."""
    return {local for local in plain_locals(kernel) if tree.is_constant(local.ty.shape[0], 1)}


def thread_values(outline: Outline, name: Any) -> Any:
    """Return each thread's value of a thread index, or None if ``name`` is not one.

    ``elect_sync`` always elects the same single lane of each warp, so lane 0 stands in for it.
    """
    ranks = np.arange(outline.threads or 0)
    by_warp = {"tirx.cuda.thread_rank": ranks, "tirx.cuda.elect_sync": ranks % 32 == 0}
    return (outline.thread_ids | by_warp).get(name)


def is_integer(value: Expr) -> bool:
    """Return whether a value is one integer or boolean."""
    kind = value.ty
    return (
        isinstance(kind, ir.PrimType) and kind.dtype.lanes == 1 and "float" not in str(kind.dtype)
    )
