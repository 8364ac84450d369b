"""Stops StorageRewrite from reusing shared buffers, while it still reuses all other buffers.

Each shared allocation is moved to the top of its kernel, and a dummy call mentions it there and at
the end. StorageRewrite then sees them all as live throughout. The move also stops UnrollLoop from
cloning a buffer that carries a value between iterations. The result of a cross-thread reduction is
treated as shared, because a later pass may move it to shared memory.
"""

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ..ir import tree
from ..ir.effects import name_of
from ..ir.sizes import element_count, is_symbolic

_MARK = "tvm_smem_merge.keep_alive"


def shielded(kernel: Stmt, with_scalars: bool) -> Stmt:
    """Return the kernel with its shared allocations hoisted and kept alive by dummy calls.

    ``with_scalars`` does the same for the locals that hold one integer. Two of those in the same
    bytes would no longer be assigned once, and the optimiser could not follow indices through them.
    """
    allocations: dict[Buffer, Stmt] = {}
    addressed: set[Var] = set()
    reductions: list[ir.Call] = []
    results: set[Var] = set()

    def lift(allocation: tirx.AllocBuffer) -> Stmt:
        buffer = allocation.buffer
        if not (
            tree.is_shared(buffer) or buffer in results or (with_scalars and _is_index(buffer))
        ):
            return allocation
        allocations[buffer] = allocation
        return tirx.Evaluate(0)

    def note(call: ir.Call) -> Expr:
        if (name := name_of(call)) == "tirx.buffer_data":
            addressed.add(call.args[0])
        elif name == "tirx.tvm_thread_allreduce":
            reductions.append(call)
        return call

    body = tree.at(kernel, (0,))
    body = tree.mapped(body, (tirx.AllocBuffer, lift), (ir.Call, note))
    if reductions:
        results = _results(reductions, kernel)
        body = tree.mapped(body, (tirx.AllocBuffer, lift), (tirx.For, _kept_whole))
    if all(with_scalars and _is_index(buffer) and buffer not in results for buffer in allocations):
        return kernel
    # Mentioning the buffer itself lets StorageRewrite give it a vector type, as it normally would.
    # If the kernel takes the buffer's pointer, mention an element's address, which prevents that:
    # retyping would break offsets, and make an int4 buffer with a view eight times larger.
    firsts = {b: tirx.BufferLoad(b, [0] * len(b.ty.shape)) for b in allocations if b in addressed}
    mentions = [tirx.address_of(firsts[b]) if b in firsts else b for b in allocations]
    mark = ir.Call("tirx.call_extern", [ir.StringImm(_MARK), *mentions], ret_ty="int32")
    # Two statement objects, as StorageRewrite tells statements apart by identity.
    body = tree.sequence([*allocations.values(), tirx.Evaluate(mark), body, tirx.Evaluate(mark)])
    if resized := {old: _at_its_largest(old, kernel) for old in allocations if is_symbolic(old)}:
        body = tree.substituted(body, resized)
    return tree.with_children(kernel, [body])


def unshielded(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Remove the dummy calls that ``shielded`` added."""

    def drop_mark(stmt: tirx.Evaluate) -> Stmt:
        if isinstance(call := stmt.value, ir.Call) and name_of(call) == "tirx.call_extern":
            return tirx.Evaluate(0) if call.args[0].value == _MARK else stmt
        return stmt

    return tree.mapped(func, (tirx.Evaluate, drop_mark))


def _is_index(buffer: Buffer) -> bool:
    """Return whether a buffer is a local that holds one integer."""
    is_scalar = all(tree.is_constant(extent, 1) for extent in buffer.ty.shape)
    return tree.is_local(buffer) and is_scalar and "int" in str(buffer.ty.dtype.dtype)


def _results(reductions: list[ir.Call], kernel: Stmt) -> set[Var]:
    """Return the locals that receive the reductions, which LowerThreadAllreduce may make shared."""
    results: set[Var] = set()
    for call in reductions:
        count = call.args[0].value
        loads = tree.find_all(call.args[2 + count : 2 + 2 * count], ir.TensorLoad)
        results |= {load.source for load in loads}
    for view in reversed(tree.find_all(kernel, tirx.DeclBuffer)):
        if view.buffer in results:
            results.update(tree.find_all(view.data, ir.Var))
    return results


def _kept_whole(loop: tirx.For) -> Stmt:
    """Protect a loop around a cross-thread reduction from HoistIfThenElse.

    That pass clones a loop whose body is a single ``if``, and TVM cannot lower a cloned reduction.
    The pass does not look into sequences, so a no-op is put before the ``if``.
    """
    calls = tree.find_all(loop.body, ir.Call) if isinstance(loop.body, tirx.IfThenElse) else ()
    if "tirx.tvm_thread_allreduce" not in map(name_of, calls):
        return loop
    return tree.with_children(loop, [tree.sequence([tirx.Evaluate(1), loop.body])])


def _at_its_largest(buffer: Buffer, kernel: Stmt) -> Buffer:
    """Return a replacement for a symbolic buffer, with a size that is valid at the kernel's top."""
    count, kind = element_count(buffer, kernel), buffer.ty
    return tree.declared(buffer.name, count, kind.dtype, kind.storage_scope, kind.data_alignment)
