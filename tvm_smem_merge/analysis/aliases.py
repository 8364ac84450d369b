"""Finds which buffers of a function may overlap, which depends on the host's code too.

flat = T.decl_buffer((512,), data=A.data)     a view: it counts as A
p = T.bind(T.address_of(A[0, 0]))             a pointer is kept, so A may be written through it
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.ir import Var
from tvm.tirx import Buffer, Stmt

from ..ir import pointers, tree
from ..ir.tensor_maps import TensorMap, tensor_maps_in


class Aliases(NamedTuple):
    """What a function says of its buffers.

    ``roots`` has, for each view, the buffer at whose start it lies. The ``unknown`` buffers may
    overlap others in any way.
    The foreign functions in ``noescape`` keep no pointer once they return. ``completions``
    remembers where each kernel's asynchronous operations complete, as that proof can take seconds.
    """

    roots: dict[Buffer, Buffer]
    unknown: set[Buffer]
    tensor_maps: dict[Var, TensorMap]
    completions: dict[Stmt, Any]
    noescape: Collection[str] = ()


def aliases_in(func: tirx.PrimFunc) -> Aliases:
    """Return the views, the escaped buffers and the tensor maps of a function."""
    roots: dict[Buffer, Buffer] = {}
    unknown = _addressed_on_host(func.body)
    for view in tree.find_all(func.body, tirx.DeclBuffer):
        pointer = pointers.resolve(view.data, tree.is_buffer)
        if pointer and pointer.offset == () and tree.is_buffer(base := pointer.base):
            roots[view.buffer] = roots.get(base, base)
        elif tree.is_global(view.buffer):
            unknown |= {view.buffer, *filter(tree.is_buffer, tree.find_all(view.data, Var))}
    unknown = {roots.get(buffer, buffer) for buffer in unknown}
    return Aliases(roots, unknown, tensor_maps_in(func.body), {})


def _addressed_on_host(stmt: Stmt) -> set[Buffer]:
    """Return the buffers whose address the host's code takes, other than to declare a view."""
    if tree.is_kernel(stmt) or isinstance(stmt, tirx.DeclBuffer):
        return set()
    if children := tree.children(stmt):
        return set().union(*map(_addressed_on_host, children))
    addressed: set[Buffer] = set()
    for call in tree.find_all(stmt, ir.Call):
        reached = (pointers.resolve(expr, tree.is_buffer) for expr in (call, *call.args))
        addressed |= {p.base for p in reached if p and tree.is_buffer(p.base)}
    return addressed
