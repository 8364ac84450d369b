"""Proves that a store copies one contiguous, aligned chunk from global to shared memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Stmt

from ...analysis.outline import Access
from ...analysis.proofs import IndexProver
from ...analysis.table import AccessTable, Transfer
from ...devices import MemoryModel
from ...ir import effects, tree
from ...ir.dtypes import whole_bytes
from ...ir.tree import Edit, Path, is_global


class Chunk(NamedTuple):
    """The statement at ``path`` copies ``size`` bytes from one element on to another.

    It does so in ``parts`` equal steps. Where ``wanted`` fails, it does ``otherwise``, or fills the
    chunk with zeros if that is None.
    """

    path: Path
    target: ir.TensorLoad
    source: ir.TensorLoad
    size: int
    parts: int
    wanted: Expr | None = None
    otherwise: Stmt | None = None
    tested: tuple[Expr, ...] | None = None
    """Unless None, a step has its ``alignment`` only if the source has, and these counts of its
    elements."""
    alignment: int = 0
    span: Any = None


class Rewrite(NamedTuple):
    """Edits that make each copy into some shared buffers one store, or why there are none."""

    buffers: frozenset[int]
    edits: Sequence[tuple[Path, Edit]] = ()
    refusal: str = ""


class Arms(NamedTuple):
    """A value that is ``load`` where ``wanted`` holds, and elsewhere ``filler``."""

    load: ir.TensorLoad
    wanted: Expr | None = None
    filler: Expr | None = None


def chunk_of(transfer: Transfer, prover: IndexProver, memory: MemoryModel) -> Chunk | str:
    """Return the chunk, in steps of a size that the device copies, or why there is none."""
    store, own, sizes = transfer.store, transfer.accesses[0], memory.direct_sizes
    if (arms := arms_of(store.value)) is None:
        return "it converts or computes its values"
    load, wanted, filler = arms
    if prover.table.root(load.source) in prover.table.changing:
        return "the kernel may write its source"
    index, unit = first_index(load.indices[0]), whole_bytes(load.source.ty.dtype.dtype)
    if index.ty.dtype.lanes > 1 or own.rows > 1 or not unit:
        return "its elements are not contiguous"
    path, width, indices = own.path, own.width, [own.index, index]
    fallback: Stmt | None
    fallback = None if filler is None else tirx.BufferStore(store.buffer, filler, store.indices)
    if loop := _contiguous_loop(transfer, index, unit, wanted, prover, min(sizes)):
        path, (var, extent) = loop[0], (loop[1].loop_var, loop[1].extent)
        width *= prover.constant(extent) or 0
        indices = [tree.substituted(prover.inlined(each), {var: loop[1].min}) for each in indices]
        wanted = wanted if wanted is None else prover.inlined(wanted)
        fallback = fallback and tirx.For(
            var, 0, extent, tirx.ForKind.SERIAL, prover.inlined(fallback)
        )
    fits = min(width & -width, prover.alignment(indices[0]) * own.unit)
    least = min(max(unit, own.unit), max(sizes))
    for size in sorted((each for each in sizes if least <= each <= fits), reverse=True):
        alignment = memory.word if memory.lands_by_lane else size  # of the source
        if (tested := _multiples_needed(indices[1], alignment // unit, prover)) is not None:
            break
    else:
        return f"aligned chunks of {' or '.join(map(str, sizes))} bytes cannot be proved"
    if size < own.unit > unit:  # the fall-back could not fill part of a vector
        return "its elements are wider than a copy"
    target = tirx.BufferLoad(store.buffer, indices[:1])
    source = tirx.BufferLoad(load.source, indices[1:])
    # A zero fill works out its source's address even where that is not wanted.
    fills = filler is not None and _is_zero(filler) and not tree.find_all(indices[1], ir.TensorLoad)
    otherwise = None if fills and not memory.lands_by_lane else fallback
    # TVM loads a vector whole only if its index is a multiple of its lanes.
    is_whole = prover.alignment(index) % (own.width // unit) == 0
    is_wider = alignment > (own.width if is_whole else unit)
    tests = tuple(tested) if is_wider or tested else None
    return Chunk(
        path, target, source, width, width // size, wanted, otherwise, tests, alignment, store.span
    )


def arms_of(value: Expr) -> Arms | None:
    """Find a load from global memory that, under some conditions, is the whole value."""
    if isinstance(value, ir.TensorLoad):
        return Arms(value) if is_global(value.source) else None
    if isinstance(value, tirx.Select):
        condition, yes, no = value.condition, value.true_value, value.false_value
    elif isinstance(value, ir.Call) and effects.name_of(value) == "prim.if_then_else":
        condition, yes, no = value.args
    else:
        return None
    if condition.ty.dtype != "bool" or not effects.is_pure(value):
        return None
    for test, arm, other in ((condition, yes, no), (tirx.Not(condition), no, yes)):
        match arms_of(arm):
            case Arms(load, None, _):
                return Arms(load, test, other)
            case Arms(load, wanted, filler):
                both = tirx.if_then_else(test, wanted, tirx.const(False, "bool"))
                return Arms(load, both, tirx.if_then_else(test, filler, other))
    return None


def source_of(transfer: Transfer, table: AccessTable) -> Access | None:
    """Return the access that a store copies from."""
    if (arms := arms_of(transfer.store.value)) is None:
        return None
    root, index = table.root(arms.load.source), first_index(arms.load.indices[0])
    return next(
        (a for a in transfer.accesses if a.buffer.same_as(root) and a.index.same_as(index)), None
    )


def is_group(loop: tirx.For | tirx.While) -> bool:
    """Return whether a loop is meant to become one copy. TVM's own are vectors by now."""
    return isinstance(loop, tirx.For) and loop.kind == tirx.ForKind.VECTORIZED


def first_index(index: Expr) -> Expr:
    """Return where a contiguous vector starts, and any other index as it is."""
    return (
        index.base if isinstance(index, tirx.Ramp) and tree.is_constant(index.stride, 1) else index
    )


def _multiples_needed(index: Expr, count: int, prover: IndexProver) -> list[Var] | None:
    """Return parameters such that the index is a multiple of ``count`` if they all are."""

    def is_enough(parameters: list[Var]) -> bool:
        scaled = tree.substituted(prover.inlined(index), {var: var * count for var in parameters})
        return prover.alignment(scaled) >= count

    if prover.alignment(index) >= count:
        return []
    if not is_enough(needed := prover.parameters(index)):
        return None
    for spare in [*needed]:
        if is_enough(fewer := [var for var in needed if not var.same_as(spare)]):
            needed = fewer
    return needed


def _is_zero(value: Expr) -> bool:
    value = value.value if isinstance(value, tirx.Broadcast) else value
    return isinstance(value, tirx.IntImm | tirx.FloatImm) and str(value.value) in ("0", "0.0")


def _contiguous_loop(
    transfer: Transfer,
    source: Expr,
    unit: int,
    wanted: Expr | None,
    prover: IndexProver,
    least: int,
) -> tuple[Path, tirx.For] | None:
    """Return the loop around the store, if its iterations copy one element after another.

    That is only asked of a group, and of a store that is narrower than ``least``.
    """
    own = transfer.accesses[0]
    path, loop = own.scope.loops[-1] if own.scope.loops else ((), None)
    if not isinstance(loop, tirx.For) or (own.width >= least and not is_group(loop)):
        return None
    if not prover.axes(own, path):
        return None
    *binds, _ = tree.parts(loop.body)
    if len(own.path) != len(path) + 1 + bool(binds) or (binds and own.path[-1] != len(binds)):
        return None
    if not all(isinstance(b, tirx.Bind) and prover.is_invariant(b.value) for b in binds):
        return None
    step, first = loop.loop_var, {loop.loop_var: loop.min}
    for index, size in ((prover.inlined(own.index), own.unit), (prover.inlined(source), unit)):
        if (
            prover.constant(index - tree.substituted(index, first) - step * (own.width // size))
            != 0
        ):
            return None
    varies = wanted is not None and loop.loop_var in set(
        tree.find_all(prover.inlined(wanted), ir.Var)
    )
    return None if varies or not effects.is_pure(loop) else (path, loop)
