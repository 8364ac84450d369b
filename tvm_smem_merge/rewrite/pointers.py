"""Makes each shared buffer a typed pointer into the pool, and adds the barriers."""

from __future__ import annotations

from collections.abc import Iterator

import tvm_ffi
from tvm import ir, tirx

from ..analysis.outline import Allocation
from ..analysis.planner_input import PlannerInput, Site
from ..ir import tree
from ..ir.effects import name_of
from ..ir.sizes import element_bits
from ..ir.tree import Edit, Expr, Path, Stmt, Var, declared
from ..planner.model import Plan
from .pool import NAME, Pool


def with_pointers(kernel: Stmt, reading: PlannerInput, plan: Plan, pool: Pool) -> Stmt:
    outline, scope = reading.outline, pool.scope
    placed = list(zip(outline.allocations, pool.offsets, strict=True))
    (array,) = pool.arrays
    words = as_bytes = pool.declare(array)
    twins = {
        buffer: (_twin(each.buffer.name, buffer, pool), offset * 8 // _bits(buffer))
        for each, offset in placed
        if each.volatile
        for buffer in (each.buffer, *each.views)
    }
    head = [tirx.AllocBuffer(words, annotations={"tirx.volatile": True} if twins else {})]
    head += [tirx.DeclBuffer(twin, data=words.data) for twin, _ in twins.values()]
    if array.unit > 1:
        # Taking an element's address also stops Metal from giving the pool its views' type.
        as_bytes = declared(f"{NAME}_bytes", pool.size, "uint8", scope)
        head.append(tirx.DeclBuffer(as_bytes, data=tirx.address_of(tirx.BufferLoad(words, [0]))))
    edits = list(barrier_edits(reading, plan))
    edits += [(path, lambda stmt: [_shifted(stmt, twins)]) for path in outline.volatile_users]
    for each, offset in placed:
        edits += [(path, _declaring(each, as_bytes, offset)) for path in each.paths]
    edits.append(((0,), lambda body: [*head, body]))
    return tree.edited(kernel, edits)


def _declaring(allocation: Allocation, pool: Var, offset: int | Expr) -> Edit:
    """The buffer becomes a typed pointer into the pool, so no access to it has to change."""
    if not allocation.addressed and (allocation.volatile or not allocation.used):
        return lambda _: []
    address = tirx.address_of(tirx.BufferLoad(pool, [offset]))
    # The source knows the buffer by its pointer's name, which ends as TVM's own names do.
    buffer = allocation.buffer
    name, kind = tree.identifier(buffer.name, "_ptr"), buffer.ty
    pointer = declared(name, kind.shape, kind.dtype, kind.storage_scope, kind.data_alignment)
    return lambda _: [
        tirx.DeclBuffer(pointer, data=address),
        tirx.DeclBuffer(buffer, data=pointer.data),
    ]


def _bits(buffer: Var) -> int:
    return element_bits(buffer.ty.dtype.dtype)


def _twin(name: str, buffer: Var, pool: Pool) -> Var:
    """Return a view of the whole pool with the buffer's type. Only such a view stays volatile."""
    return declared(name, pool.size * 8 // _bits(buffer), buffer.ty.dtype, pool.scope)


def _shifted(stmt: Stmt, twins: dict[Var, tuple[Var, int | Expr]]) -> Stmt:
    def load(node: Expr) -> Expr:
        if node.source not in twins:
            return node
        twin, shift = twins[node.source]
        return tirx.BufferLoad(twin, [node.indices[0] + shift])

    def store(node: Stmt) -> Stmt:
        if node.buffer not in twins:
            return node
        twin, shift = twins[node.buffer]
        return tirx.BufferStore(twin, node.value, [node.indices[0] + shift])

    return tvm_ffi.structural_map(stmt, [(ir.TensorLoad, load), (tirx.BufferStore, store)])


def barrier_edits(reading: PlannerInput, plan: Plan) -> Iterator[tuple[Path, Edit]]:
    barrier = tree.barrier()
    # Only CUDA takes a "shared.dyn" barrier for what it is.
    for path in reading.outline.dynamic_barriers:
        yield path, lambda _: [barrier]
    for added in plan.barriers:
        assert isinstance(added.site, Site)
        if added.site.after:
            yield added.site.path, lambda stmt: [stmt, barrier]
        else:
            yield added.site.path, lambda stmt: [barrier, stmt]


def with_fences(kernel: Stmt, fence: tuple[str, int, str]) -> Stmt:
    """Put an LLVM intrinsic, given with its operand, before each barrier."""
    name, operand, dtype = fence
    wait = tirx.Evaluate(tirx.call_llvm_intrin("void", name, tirx.const(operand, dtype)))

    def fenced(stmt: Stmt) -> Stmt:
        call = stmt.value
        is_sync = isinstance(call, ir.Call) and name_of(call) == "tirx.tvm_storage_sync"
        return tirx.SeqStmt([wait, stmt]) if is_sync and call.args[0].value == "shared" else stmt

    return tvm_ffi.structural_map(kernel, (tirx.Evaluate, fenced))
