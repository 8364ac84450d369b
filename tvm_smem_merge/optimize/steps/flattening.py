"""Turns a perfect nest of loops around a copy into one loop, so that one pipeline runs through it.

for y in range(3):                    for y_x in range(9):
    for x in range(3):                    y, x = T.bind(y_x // 3), T.bind(y_x % 3)
        ...                               ...
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from tvm import ir, tirx
from tvm.tirx import Stmt

from ...analysis.outline import Access
from ...analysis.table import Span
from ...errors import Unprovable
from ...ir import effects, tree
from ...ir.tree import Path
from ...options import PIPELINE
from ..analyzed import AnalyzedKernel
from ..step import Goal, Proposal, Request, Step, Verdict

_MAX_ITERATIONS = 2**31 - 1


class Flattening(NamedTuple):
    """The ``loops``, outermost first, become one at ``path``. ``bindings`` move inside it."""

    path: Path
    loops: list[tirx.For]
    bindings: list[Stmt]


def propose_flattening(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Flattening]]:
    """Offer to flatten the largest perfect nest around each loop that fills and reads a buffer."""
    if not request.options.allows(PIPELINE) or not kernel.memory.direct_copy:
        return
    by_loop: dict[Path, list[Access]] = {}
    for fill, _ in kernel.fills:
        if (path := kernel.consuming_loop(fill)) is not None:
            by_loop.setdefault(path, []).append(fill)
    for path, fills in by_loop.items():
        if any(other != path and tree.is_within(other, path) for other in by_loop):
            continue
        if change := _largest_nest(kernel, path, fills[0]):
            buffers = frozenset(kernel.positions[fill.buffer] for fill in fills)
            done = f"{len(change.loops)} nested loops around it run as one"
            goal = Goal(PIPELINE, buffers, needs_all=False)
            yield Proposal(buffers, [Verdict(PIPELINE, True, done)], change, goal=goal)


def _largest_nest(kernel: AnalyzedKernel, innermost: Path, fill: Access) -> Flattening | None:
    around = [(path, loop) for path, loop in fill.scope.loops if len(path) <= len(innermost)]
    for first in range(len(around) - 1):
        try:
            return _nest(kernel, around[first:])
        except Unprovable:
            continue
    return None


def _nest(kernel: AnalyzedKernel, nest: Sequence[tuple[Path, tirx.For | tirx.While]]) -> Flattening:
    """Prove that some loops can be flattened, or raise ``Unprovable``."""
    root = nest[0][0]
    loops = [loop for _, loop in nest if isinstance(loop, tirx.For) and tree.counts_from_zero(loop)]
    if len(loops) < len(nest) or not all(_has_iterations(loop) for loop in loops[1:]):
        raise Unprovable("an inner loop's length is not constant", "flatten-loop-length")
    bindings: list[Stmt] = []
    for outer, inner in pairwise(loops):
        *before, last = tree.parts(outer.body)
        if not last.same_as(inner) or not all(isinstance(stmt, tirx.Bind) for stmt in before):
            raise Unprovable("the nest is not perfect", "flatten-imperfect")
        bindings += before
    extents = (max(map(abs, kernel.ranges.bounds(loop.extent))) for loop in loops)
    if math.prod(extents) > _MAX_ITERATIONS:
        raise Unprovable("the number of iterations may overflow", "flatten-overflow")
    if any(effects.jump_of(stmt) == "break" for _, stmt in tree.walk(loops[0])):
        raise Unprovable("a `break` would leave the whole nest", "flatten-break")
    kernel.dependences.require_commute([*bindings, loops[0].extent], Span.of(root))
    if not kernel.ranges.is_exact(loops[0], [loop.loop_var for loop in loops]):
        raise Unprovable(
            "it computes on loop variables with arithmetic that wraps or rounds",
            "flatten-inexact-index",
        )
    return Flattening(root, loops, bindings)


def _has_iterations(loop: tirx.For) -> bool:
    return isinstance(loop.extent, tirx.IntImm) and loop.extent.value > 0


def apply_flattening(kernel: AnalyzedKernel, changes: Sequence[Flattening]) -> Stmt:
    """Return the kernel with one loop in place of each nest."""
    return tree.edited(kernel.stmt, [(each.path, partial(_flattened, each)) for each in changes])


def _flattened(change: Flattening, _: Stmt) -> list[Stmt]:
    outermost, *inner = change.loops
    counter = ir.Var("_".join(loop.loop_var.name for loop in change.loops), ir.PrimType("int32"))
    rest: ir.Expr = counter
    variables = []
    for loop in reversed(inner):
        digit = rest % int(loop.extent)
        variables.append(tirx.Bind(loop.loop_var, tree.cast(digit, loop.loop_var.ty.dtype)))
        rest //= int(loop.extent)
    variables.append(tirx.Bind(outermost.loop_var, tree.cast(rest, outermost.loop_var.ty.dtype)))
    extent = tree.cast(outermost.extent, "int32") * math.prod(int(loop.extent) for loop in inner)
    body = tree.sequence([*reversed(variables), *change.bindings, inner[-1].body])
    return [tirx.For(counter, 0, extent, tirx.ForKind.SERIAL, body, span=outermost.span)]


FLATTENING = Step("flattening", propose_flattening, apply_flattening)
