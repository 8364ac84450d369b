"""Joins a thread's stores of results to neighbouring elements of a tensor into vector stores.

for i in range(8):                                  if C is aligned:
    C[row + i // 2 * 8 + i % 2] = c[i]                  C[row : row + 2] = c[0], c[1]    and so on
                                                    else: the loop as it was

An MMA leaves each thread with pairs of neighbours, and nvcc joins no stores to global memory.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.ir.prim.expr import BinaryOpExpr
from tvm.sym import Analyzer
from tvm.tirx import Buffer, Stmt
from tvm_ffi import StructuralKey

from ...analysis.dependences import Effects
from ...analysis.outline import as_predicate
from ...analysis.table import Span
from ...errors import Unprovable
from ...ir import tree
from ...ir.sizes import element_bytes
from ...ir.tree import Path
from ...ir.vectors import run_of
from ...options import COALESCE
from ..analyzed import AnalyzedKernel
from ..copies.instructions.cp_async import CpAsync
from ..costs import iterations
from ..step import Proposal, Request, Step, Verdict
from ..validation import same_stores
from .tile_stores import with_tile_stores_as_loops

MAX_STORES = 512
"""The most iterations that are unrolled. A thread's registers hold fewer results than this."""
_TYPES = {"float16", "bfloat16", "float32", "float64"}
_TYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}

Replacement = tuple[Sequence[Path], Stmt]
"""Some neighbouring statements, and what takes the place of the last."""


class _Element(NamedTuple):
    """One run of a store, in terms of what is defined outside the statement that holds it."""

    store: tirx.BufferStore
    predicates: list[Expr]


def propose_wide_stores(
    kernel: AnalyzedKernel, request: Request
) -> Iterator[Proposal[Replacement]]:
    """Offer to widen each run of statements that only stores results to one tensor."""
    if not request.options.allows(COALESCE) or kernel.device.generation is None:
        return
    original, kernel = kernel.stmt, with_tile_stores_as_loops(kernel, tree.is_global)
    for tensor, paths in _runs(kernel, kernel.stmt, ()):
        try:
            groups = [*_groups(kernel, tensor, _elements(kernel, paths))]
            if (lanes := max(map(len, groups), default=1)) == 1:
                continue
            _require_commute(kernel, tensor, paths)
        except Unprovable as reason:
            why = f"the stores to {tensor.name} are not joined, as {reason}"
            yield Proposal((), [Verdict(COALESCE, False, why)], path=paths[0])
            continue
        width = lanes * element_bytes(tensor)
        narrow = tree.renewed(tree.sequence([tree.at(original, path) for path in paths]))
        wide = tree.sequence([*map(_joined, groups)])
        branch = tirx.IfThenElse(
            CpAsync(kernel.memory).is_aligned(tensor.data, width), wide, narrow
        )
        verdict = Verdict(COALESCE, True, f"{tensor.name} is stored {width} bytes at a time")
        yield Proposal((), [verdict], (paths, branch), path=paths[0], is_forced=True)


def apply_wide_stores(kernel: AnalyzedKernel, changes: Sequence[Replacement]) -> Stmt:
    edits = [tree.replacing(path) for paths, _ in changes for path in paths[:-1]]
    edits += [tree.replacing(paths[-1], branch) for paths, branch in changes]
    return tree.edited(kernel.stmt, edits)


WIDE_STORES = Step("wide_stores", propose_wide_stores, apply_wide_stores, same_stores)


def _runs(kernel: AnalyzedKernel, stmt: Stmt, path: Path) -> Iterator[tuple[Buffer, list[Path]]]:
    """Yield each run of neighbouring statements that store results to a tensor, with the tensor.

    The definitions among them are not part of the run, as later statements may need them.
    """
    children = dict(enumerate(tree.children(stmt)))
    stored = {i: _tensors_stored_by(kernel, child) for i, child in children.items()}
    is_sequence = isinstance(stmt, tirx.SeqStmt)
    others = (i for i, child in children.items() if not _is_definition(kernel, child))
    for (tensors, _), run in groupby(others, key=lambda i: (stored[i], is_sequence or i)):
        if len(tensors) == 1:
            yield next(iter(tensors)), [(*path, i) for i in run]
        else:
            for i in run:
                yield from _runs(kernel, children[i], (*path, i))


def _is_definition(kernel: AnalyzedKernel, stmt: Stmt) -> bool:
    is_store = isinstance(stmt, tirx.BufferStore)
    return isinstance(stmt, tirx.Bind) or (is_store and bool(kernel.dependences.temporaries(stmt)))


def _tensors_stored_by(kernel: AnalyzedKernel, stmt: Stmt) -> set[Buffer]:
    """Return the tensors that a statement stores results to, or none if it does anything else."""
    match stmt:
        case tirx.BufferStore() if kernel.table.root(stmt.buffer) in kernel.aliases.unknown:
            return set()  # it may start at another address in each thread
        case tirx.BufferStore() if tree.is_global(stmt.buffer):
            sources = (load.source for load in tree.find_all(stmt.value, ir.TensorLoad))
            is_result = not all(tree.is_global(each) or tree.is_shared(each) for each in sources)
            return {stmt.buffer} if is_result and str(stmt.value.ty.dtype) in _TYPES else set()
        case tirx.For(extent=tirx.IntImm()) if tree.counts_from_zero(stmt):
            return _tensors_stored_by(kernel, stmt.body)
        case tirx.IfThenElse(else_case=None):
            return _tensors_stored_by(kernel, stmt.then_case)
        case tirx.SeqStmt():
            parts = (part for part in tree.children(stmt) if not _is_definition(kernel, part))
            found = [_tensors_stored_by(kernel, part) for part in parts]
            return set().union(*found) if all(found) else set()
    return set()


def _elements(kernel: AnalyzedKernel, paths: Sequence[Path]) -> list[_Element]:
    """Return every store that some statements make, in order."""
    simplify = Analyzer().simplify

    def folded(expr: Expr) -> Expr:
        is_constant = isinstance(expr, BinaryOpExpr) and type(expr.a) is type(expr.b) is tirx.IntImm
        return simplify(expr) if is_constant else expr

    def unrolled(stmt: Stmt, root: Path, counters: dict[Expr, Expr]) -> Iterator[_Element]:
        def written_out(*exprs: Expr) -> list[Expr]:
            if stmt not in expansions:
                expansions[stmt] = kernel.invariance.expanded(
                    exprs, root, lambda _, path: tree.is_within(path, root)
                )
            known = (tree.substituted(expr, counters) for expr in expansions[stmt])
            return [tree.renewed(tree.mapped(expr, (Expr, folded))) for expr in known]

        match stmt:
            case tirx.BufferStore() if tree.is_global(stmt.buffer):
                index, value = written_out(stmt.indices[0], stmt.value)
                yield _Element(tirx.BufferStore(stmt.buffer, value, [index], stmt.span), [])
            case tirx.For():
                for number in range(int(stmt.extent)):
                    counter = {stmt.loop_var: tirx.const(number, stmt.loop_var.ty.dtype)}
                    yield from unrolled(stmt.body, root, counters | counter)
            case tirx.IfThenElse():
                own = written_out(as_predicate(stmt.condition))
                for store, predicates in unrolled(stmt.then_case, root, counters):
                    yield _Element(store, [*own, *predicates])
            case tirx.SeqStmt():
                for part in tree.children(stmt):
                    yield from unrolled(part, root, counters)

    expansions: dict[Stmt, list[Expr]] = {}
    span, table = Span(paths[0], paths[-1]), kernel.table
    stores = (store for buffer in table.stores for store in table.stores_in(buffer, span))
    nests = ([each for each in store.scope.loops if each[0] >= paths[0]] for store in stores)
    if max(map(iterations, nests)) > MAX_STORES:
        return []
    statements = [tree.at(kernel.stmt, path) for path in paths]
    counters = [loop.loop_var for loop in tree.find_all(statements, tirx.For)]
    if not kernel.ranges.can_be_constants(statements, counters):
        reason = "TVM may compute otherwise on a loop's variable once that is a constant"
        raise Unprovable(reason, "stores-inexact-index")
    return [each for path in paths for each in unrolled(tree.at(kernel.stmt, path), path, {})]


def _groups(
    kernel: AnalyzedKernel, tensor: Buffer, elements: Sequence[_Element]
) -> Iterator[Sequence[_Element]]:
    """Cut a list of stores into the longest groups that each fill an aligned vector."""
    sums = [kernel.affine.for_proofs(each.store.indices[0]) for each in elements]
    rows: list[Hashable] = [
        (
            [(term.factor, StructuralKey(term.part)) for term in index.terms],
            [*map(StructuralKey, each.predicates)],
        )
        for each, index in zip(elements, sums, strict=True)
    ]

    def is_vector(first: int, lanes: int) -> bool:
        members, start = range(first, first + lanes), sums[first]
        return (
            members[-1] < len(elements)
            and start.multiples(lanes)[1] == ((), 0)
            and all(rows[i] == rows[first] for i in members)
            and all(sums[i].constant == start.constant + i - first for i in members)
        )

    first, memory, unit = 0, kernel.memory, element_bytes(tensor)
    counts = [n for n in (16, 8, 4, 2) if memory.word <= n * unit <= memory.widest]
    while first < len(elements):
        lanes = next((count for count in counts if is_vector(first, count)), 1)
        yield elements[first : first + lanes]
        first += lanes


def _require_commute(kernel: AnalyzedKernel, tensor: Buffer, paths: Sequence[Path]) -> None:
    """Check that the stores can all be made at the end of their run, after all of its loads."""
    span, parent = Span(paths[0], paths[-1]), paths[0][:-1]
    found = kernel.dependences.effects(
        [tree.at(kernel.stmt, (*parent, i)) for i in range(span.first[-1], span.last[-1] + 1)]
    )
    # A view into the tensor counts as another tensor that the kernel may write.
    tensors = [buffer for buffer in found.reads if tree.is_global(buffer)]
    moved = Effects(tensors, [kernel.table.root(tensor)], found.is_pure)
    kernel.dependences.require_commute(moved, span)


def _joined(group: Sequence[_Element]) -> Stmt:
    """Return the one store that does the work of a group."""
    first, predicates = group[0]
    stmt: Stmt = first
    if (count := len(group)) > 1:
        local = tree.declared("gathered", count, first.value.ty.dtype, "local")
        lanes = [tirx.BufferStore(local, each.store.value, [i]) for i, each in enumerate(group)]
        vector, index = tirx.BufferLoad(local, [run_of(tree.ZERO, count)]), first.indices[0]
        store = tirx.BufferStore(first.buffer, vector, [run_of(index, count)], first.span)
        stmt = tree.sequence([tirx.AllocBuffer(local), *lanes, store])
    for predicate in reversed(predicates):
        stmt = tirx.IfThenElse(predicate, stmt, None)
    return stmt
