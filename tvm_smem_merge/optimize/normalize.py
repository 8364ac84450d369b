"""Gives loops and pointers, and on request locals, the simple form that the optimisations expect.

for i in range(1, n, 2):                        for count in range(n // 2):
    p = T.bind(T.address_of(a[i]))                  i = T.bind(1 + count * 2)
    T.ptx.st(p, ...)                                T.ptx.st(T.address_of(a[i]), ...)
"""

from collections import Counter
from collections.abc import Callable
from functools import partial

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ..analysis.dependences import is_constant
from ..analysis.locals import scalar_locals
from ..analysis.outline import Outline
from ..ir import effects, pointers, tree


def normalized(kernel: Stmt, outline: Outline) -> Stmt:
    """Return a kernel that does the same, with loops that count from 0 and no needless pointers."""
    is_fixed = partial(is_constant, outline=outline)
    kernel = tree.mapped(kernel, (tirx.For, partial(_counting_from_zero, is_fixed)))
    return _without_pointers(kernel, is_fixed) if outline.binds_pointers else kernel


def _counting_from_zero(is_fixed: Callable[[Expr], bool], loop: tirx.For) -> Stmt:
    step = tirx.const(1, loop.loop_var.ty.dtype) if loop.step is None else loop.step
    if tree.counts_from_zero(loop) or not isinstance(step, tirx.IntImm) or step.value < 1:
        return loop
    if not is_fixed(loop.min) or not is_fixed(loop.extent) or "uint" in str(step.ty.dtype):
        return loop
    count = Var(f"{loop.loop_var.name}_count", loop.loop_var.ty)
    body = tree.sequence([tirx.Bind(loop.loop_var, loop.min + count * step), loop.body])
    header = count, tree.zero(count.ty.dtype), (loop.extent + (step - 1)) // step, loop.kind
    return tirx.For(*header, body, None, loop.annotations, None, loop.span)


def _without_pointers(kernel: Stmt, is_fixed: Callable[[Expr], bool]) -> Stmt:
    """Write out each bound pointer to an element, if only instructions take it.

    Anywhere else, the pointer's own type might matter.
    """
    binds = tree.find_all(kernel, tirx.Bind)
    counts, addresses = Counter(bind.var for bind in binds), dict[Var, Expr]()
    for bind in binds:
        if isinstance(bind.var.ty, ir.PointerType) and counts[bind.var] == 1:
            pointer = pointers.resolve(bind.value, tree.is_buffer)
            index = pointer.element_index if pointer else None
            if pointer and tree.is_buffer(pointer.base) and index is not None and is_fixed(index):
                addresses[bind.var] = tree.address(pointer.base, index)
    other_uses = Counter(tree.find_all(kernel, Var))
    other_uses.subtract(counts)
    for call in tree.find_all(kernel, ir.Call):
        if effects.ignores_pointer_types(effects.name_of(call)):
            other_uses.subtract(arg for arg in call.args if type(arg) is Var)
    addresses = {var: value for var, value in addresses.items() if other_uses[var] <= 0}

    def unbound(bind: tirx.Bind) -> Stmt:
        return tirx.Evaluate(0) if bind.var in addresses else bind

    return tree.substituted(tree.mapped(kernel, (tirx.Bind, unbound)), addresses)


def with_single_assignments(kernel: Stmt) -> Stmt:
    """Give each store to a scalar local a local of its own, if each load sees one known store.

    That is so of ``row = ...`` in a loop that TVM has unrolled. Analysis can then look through it.
    """
    kernel = _without_views_of_locals(kernel)
    counts = Counter(store.buffer for store in tree.find_all(kernel, tirx.BufferStore))
    scalars = scalar_locals(kernel)
    for local in (each for each, count in counts.items() if count > 1 and each in scalars):
        renamed = tree.mapped(kernel, (tirx.SeqStmt, partial(_renamed, local, {local})))
        is_done = Counter(tree.find_all(renamed, Var))[local] == 1  # only its allocation is left
        kernel = renamed if is_done else kernel
    return kernel


def _without_views_of_locals(kernel: Stmt) -> Stmt:
    """Write a local in place of each view of its own type, as StorageRewrite's reuse leaves."""
    roots: dict[Buffer, Buffer] = {}

    def dropped(view: tirx.DeclBuffer) -> Stmt:
        pointer = pointers.resolve(view.data, tree.is_buffer)
        if not pointer or pointer.offset != () or not tree.is_buffer(root := pointer.base):
            return view
        if not tree.is_local(root) or root.ty.dtype.dtype != view.buffer.ty.dtype.dtype:
            return view
        roots[view.buffer] = roots.get(root, root)
        return tirx.Evaluate(0)

    return tree.substituted(tree.mapped(kernel, (tirx.DeclBuffer, dropped)), roots)


def _renamed(local: Buffer, names: set[Buffer], sequence: tirx.SeqStmt) -> Stmt:
    """Return a sequence in which the uses that follow a store to a local have a new local.

    ``names`` collects the new locals. A use that may see a nested store keeps the old one.
    """
    current, statements, known = local, list[Stmt](), len(names)
    for stmt in tree.children(sequence):
        if isinstance(stmt, tirx.BufferStore) and stmt.buffer.same_as(local):
            value = tree.substituted(stmt.value, {local: current})
            names.add(current := tree.declared(local.name, 1, local.ty.dtype, "local"))
            statements += tirx.AllocBuffer(current), tirx.BufferStore(current, value, stmt.indices)
        else:
            if any(store.buffer in names for store in tree.find_all(stmt, tirx.BufferStore)):
                current = local
            statements.append(tree.substituted(stmt, {local: current}))
    return sequence if len(names) == known else tree.sequence(statements)
