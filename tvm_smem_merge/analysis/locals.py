"""Finds the locals that can be reasoned about, because only their own loads and stores reach them.

TVMScript and TIRx turn ``row = tx // 8`` into a local of one element. If it is stored in one place,
before all of its loads, analysis treats it as a variable that is bound to the stored value.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ..ir import effects, pointers, tree
from ..ir.tree import Path


@dataclass
class ScalarLocal:
    """The stores and the loads of a local that has one element, in program order."""

    buffer: Buffer
    stores: list[tuple[Path, Expr]] = field(default_factory=list)
    loads: list[Path] = field(default_factory=list)


def plain_locals(kernel: Stmt) -> set[Buffer]:
    """Return the locals whose address is never taken, and which no call assigns."""
    allocated = (allocation.buffer for allocation in tree.find_all(kernel, tirx.AllocBuffer))
    plain = set(filter(tree.is_local, allocated))
    for call in tree.find_all(kernel, ir.Call) if plain else ():
        name, args = effects.name_of(call), tree.elements(call.args)
        reached = (pointers.resolve(expr, plain.__contains__) for expr in (call, *args))
        plain -= {pointer.base for pointer in reached if pointer}
        plain -= {element.source for element in effects.assigned_operands(name, args)}
    return plain


def scalar_locals(kernel: Stmt) -> set[Buffer]:
    """Return the locals of one element that only their own loads and stores reach."""
    return {local for local in plain_locals(kernel) if tree.is_constant(local.ty.shape[0], 1)}


def single_assignments(
    kernel: Stmt, scalars: list[ScalarLocal]
) -> Iterator[tuple[Buffer, Path, Expr]]:
    """Yield each local that acts as a bound variable, with the place and the value of its store."""
    candidates = [scalar for scalar in scalars if _store_dominates_loads(kernel, scalar)]
    plain = plain_locals(kernel) if candidates else set()
    for scalar in candidates:
        if scalar.buffer in plain:
            yield scalar.buffer, *scalar.stores[0]


def _store_dominates_loads(kernel: Stmt, scalar: ScalarLocal) -> bool:
    """Return whether the local has one store, and all its loads follow in that store's sequence."""
    if len(scalar.stores) != 1 or not scalar.loads:
        return False
    path, _ = scalar.stores[0]
    return (
        path < scalar.loads[0]
        and tree.is_within(scalar.loads[-1], path[:-1])
        and isinstance(tree.at(kernel, path[:-1]), tirx.SeqStmt)
    )
