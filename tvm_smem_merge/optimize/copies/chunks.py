"""Proves that a store copies one contiguous, aligned chunk from global to shared memory."""

from collections.abc import Collection
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...analysis.proofs import IndexProver
from ...analysis.table import Transfer
from ...ir import effects, tree
from ...ir.dtypes import whole_bytes
from ...ir.tree import Path, is_global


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
    is_wider: bool = False
    """Whether a step needs more alignment than the loads that it replaces."""


def chunk_of(transfer: Transfer, prover: IndexProver, sizes: Collection[int]) -> Chunk | str:
    """Return the chunk, in steps of one of ``sizes``, or why there is none."""
    store, own = transfer.store, transfer.accesses[0]
    wanted, load, filler = _arms(store.value)
    if not isinstance(load, ir.TensorLoad) or not is_global(load.source):
        return "it converts or computes its values"
    root = prover.table.root(load.source)
    if root in prover.table.changing:
        return "the kernel may write its source"
    index, unit = load.indices[0], whole_bytes(load.source.ty.dtype.dtype)
    if isinstance(index, tirx.Ramp) and tree.is_constant(index.stride, 1):
        index = index.base
    if index.ty.dtype.lanes > 1 or own.rows > 1 or not unit:
        return "its elements are not contiguous"
    path, width, indices = own.path, own.width, [own.index, index]
    fallback: Stmt | None
    fallback = None if filler is None else tirx.BufferStore(store.buffer, filler, store.indices)
    if width < min(sizes) and (loop := _contiguous_loop(transfer, index, wanted, prover)):
        path, width = loop[0], width * (prover.constant(loop[1].extent) or 0)
        first = {loop[1].loop_var: loop[1].min}
        indices = [tree.substituted(prover.inlined(index), first) for index in indices]
        wanted = wanted if wanted is None else prover.inlined(wanted)
        fallback = fallback and tree.with_children(loop[1], [prover.inlined(fallback)])
    alignments = prover.alignment(indices[0]) * own.unit, prover.alignment(indices[1]) * unit
    fits = min(width & -width, *alignments)
    if not (size := max((each for each in sizes if each <= fits), default=0)):
        return f"aligned chunks of {' or '.join(map(str, sizes))} bytes cannot be proved"
    target = tirx.BufferLoad(store.buffer, indices[:1])
    source = tirx.BufferLoad(load.source, indices[1:])
    # A zero fill works out its source's address even where that is not wanted.
    fills = filler is not None and _is_zero(filler) and not tree.found(indices[1], ir.TensorLoad)
    # TVM loads a vector whole only if its index is a multiple of its lanes.
    is_whole = prover.alignment(index) % (own.width // unit) == 0
    is_wider = size > (own.width if is_whole else unit)
    fallback = None if fills else fallback
    return Chunk(path, target, source, width, width // size, wanted, fallback, is_wider)


def _arms(value: Expr) -> tuple[Expr | None, Expr, Expr | None]:
    """Return the condition under which a load is stored, that load, and what is stored else."""
    if isinstance(value, tirx.Select):
        condition, yes, no = value.condition, value.true_value, value.false_value
    elif isinstance(value, ir.Call) and effects.name_of(value) == "prim.if_then_else":
        condition, yes, no = value.args
    else:
        return None, value, None
    if condition.ty.dtype != "bool" or not effects.is_pure(value):
        return None, value, None
    is_first = isinstance(yes, ir.TensorLoad)
    return (condition, yes, no) if is_first else (tirx.Not(condition), no, yes)


def _is_zero(value: Expr) -> bool:
    value = value.value if isinstance(value, tirx.Broadcast) else value
    return isinstance(value, tirx.IntImm | tirx.FloatImm) and str(value.value) in ("0", "0.0")


def _contiguous_loop(
    transfer: Transfer, source: Expr, wanted: Expr | None, prover: IndexProver
) -> tuple[Path, tirx.For] | None:
    """Return the loop around the store, if its iterations copy one element after another."""
    own = transfer.accesses[0]
    path, loop = own.scope.loops[-1] if own.scope.loops else ((), None)
    if not isinstance(loop, tirx.For) or not prover.axes(own, path) or own.width != own.unit:
        return None
    *binds, _ = tree.children(loop.body) if isinstance(loop.body, tirx.SeqStmt) else [loop.body]
    if len(own.path) != len(path) + 1 + bool(binds) or (binds and own.path[-1] != len(binds)):
        return None
    if not all(isinstance(b, tirx.Bind) and prover.is_invariant(b.value) for b in binds):
        return None
    step, first = loop.loop_var, {loop.loop_var: loop.min}
    for index in map(prover.inlined, (own.index, source)):
        if prover.constant(index - tree.substituted(index, first) - step) != 0:
            return None
    varies = wanted is not None and loop.loop_var in set(tree.found(prover.inlined(wanted), ir.Var))
    return None if varies or not effects.is_pure(loop) else (path, loop)
