"""Writes indices plainly, so that they can be analysed. TVMScript and TIRx hide them in locals.

row = T.alloc_local((1,), "int32")            row = T.bind(tx // 8)
row[0] = tx // 8                              T.ptx.st(T.address_of(a[row * 64]), ...)
p = pointer_offset(T.address_of(a[0]), row[0] * 64)
T.ptx.st(p, ...)
"""

from collections import Counter

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ..analysis.stability import plain_locals
from ..ir import effects, pointers, tree


def normalized(kernel: Stmt) -> Stmt:
    """Return a kernel that does the same."""
    return _without_pointers(tree.mapped(_promoted(kernel), (tirx.For, _without_step)))


def _promoted(kernel: Stmt) -> Stmt:
    """An integer local that is stored in one place, before all of its loads, becomes a variable."""
    stores = Counter(each.buffer for each in tree.find_all(kernel, tirx.BufferStore))
    once = {each for each, count in stores.items() if count == 1 and _is_one_integer(each)}
    if not once or not (once := once & plain_locals(kernel)):
        return kernel
    loads = Counter(each.source for each in tree.find_all(kernel, ir.TensorLoad))
    variables: dict[Buffer, Var] = {}
    for sequence in map(tree.children, tree.find_all(kernel, tirx.SeqStmt)):
        for position, stmt in enumerate(sequence):
            if isinstance(stmt, tirx.BufferStore) and (local := stmt.buffer) in once:
                later = tree.find_all(tree.sequence(sequence[position + 1 :]), ir.TensorLoad)
                if sum(each.source.same_as(local) for each in later) == loads[local]:
                    variables[local] = Var(local.name, stmt.value.ty)

    def load(old: ir.TensorLoad) -> Expr:
        return variables.get(old.source, old)

    def store(old: tirx.BufferStore) -> Stmt:
        return tirx.Bind(variables[old.buffer], old.value) if old.buffer in variables else old

    def allocation(old: tirx.AllocBuffer) -> Stmt:
        return tirx.Evaluate(0) if old.buffer in variables else old

    changes = (ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.AllocBuffer, allocation)
    return tree.mapped(kernel, *changes) if variables else kernel


def _is_one_integer(buffer: Buffer) -> bool:
    is_scalar = all(tree.is_constant(extent, 1) for extent in buffer.ty.shape)
    return is_scalar and str(buffer.ty.dtype.dtype) in ("int32", "int64", "uint32")


def _without_step(loop: tirx.For) -> Stmt:
    """As the pipeline for schedules does, but only if the loop's bounds cannot change."""
    step = tirx.const(1, loop.loop_var.ty.dtype) if loop.step is None else loop.step
    is_plain = tree.is_constant(loop.min, 0) and tree.is_constant(step, 1)
    if is_plain or not isinstance(step, tirx.IntImm) or step.value < 1:
        return loop
    if not all(map(_is_invariant, (loop.min, loop.extent))) or "uint" in str(step.ty.dtype):
        return loop
    count = Var(f"{loop.loop_var.name}_count", loop.loop_var.ty)
    body = tree.sequence([tirx.Bind(loop.loop_var, loop.min + count * step), loop.body])
    header = count, tree.zero(count.ty.dtype), (loop.extent + (step - 1)) // step, loop.kind
    return tirx.For(*header, body, None, loop.annotations, None, loop.span)


def _is_invariant(expr: Expr) -> bool:
    return effects.is_pure(expr) and not tree.find_all(expr, ir.TensorLoad)


def _without_pointers(kernel: Stmt) -> Stmt:
    """A pointer to an element is written out where an instruction takes it."""
    binds = tree.find_all(kernel, tirx.Bind)
    counts, addresses = Counter(each.var for each in binds), dict[Var, Expr]()
    for bind in (each for each in binds if isinstance(each.var.ty, ir.PointerType)):
        pointer = pointers.resolve(bind.value, tree.is_buffer)
        index = pointer.element_index if pointer and counts[bind.var] == 1 else None
        if pointer and tree.is_buffer(pointer.base) and index is not None and _is_invariant(index):
            addresses[bind.var] = tree.address(pointer.base, index)
    # Elsewhere, the pointer's own type might matter.
    uses = Counter(tree.find_all(kernel, Var))
    for call in tree.find_all(kernel, ir.Call) if addresses else ():
        if effects.ignores_pointer_types(effects.name_of(call)):
            uses.subtract(arg for arg in list(call.args) if type(arg) is Var)
    if not (addresses := {var: value for var, value in addresses.items() if uses[var] <= 1}):
        return kernel

    def unbound(bind: tirx.Bind) -> Stmt:
        return tirx.Evaluate(0) if bind.var in addresses else bind

    return tree.substituted(tree.mapped(kernel, (tirx.Bind, unbound)), addresses)
