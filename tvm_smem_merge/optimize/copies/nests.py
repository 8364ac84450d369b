"""A cooperative copy as loops, guards and one store, and its remapping to other threads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Stmt

from ...analysis.outline import Access
from ...analysis.proofs import Axis, IndexProver
from ...analysis.table import Transfer
from ...ir import tree
from ...ir.effects import is_pure
from ...ir.tree import Path
from ...ir.vectors import lane


@dataclass(frozen=True)
class Nest:
    """The block runs ``store`` once at each point of ``loops`` and ``threads`` where guards hold.

    It uses nothing that is a thread's own, so any thread can do the work of any point.
    ``address`` is the byte in global memory that the point reads or writes first.
    """

    loops: list[Axis]
    threads: list[Axis]
    guards: list[Expr]
    store: tirx.BufferStore
    address: Expr
    width: int
    views: tuple[Stmt, ...] = ()


class Digit(NamedTuple):
    """A part of a point's number, which is worth ``weight`` and runs to below ``radix``."""

    weight: int
    radix: int


def holds_only(stmt: Stmt, stores: Sequence[Stmt]) -> bool:
    """``stores`` are within ``stmt``. Each may be an ``if`` with a store in both arms."""
    parts = tree.find_all(stmt, tirx.Stmt)
    plain = tirx.For, tirx.SeqStmt, tirx.Bind, tirx.IfThenElse, tirx.AttrStmt, tirx.BufferStore
    attributes = (part.attr_key for part in parts if isinstance(part, tirx.AttrStmt))
    return (
        all(isinstance(part, plain) for part in parts)
        and all("unroll" in name for name in attributes)
        and count_stores(stmt) == sum(map(count_stores, stores))
        and is_pure(stmt)
    )


def count_stores(stmt: Stmt) -> int:
    return len(tree.find_all(stmt, tirx.BufferStore))


def nest_of(
    stmt: Stmt, path: Path, transfer: Transfer, far: Access, prover: IndexProver
) -> Nest | str:
    """Return the nest at ``path``, or why it is none. ``far`` is its access to global memory."""
    own = transfer.accesses[0]
    if (axes := prover.axes(own, path)) is None:
        return "its loops or its threads are not of constant number"
    inner = own.path[len(path) :]
    ancestors = (tree.at(stmt, inner[:end]) for end in range(len(inner)))
    depth = sum(isinstance(each, tirx.IfThenElse) for each in ancestors)
    guards = [*map(prover.inlined, own.guards[len(own.guards) - depth :])]
    store = prover.inlined(transfer.store)
    free = {axis.variable for axis in (*axes[0], *axes[1])}
    inside = {bind.var for bind in tree.find_all(stmt, tirx.Bind)}
    for part in (*guards, store.value, store.indices[0]):
        scalars = {v for v in tree.find_all(part, ir.Var) if not isinstance(v.ty, tirx.BufferType)}
        agreed = all(v not in inside and prover.indices.of(v).uniform for v in scalars - free)
        if not agreed or not prover.is_invariant(part, but_for_shared=True):
            return "it uses a thread's own values, or global memory that the kernel writes"
    nest = Nest(*axes, guards, store, prover.inlined(far.index) * far.unit, far.width)
    if far.rows > 1:  # a vector that strides through global memory gains nothing
        return by_lanes(nest, prover.inlined(far.pitch) * far.unit)
    return nest


def by_lanes(nest: Nest, pitch: Expr | int, count: int = 1) -> Nest | str:
    """Return the nest with a loop over its vector: ``count`` lanes and ``pitch`` bytes a step."""
    which = Axis(ir.Var("lane", nest.address.ty), nest.store.value.ty.dtype.lanes // count)
    buffer, index, views = nest.store.buffer, nest.store.indices[0], []
    if (dtype := buffer.ty.dtype.dtype).lanes > 1:
        size, scope = buffer.ty.shape[0] * dtype.lanes, buffer.ty.storage_scope
        scalars = tree.declared(buffer.name, size, dtype.with_lanes(1), scope)
        views.append(tirx.DeclBuffer(scalars, data=buffer.data))
        buffer, index = scalars, tirx.Ramp(index * dtype.lanes, 1, dtype.lanes)
    at, value = (lane(each, which.variable * count, count) for each in (index, nest.store.value))
    if at is None or value is None:
        return "its vectors cannot be taken apart"
    store, address = (
        tirx.BufferStore(buffer, value, [at], nest.store.span),
        nest.address + which.variable * pitch,
    )
    return replace(nest, loops=[*nest.loops, which], store=store, address=address, views=(*views,))


def renumbered(number: Any, digits: Sequence[Digit]) -> Any:
    """Return the point that takes the ``number``-th turn, if ``digits`` count fastest first.

    Any order of a number's digits gives each point one turn. It also works on arrays.
    """
    point, weight = 0, 1
    for digit in digits:
        point, weight = point + number // weight % digit.radix * digit.weight, weight * digit.radix
    return point


def remapped(
    nest: Nest, order: Sequence[Axis], digits: Sequence[Digit], prover: IndexProver, group: int = 1
) -> Stmt:
    """Points are numbered along ``order``, last axis fastest. Neighbouring threads take turns.

    The points past those that ``digits`` number must be ones where the guards fail. A thread takes
    a ``group`` of turns at a time, in a vectorized loop, and ``group`` must divide the first digit.
    """
    points, threads = math.prod(d.radix for d in digits), math.prod(a.extent for a in nest.threads)
    iteration = _axis("iteration", -(-math.prod(a.extent for a in nest.loops) // group), prover)
    turn = tirx.const(0, "int32")
    for axis in (iteration, *nest.threads):
        turn = turn * axis.extent + tirx.Cast("int32", axis.variable)
    member = _axis("member", group, prover)
    point = renumbered(turn * group + member.variable if group > 1 else turn, digits)
    values = dict[Var, Expr]()
    for axis in reversed(order):
        values[axis.variable] = tirx.Cast(axis.variable.ty.dtype, point % axis.extent)
        point //= axis.extent

    def moved(expr: Expr) -> Expr:
        return prover.simplified(tree.substituted(expr, values))

    store, guards = nest.store, [*map(moved, nest.guards)]
    body: Stmt = tirx.BufferStore(
        store.buffer, moved(store.value), [moved(store.indices[0])], store.span
    )
    if group > 1:
        while any(member.variable in set(tree.find_all(guard, Var)) for guard in guards):
            body = tirx.IfThenElse(guards.pop(), body, None)
        body = tirx.For(member.variable, 0, group, tirx.ForKind.VECTORIZED, body)
    for guard in reversed(guards):
        body = tirx.IfThenElse(guard, body, None)
    if points // group < iteration.extent * threads:
        body = tirx.IfThenElse(prover.simplified(turn < points // group), body, None)
    loop = tirx.For(iteration.variable, 0, iteration.extent, tirx.ForKind.SERIAL, body)
    return tree.sequence([*nest.views, loop])


def _axis(name: str, extent: int, prover: IndexProver) -> Axis:
    prover.bound(axis := Axis(ir.Var(name, ir.PrimType("int32")), extent))
    return axis
