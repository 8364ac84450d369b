"""Makes each shared buffer a typed pointer into the pool, and adds the barriers."""

from collections.abc import Iterator

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ..analysis.outline import Allocation
from ..analysis.planner_input import PlannerInput, Site
from ..ir import tree
from ..ir.dtypes import element_bits
from ..ir.effects import control_effects, name_of, proxy_fence
from ..ir.tree import Edit, Move, Path, declared
from ..planner.model import Barrier, Plan
from .pool import NAME, Pool


def with_pointers(kernel: Stmt, given: PlannerInput, plan: Plan, pool: Pool) -> Stmt:
    """Return the kernel with its pool and its barriers."""
    outline, scope = given.outline, pool.scope
    placed = list(zip(outline.allocations, pool.offsets, strict=True))
    (array,) = pool.arrays
    words = as_bytes = pool.declare(array)
    twins = {
        buffer: _twin(each.buffer.name, buffer, pool, offset)
        for each, offset in placed
        if each.volatile
        for buffer in (each.buffer, *each.views)
    }
    notes = {"tirx.volatile": True} if twins else {}
    head: list[Stmt] = [tirx.AllocBuffer(words, annotations=notes)]
    head += [tirx.DeclBuffer(twin, data=words.data) for twin, _ in twins.values()]
    if array.unit > 1:
        # Taking an element's address also stops Metal from giving the pool its views' type.
        as_bytes = declared(f"{NAME}_bytes", pool.size, "uint8", scope)
        head.append(tirx.DeclBuffer(as_bytes, data=tree.address(words, 0)))
    edits = list(barrier_edits(given, plan))
    moves = {buffer: move for buffer, (_, move) in twins.items()}
    edits += [(path, lambda stmt: [tree.reindexed(stmt, moves)]) for path in outline.volatile_users]
    for each, offset in placed:
        edits += [
            tree.replacing(path, *_declared_in(as_bytes, each, offset)) for path in each.paths
        ]
    edits.append(((0,), lambda body: [*head, body]))
    return tree.edited(kernel, edits)


def _declared_in(pool: Buffer, allocation: Allocation, offset: int | Expr) -> list[Stmt]:
    """The buffer becomes a typed pointer into the pool, so no access to it has to change."""
    if not allocation.addressed and (allocation.volatile or not allocation.used):
        return []
    address, buffer = tree.address(pool, offset), allocation.buffer
    # The source knows the buffer by its pointer's name, which ends as TVM's own names do.
    name, kind = tree.identifier(buffer.name, "_ptr"), buffer.ty
    pointer = declared(name, kind.shape, kind.dtype, kind.storage_scope, kind.data_alignment)
    return [tirx.DeclBuffer(pointer, data=address), tirx.DeclBuffer(buffer, data=pointer.data)]


def _twin(name: str, buffer: Buffer, pool: Pool, offset: int | Expr) -> tuple[Buffer, Move]:
    """Return a view of the whole pool with the buffer's type. Only such a view stays volatile."""
    bits = element_bits(buffer.ty.dtype.dtype)
    twin = declared(name, pool.size * 8 // bits, buffer.ty.dtype, pool.scope)
    return twin, lambda index: tirx.BufferLoad(twin, [index + offset * 8 // bits])


def barrier_edits(given: PlannerInput, plan: Plan) -> Iterator[tuple[Path, Edit]]:
    """Yield the edits that add the plan's barriers and fences."""
    barrier = tree.barrier()
    # Only CUDA takes a "shared.dyn" barrier for what it is.
    yield from (tree.replacing(path, barrier) for path in given.outline.dynamic_barriers)
    for added in plan.barriers:
        assert isinstance(added.site, Site)
        yield added.site.inserting(*[proxy_fence()] if added.site in plan.fences else [], barrier)
    for site in (each for each in plan.fences if each not in [b.site for b in plan.barriers]):
        assert isinstance(site, Site)
        yield site.inserting(proxy_fence())


def with_fences(kernel: Stmt, fence: tuple[str, int, str]) -> Stmt:
    """Put an LLVM intrinsic, given with its operand, before each barrier."""
    name, operand, dtype = fence
    wait = tirx.Evaluate(tirx.call_llvm_intrin("void", name, tirx.const(operand, dtype)))

    def fenced(stmt: tirx.Evaluate) -> Stmt:
        call = stmt.value
        effects = control_effects(name_of(call), call.args) if isinstance(call, ir.Call) else []
        is_barrier = effects == [Barrier()]
        return tirx.SeqStmt([wait, stmt]) if is_barrier else stmt

    return tree.mapped(kernel, (tirx.Evaluate, fenced))
