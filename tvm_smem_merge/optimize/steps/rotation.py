"""Rotates a pipelined loop, so that the tensor cores have work while the block waits and fetches.

for k in range(n):                      wait, barrier, fetch(0), load(0, 0)
    wait, barrier, fetch(k)             for k in range(n - 1):
    load(k, 0), mma(k, 0)                   mma(k, 0), load(k, 1)
    load(k, 1), mma(k, 1)                   wait, barrier, fetch(k + 1)
                                            mma(k, 1), load(k + 1, 0)
                                        mma(n - 1, 0), load(n - 1, 1), mma(n - 1, 1)

Each iteration now starts on fragments that are already in registers, and the device's compiler
spreads the copies among the last MMAs. Only those MMAs change their order with anything else.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import TypeGuard

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Stmt

from ...analysis.table import Span
from ...errors import Unprovable
from ...ir import effects, tree
from ...ir.tree import Edit, Path
from ...options import PIPELINE
from .. import costs
from ..analyzed import AnalyzedKernel
from ..copies.async_copies import Annotation, annotations_in
from ..costs import Cost
from ..memory.fusion import MAX_UNROLLED
from ..step import Proposal, Request, Step, Verdict
from ..validation import same_dataflow
from .loop_bodies import Body, place_of, with_own_locals

HIDING_MMAS = 8
"""This many of a warp's MMAs take about as long as its wait for the next fragments."""
REGISTERS = 24
"""For the fragments of four MMAs or more, which are now live beside the copies' addresses."""

Rotation = tuple[Path, Edit]


def propose_rotations(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Rotation]]:
    """Offer to rotate each innermost pipelined loop that runs MMAs."""
    if not request.options.optimize or not _has_mma(kernel.stmt):
        return
    for path, loop in tree.walk(kernel.stmt):
        if not isinstance(loop, tirx.For) or not _is_pipelined(loop) or not _has_mma(loop):
            continue
        if not any(map(_is_pipelined, tree.find_all(loop.body, tirx.For))):
            buffers = [i for b, i in kernel.positions.items() if _is_prefetched(kernel, b, loop)]
            try:
                yield _Rotator(kernel, path, buffers).proposal()
            except Unprovable as reason:
                why = f"its fragments are not loaded an iteration early: {reason}"
                yield Proposal(buffers, [Verdict(PIPELINE, False, why)])


def apply_rotations(kernel: AnalyzedKernel, rotations: Sequence[Rotation]) -> Stmt:
    return tree.edited(kernel.stmt, rotations)


ROTATION = Step("rotation", propose_rotations, apply_rotations, same_dataflow)


class _Rotator:
    """Cuts a loop's body into four parts, and puts them together in their new order.

    ``fetch`` ends with the commit, and ``loads`` before the first MMA. ``last`` has the MMAs that
    end the body, and ``middle`` the rest. Each is a range of positions in the body.
    """

    def __init__(self, kernel: AnalyzedKernel, path: Path, buffers: list[int]) -> None:
        loop, place = tree.at(kernel.stmt, path), place_of(kernel, path)
        assert isinstance(loop, tirx.For) and place
        own = [part.buffer for part in tree.parts(loop.body) if isinstance(part, tirx.AllocBuffer)]
        inner = (each.buffer for each in tree.find_all(loop, tirx.AllocBuffer))
        if {*own} - {*kernel.dependences.temporaries(loop)} or any(map(tree.is_shared, inner)):
            raise Unprovable("a buffer is allocated inside the loop", "rotation-inner-buffer")
        counters = [inner.loop_var for inner in tree.find_all(loop, tirx.For) if _has_mma(inner)]
        if not kernel.ranges.can_be_constants(loop, counters):
            reason = "TVM may compute otherwise on a loop's variable once that is a constant"
            raise Unprovable(reason, "rotation-inexact-index")
        unrolled = tree.replacing((*path, 0), *_unrolled(kernel, loop.body, MAX_UNROLLED))
        self.kernel = kernel.changed_to(tree.edited(kernel.stmt, [unrolled]))
        self.loop, self.path, self.item, self.buffers = loop, path, place[1].path, buffers
        loops = kernel.table.within(kernel.buffer_at(buffers[0]), path)[0].scope.loops
        self.nest = [each for each in loops if len(each[0]) <= len(path)]
        self.body = Body.of(self.kernel, path, buffers)
        statements = self.body.statements
        commit = next(i for i, stmt in enumerate(statements) if _is(effects.COMMIT, stmt))
        first = next(i for i, stmt in enumerate(statements) if _has_mma(stmt))
        end = len(statements) - len([*takewhile(self._only_multiplies, statements[:first:-1])])
        self.fetch, self.loads = range(commit + 1), range(commit + 1, first)
        self.middle, self.last = range(first, end), range(end, len(statements))
        if not _has_mma(self._statements(self.last)):
            raise Unprovable("the loop does not end with MMAs", "rotation-no-mma")
        self.rebound = self._rebound()

    def proposal(self) -> Proposal[Rotation]:
        _, mmas = costs.count_instructions(tree.sequence(self._statements(self.last)))
        hidden = costs.iterations(self.nest) * min(1, mmas / HIDING_MMAS)
        cost = Cost(stalls=-hidden, registers=REGISTERS * min(1, mmas / 4))
        verdict = Verdict(PIPELINE, True, "its first fragments are loaded an iteration early")
        return Proposal(self.buffers, [verdict], (self.item, self._rotated), cost)

    def _only_multiplies(self, stmt: Stmt) -> bool:
        """Return whether a statement, which may also bind values, commutes with the fetch."""
        stored = {store.buffer for store in tree.find_all(stmt, tirx.BufferStore)}
        dependences = self.kernel.dependences
        if tree.find_all(stmt, tirx.AttrStmt) or dependences.why_barriers_matter(stmt, ()):
            return False
        return stored <= {*dependences.temporaries(stmt)}

    def _rebound(self) -> list[int]:
        """Return the definitions among the loads that are made again for the rest of the body."""
        rest = [*self.middle, *self.last]
        needed = [i for i in self.body.needed_by(rest) if i in self.loads]
        if needed:
            span = Span((*self.path, 0, needed[0]), (*self.path, 0, self.loads[-1]))
            self.kernel.dependences.require_commute(self._statements(needed), span)
        return needed

    def _rotated(self, old: Stmt) -> list[Stmt]:
        """Return the new statements. A pragma stays directly around its loop."""
        loop, count = self.loop, self.loop.extent - 1
        number, zero = Var(loop.loop_var.name, loop.loop_var.ty), tree.zero(count.ty.dtype)
        final = [*self.rebound, *self.middle, *self.last]
        rest = self._in_iteration(number, final)
        cut = len(rest) - len(self.last)
        fetch, loads = (self._in_iteration(number + 1, part) for part in (self.fetch, self.loads))
        body = tree.sequence([*rest[:cut], *fetch, *rest[cut:], *loads])
        new = tirx.For(
            number, zero, count, loop.kind, body, None, loop.annotations, None, loop.span
        )
        statements = [
            *self._in_iteration(zero, [*self.fetch, *self.loads]),
            tree.edited(old, [tree.replacing(self.path[len(self.item) :], new)]),
            *self._in_iteration(count, [i for i in final if not self._is_hint(i)]),
        ]
        if self.kernel.ranges.bounds(loop.extent)[0] > 0:
            return statements
        return [tirx.IfThenElse(zero < loop.extent, tree.sequence(statements), None)]

    def _is_hint(self, position: int) -> bool:
        """Return whether a statement tells the planner which stage an iteration reads.

        The last iteration does without, and so is ordered as if it read any stage. The verifier
        skips some iterations, and could not follow a proof that depends on their number.
        """
        return _is(effects.KNOWN_VALUE, self.body.statements[position])

    def _in_iteration(self, number: Expr, positions: Sequence[int]) -> Sequence[Stmt]:
        """Return a copy of some of the body's statements, for one iteration."""
        counter = tirx.Bind(self.loop.loop_var, self.loop.min + number)
        statements = with_own_locals(self.kernel, self._statements(positions))
        return tree.parts(tree.renewed(tree.sequence([counter, *statements])))

    def _statements(self, positions: Sequence[int]) -> list[Stmt]:
        return [self.body.statements[position] for position in positions]


def _unrolled(kernel: AnalyzedKernel, stmt: Stmt, most: int) -> Iterator[Stmt]:
    """Yield the statements of a body, with the loops unrolled that both load and multiply."""
    for part in tree.parts(stmt):
        if _is_unrollable(part, most) and _has_mma(part) and _uses_shared_memory(part):
            for number in range(int(part.extent)):
                counter = tirx.Bind(part.loop_var, tirx.const(number, part.loop_var.ty.dtype))
                inner = [*_unrolled(kernel, part.body, most // int(part.extent))]
                copy = tree.sequence([counter, *with_own_locals(kernel, inner)])
                yield from tree.parts(tree.renewed(copy))
        else:
            yield part


def _is_pipelined(loop: tirx.For) -> bool:
    statements = tree.parts(loop.body)
    return _is(effects.WAIT, statements[0]) and any(_is(effects.COMMIT, s) for s in statements)


def _is_prefetched(kernel: AnalyzedKernel, buffer: tirx.Buffer, loop: tirx.For) -> bool:
    copies = [attr for attr in annotations_in(loop) if Annotation.of(attr).is_prefetch]
    stores = tree.find_all(copies, tirx.BufferStore)
    return any(kernel.table.root(store.buffer).same_as(buffer) for store in stores)


def _is(name: str, stmt: Stmt) -> bool:
    return isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == name


def _is_unrollable(stmt: Stmt, most: int) -> TypeGuard[tirx.For]:
    if not isinstance(stmt, tirx.For) or not isinstance(stmt.extent, tirx.IntImm):
        return False
    has_jump = any(effects.jump_of(inner) for _, inner in tree.walk(stmt))
    return tree.counts_from_zero(stmt) and 0 < stmt.extent.value <= most and not has_jump


def _uses_shared_memory(stmt: Stmt) -> bool:
    return any(tree.is_buffer(var) and tree.is_shared(var) for var in tree.find_all(stmt, Var))


def _has_mma(code: Stmt | Sequence[Stmt]) -> bool:
    return any(effects.is_matrix_product(effects.name_of(c)) for c in tree.find_all(code, ir.Call))
