"""Which work can be done at another time, as nothing that it reads changes meanwhile.

for k in range(length[0]):        length is a local that the loop does not write: stable
    a[tx] = A[k, tx]              the kernel never writes A: stable
    b[tx] = A[row[0], tx]         row is written below: not stable
    row[0] = row[0] + 2
"""

from tvm import ir, tirx
from tvm.tirx import Buffer, Stmt

from ..ir import effects, pointers, tree
from .table import AccessTable


def plain_locals(kernel: Stmt) -> set[Buffer]:
    """Return the thread's own buffers that are reached only by their loads and stores."""
    allocated = (each.buffer for each in tree.find_all(kernel, tirx.AllocBuffer))
    plain = set(filter(tree.is_local, allocated))
    for call in tree.find_all(kernel, ir.Call) if plain else ():
        name, args = effects.name_of(call), list(call.args)
        reached = (pointers.resolve(each, plain.__contains__) for each in (call, *args))
        plain -= {pointer.base for pointer in reached if pointer}
        plain -= {element.source for element in effects.assigned_operands(name, args)}
    return plain


def stored(stmt: Stmt) -> set[Buffer]:
    """Return the buffers that a statement's plain stores write."""
    return {store.buffer for store in tree.find_all(stmt, tirx.BufferStore)}


def is_stable(node: ir.Node, table: AccessTable, unchanged: set[Buffer]) -> bool:
    """Return whether it loads only from ``unchanged`` and from what the kernel never writes."""
    sources = {table.root(load.source) for load in tree.find_all(node, ir.TensorLoad)} - unchanged
    is_read_only = all(tree.is_global(each) and each not in table.changing for each in sources)
    return is_read_only and effects.is_pure(node)
