"""Makes each shared buffer a typed pointer into the pool, and adds the barriers."""

from collections.abc import Iterator

from tvm import ir, tirx
from tvm.tirx import Buffer, Stmt

from ..analysis.outline import Allocation
from ..analysis.planner_input import PlannerInput, Site
from ..ir import tree
from ..ir.dtypes import element_bits
from ..ir.effects import control_effects, name_of, proxy_fence
from ..ir.labels import Labels
from ..ir.tree import Edit, Move, Path, declared
from ..planner.model import Barrier, Plan
from .pool import Array, Pool


def with_pointers(
    kernel: Stmt, given: PlannerInput, plan: Plan, pool: Pool, labels: Labels
) -> Stmt:
    """Return the kernel with its pool and its barriers, and label the pointers to its buffers."""
    edits = list(barrier_edits(given, plan))
    head: list[Stmt] = []
    moves: dict[Buffer, Move] = {}
    for number, array in enumerate(pool.arrays):
        array_of = enumerate(pool.array_of)
        placed = [(i, given.outline.allocations[i]) for i, array in array_of if array == number]
        words = as_bytes = pool.declare(array)
        volatile_views = {
            buffer: _volatile_view(buffer, array, pool.scope, i, labels)
            for i, allocation in placed
            if allocation.volatile
            for buffer in (allocation.buffer, *allocation.views)
        }
        annotations = {"tirx.volatile": True} if volatile_views else {}
        head.append(tirx.AllocBuffer(words, annotations=annotations))
        head += [tirx.DeclBuffer(view, data=words.data) for view, _ in volatile_views.values()]
        moves |= {buffer: move for buffer, (_, move) in volatile_views.items()}
        if array.unit > 1:
            # Taking an element's address also stops Metal from giving the pool its views' type.
            as_bytes = declared(f"{array.name}_bytes", array.size, "uint8", pool.scope)
            head.append(tirx.DeclBuffer(as_bytes, data=tree.address(words, 0)))
        for i, allocation in placed:
            first = labels.put(tirx.BufferLoad(as_bytes, [labels.slots[i].start]), i)
            pointer = _declared_at(first, allocation)
            edits += [tree.replacing(path, *pointer) for path in allocation.paths]
    users = given.outline.volatile_users
    edits += [(path, lambda stmt: [tree.reindexed(stmt, moves)]) for path in users]
    edits.append(((0,), lambda body: [*head, body]))
    return tree.edited(kernel, edits)


def _declared_at(first: ir.TensorLoad, allocation: Allocation) -> list[Stmt]:
    """Return the declarations that make a buffer a typed pointer to a byte of the pool.

    No access to the buffer has to change. An unused or volatile buffer needs no pointer, unless its
    address is taken.
    """
    if not allocation.addressed and (allocation.volatile or not allocation.used):
        return []
    address, buffer = tirx.address_of(first), allocation.buffer
    # The generated source uses the pointer's name. TVM's own pointers also end in "_ptr".
    name, kind = tree.identifier(buffer.name, "_ptr"), buffer.ty
    pointer = declared(name, kind.shape, kind.dtype, kind.storage_scope, kind.data_alignment)
    return [tirx.DeclBuffer(pointer, data=address), tirx.DeclBuffer(buffer, data=pointer.data)]


def _volatile_view(
    buffer: Buffer, array: Array, scope: str, position: int, labels: Labels
) -> tuple[Buffer, Move]:
    """Return a view of a whole array in the buffer's type, and the map from indices into it.

    A pointer into the middle of an array loses ``volatile``, but a view of all of it keeps it.
    """
    bits = element_bits(buffer.ty.dtype.dtype)
    name, offset, _ = labels.slots[position]
    view = labels.put(declared(name, array.size * 8 // bits, buffer.ty.dtype, scope), position)
    return view, lambda index: tirx.BufferLoad(view, [index + offset * 8 // bits])


def barrier_edits(given: PlannerInput, plan: Plan) -> Iterator[tuple[Path, Edit]]:
    """Yield the edits that add the plan's barriers and fences."""
    barrier = tree.barrier()
    # Only CUDA's back end understands a "shared.dyn" barrier, so replace each with a plain one.
    yield from (tree.replacing(path, barrier) for path in given.outline.dynamic_barriers)
    for added in plan.barriers:
        assert isinstance(added.site, Site)
        if added.site in plan.fences:
            yield added.site.inserting(proxy_fence(), barrier)
        else:
            yield added.site.inserting(barrier)
    added_sites = {added.site for added in plan.barriers}
    for site in plan.fences:
        if site not in added_sites:  # the fence goes before one of the kernel's own barriers
            assert isinstance(site, Site)
            yield site.inserting(proxy_fence())


def with_fences(kernel: Stmt, fence: tuple[str, int, str]) -> Stmt:
    """Insert a wait before each barrier, for AMD GPUs, whose barriers order no memory.

    ``fence`` is the LLVM intrinsic's name, its operand, and the operand's type.
    """
    name, operand, dtype = fence
    wait = tirx.Evaluate(tirx.call_llvm_intrin("void", name, tirx.const(operand, dtype)))

    def fenced(stmt: tirx.Evaluate) -> Stmt:
        call = stmt.value
        effects = control_effects(name_of(call), call.args) if isinstance(call, ir.Call) else []
        is_barrier = effects == [Barrier()]
        return tirx.SeqStmt([wait, stmt]) if is_barrier else stmt

    return tree.mapped(kernel, (tirx.Evaluate, fenced))
