"""Sends a result that is staged through shared memory out in strips, which share their bytes.

for i in range(4):                      for strip in range(2):
    c[i * 64 + tx] = acc[i]                 for i in range(4):
                                                if i // 2 == strip: c[i % 2 * 64 + tx] = acc[i]
barrier()                                   barrier()
for i in range(4):                          for i in range(4):
    C[i, tx] = c[i * 64 + j]                    if i // 2 == strip: C[i, tx] = c[i % 2 * 64 + j]

The strips are chosen so that each thread copies out in the same order as before. So the copy may
accumulate, or write an element twice, and nothing needs to be known of the tensors' indices.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ....analysis.outline import Access, Scope
from ....analysis.points import Axis, Points, iteration_predicates
from ....errors import Unprovable
from ....ir import effects, tree
from ....ir.tree import Edit, Path
from ....options import FIT
from ... import costs
from ...analyzed import AnalyzedKernel
from ...costs import Cost
from ...layout import Strips
from ...memory.banks import FRAGMENT_ALIGNMENT, constant_pitch
from ...normalize import with_single_assignments
from ...relayout import with_layouts
from ...step import Proposal, Request, Step, Verdict
from ...validation import same_elements_in_strips, same_stores
from ..tile_stores import with_tile_stores_as_loops
from .epilogues import Epilogue, Task, epilogue_of

COUNTS = 2, 3, 4, 6, 8, 12, 16
"""The numbers of strips that are tried."""
PIECES = 1, 2, 3, 4, 6, 8, 16
"""A strip may be in so many pieces, such as some rows from the part of each warp."""
_MAX_LAST_PADDING = 128


class Cut(NamedTuple):
    """The ``epilogue`` of the buffer at ``position`` runs once for each of a layout's strips."""

    kernel: AnalyzedKernel
    """The form of the kernel in which the epilogue was found."""
    position: int
    epilogue: Epilogue
    layout: Strips


def propose_strips(kernel: AnalyzedKernel, _: Request) -> Iterator[Proposal[Cut]]:
    """Offer each staged result in ever more strips."""
    kernel = _plain(kernel)
    for buffer in kernel.positions:
        with suppress(Unprovable):
            if epilogue := epilogue_of(kernel, buffer):
                yield from _proposals(kernel, buffer, epilogue)


def _plain(kernel: AnalyzedKernel) -> AnalyzedKernel:
    """Return the kernel in a form in which more of its indices can be evaluated."""
    kernel = kernel.changed_to(with_single_assignments(kernel.stmt))
    return with_tile_stores_as_loops(kernel, tree.is_shared)


def _proposals(
    kernel: AnalyzedKernel, buffer: Buffer, epilogue: Epilogue
) -> Iterator[Proposal[Cut]]:
    position, size, accesses = (
        kernel.positions[buffer],
        kernel.size(buffer),
        kernel.table.of(buffer),
    )
    fills, copies = _Runs(kernel, epilogue.fills), _Runs(kernel, epilogue.copies)
    ordered = [copies, fills] if epilogue.has_ordered_fills else [copies]
    step = math.lcm(FRAGMENT_ALIGNMENT, *(access.width for access in accesses if access.rows == 1))
    outer = (each for each in accesses[0].scope.loops if len(each[0]) < len(epilogue.span.first))
    repeats, moves = costs.iterations(outer), [s for t in epilogue.fills for s in t.statements]
    for count in COUNTS:
        times = {}
        for layout in _layouts(size, count, step):
            with suppress(Unprovable):
                for runs in ordered:
                    runs.require_in_order(layout)
                times[layout] = fills.time(layout) + copies.time(layout)
        if times:
            layout = min(times, key=times.__getitem__)
            # Every task is tested in every strip, and warps that have none in a strip wait.
            instructions = (count - 2) * (fills.count + copies.count) + times[layout]
            further = (count - 1) * repeats
            cost = Cost(
                instructions=instructions * repeats,
                barriers=2 * further,
                round_trips=further * any(fill.buffer.same_as(buffer) for fill, _ in kernel.fills),
            )
            yield Proposal(
                [position],
                [Verdict(FIT, True, f"filled and read in {count} strips")],
                Cut(kernel, position, epilogue, layout),
                cost,
                moves=moves,
                layouts={position: layout},
                subject=position,
            )


def _layouts(size: int, count: int, step: int) -> Iterator[Strips]:
    """Yield the ways to cut a buffer evenly. TVM may have dropped the padding of its last row."""
    for pieces in (count * each for each in PIECES):
        period = -(-size // (pieces * step)) * step
        if pieces * period - size < min(period, _MAX_LAST_PADDING):
            yield Strips(count, period)


class _Rows(NamedTuple):
    """Where each row of some accesses starts, and what decides its new place, in bytes.

    It is row ``number`` of an access at ``origin``, in a task whose first access is at ``task``.
    """

    task: Any
    origin: Any
    number: Any
    pitch: Any
    width: Any


class _Runs:
    """Every run of some tasks by any thread, with each thread's runs in their order."""

    def __init__(self, kernel: AnalyzedKernel, tasks: Sequence[Task]) -> None:
        self.kernel, self.count = kernel, 0
        """``count`` is how many tasks a thread comes to."""
        depth = max(len(task.span.first) for task in tasks)
        columns = np.concatenate([self._runs(task, depth) for task in tasks], axis=1)
        order = np.lexsort(columns[3:][::-1])
        self.first, self.issue, self.is_collective, self.thread = columns[:4, order]
        rows = [self._rows(task, access) for task in tasks for access in task.accesses]
        self.rows = _Rows(*np.concatenate(rows, axis=1))

    def require_in_order(self, layout: Strips) -> None:
        """Raise ``Unprovable`` if a thread would come back to an earlier strip."""
        if ((np.diff(layout.strip(self.first)) < 0) & (np.diff(self.thread) == 0)).any():
            raise Unprovable("a thread would run its statements in another order", "strips-order")

    def time(self, layout: Strips) -> int:
        """Return the tasks that the busiest warp of each strip runs, or raise ``Unprovable``."""
        task, origin, number, pitch, width = self.rows
        start = origin + number * pitch
        is_whole = (start % layout.period + width <= layout.period).all()
        is_even = (
            layout.offset(start) == layout.offset(origin) + number * layout.offset(pitch)
        ).all()
        if not (is_whole and is_even and (layout.strip(start) == layout.strip(task)).all()):
            raise Unprovable("a statement uses several strips at once", "strips-straddled")
        is_run = np.zeros((self.count * self.kernel.warps, layout.count), bool)
        is_run[self.issue, layout.strip(self.first)] = True
        if (is_run.sum(axis=1)[self.issue] * self.is_collective > 1).any():
            raise Unprovable("the lanes of a warp must run a statement together", "strips-lanes")
        by_warp = is_run.reshape(self.count, self.kernel.warps, layout.count).sum(axis=0)
        return int(by_warp.max(axis=0).sum())

    def _runs(self, task: Task, depth: int) -> Any:
        """Return a column for each run of a task by a thread.

        It has the first byte, a number for the warp's run, whether the warp must stay together,
        the thread, and the task's path with the loops' counters in it, which gives program order.
        """
        access, kernel = task.accesses[0], self.kernel
        points, is_run = self._points(task.scope, access)
        iteration, thread = np.divmod(np.arange(len(is_run)), kernel.outline.threads or 1)
        issue = (self.count + iteration) * kernel.warps + thread // kernel.memory.warp
        self.count += int(iteration[-1]) + 1
        path: list[Any] = [*task.span.first, *[0] * (depth - len(task.span.first))]
        for at, loop in task.scope.loops:
            assert isinstance(loop, tirx.For)
            path[len(at)] = points.values(loop.loop_var)
        buffers = filter(tree.is_buffer, tree.find_all(task.statements, Var))
        is_collective = any(each.ty.storage_scope == "warp" for each in buffers)
        first = _values(points, task.first) * access.unit
        return np.stack(np.broadcast_arrays(first, issue, is_collective, thread, *path))[:, is_run]

    def _rows(self, task: Task, access: Access) -> Any:
        own = (each for each in access.scope.loops if each[0] >= task.span.first)
        scope = Scope((), (*task.scope.loops, *own), access.scope.conditions)
        points, is_run = self._points(scope, access)
        first = _values(points, task.first) * task.accesses[0].unit
        origin = _values(points, access.index) * access.unit
        pitch = _known(constant_pitch(access, self.kernel.affine)) * access.unit
        if access.form == "fragment":  # the lanes of a warp all name the same one
            is_run &= np.arange(len(is_run)) % self.kernel.memory.warp == 0
        numbers = np.arange(access.rows)[:, None]
        columns = np.broadcast_arrays(first[is_run], origin[is_run], numbers, pitch, access.width)
        return np.stack([column.ravel() for column in columns])

    def _points(self, scope: Scope, access: Access) -> tuple[Points, Any]:
        """Return all iterations of a scope in all threads, and which of them may run."""
        kernel, loops = self.kernel, [loop for _, loop in scope.loops]
        axes = [self._axis(loop, access) for loop in loops]
        points = Points(kernel.affine, [*axes, *kernel.overlap.thread_axes(access.scope)])
        return points, points.where([*scope.predicates, *iteration_predicates(loops)])

    def _axis(self, loop: tirx.For | tirx.While, access: Access) -> Axis:
        """Return all iterations of a loop, also those that would take an access out of bounds."""
        variable, _ = self.kernel.overlap.loop_axis(loop, access.buffer, access.index)
        return Axis(variable, self.kernel.ranges.bounds(tree.loop_header(loop)[1])[1])


def _values(points: Points, index: Expr) -> Any:
    return _known(points.values(index))


def _known(values: Any) -> Any:
    if values is None:
        raise Unprovable("an index into it is not known at build time", "strips-index")
    return values


def apply_strips(_: AnalyzedKernel, cuts: Sequence[Cut]) -> Stmt:
    """Return the kernel with a loop over the strips around each epilogue."""
    stmt = with_layouts(cuts[0].kernel, {cut.position: cut.layout for cut in cuts})
    return tree.edited(stmt, [edit for cut in cuts for edit in _edits(stmt, cut)])


def _edits(stmt: Stmt, cut: Cut) -> Iterator[tuple[Path, Edit]]:
    strip, (kernel, position, epilogue, layout) = Var("strip", tree.ZERO.ty), cut
    for task in (*epilogue.fills, *epilogue.copies):
        number = layout.strip_of(kernel.affine, task.first, task.accesses[0].unit)
        yield from tree.joining(*task.span, partial(_only_if, tirx.EQ(number, strip)))
    yield from map(tree.replacing, epilogue.definitions)

    def in_a_loop(body: Stmt) -> list[Stmt]:
        # The planner could not see through the predicates that no strip reads an earlier one.
        body = tree.sequence([tirx.AttrStmt(0, effects.KILL, position, tirx.Evaluate(0)), body])
        # Once nvcc has unrolled the loop, most predicates are constants.
        kind = tirx.ForKind.SERIAL if kernel.device.generation is None else tirx.ForKind.UNROLLED
        loop = tirx.For(strip, 0, layout.count, kind, body)
        return [*(tree.at(stmt, path) for path in epilogue.definitions), loop]

    yield from tree.joining(*epilogue.span, in_a_loop)


def _only_if(condition: Expr, body: Stmt) -> list[Stmt]:
    return [tirx.IfThenElse(condition, body, None, body.span)]


def _validate(before: AnalyzedKernel, after: Stmt) -> None:
    plain = _plain(before)
    same_stores(before, plain.stmt)
    same_elements_in_strips(plain, after)


STRIPS = Step("strips", propose_strips, apply_strips, _validate)
