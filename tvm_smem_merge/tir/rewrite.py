"""Lays a kernel's shared buffers in one pool, and adds the barriers, as a plan says."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..planner.model import Plan
from . import tree
from .outline import Allocation
from .read import Reading, Site
from .sizes import element_bits
from .tree import Edit, Expr, Path, Stmt, Var

POOL = "buf_shmem"


def rewrite(kernel: Stmt, reading: Reading, plan: Plan, dynamic: bool, widest_word: int) -> Stmt:
    outline = reading.outline
    offsets, size = _addresses(reading, plan)
    alignment = max(16, *(buffer.alignment for buffer in reading.kernel.buffers))
    scope = "shared.dyn" if dynamic else "shared"
    word = min(alignment, widest_word)
    # TVM cannot allocate nothing, and a pointer to an unused buffer may still be taken.
    words = max(-(-size // word), 1) if isinstance(size, int) else size
    dtype = f"uint32x{word // 4}" if word > 1 else "uint8"
    pool = tirx.decl_buffer(words, dtype, POOL, scope=scope, data_alignment=alignment, layout=None)
    twins = {
        buffer: (
            _twin(each.buffer.name, buffer, pool),
            offset * 8 // element_bits(buffer.ty.dtype.dtype),
        )
        for each, offset in zip(outline.allocations, offsets, strict=True)
        if each.volatile
        for buffer in (each.buffer, *each.views)
    }
    head = [tirx.AllocBuffer(pool, annotations={"tirx.volatile": True} if twins else {})]
    head += [tirx.DeclBuffer(twin, data=pool.data) for twin, _ in twins.values()]
    as_bytes = pool
    if word > 1:
        # Taking an element's address also stops Metal from giving the pool its views' type.
        as_bytes = tirx.decl_buffer(
            words * word, "uint8", f"{POOL}_bytes", scope=scope, layout=None
        )
        head.append(tirx.DeclBuffer(as_bytes, data=tirx.address_of(tirx.BufferLoad(pool, [0]))))
    edits = list(_barrier_edits(reading, plan))
    edits += [(path, lambda stmt: [_shifted(stmt, twins)]) for path in outline.volatile_users]
    for each, offset in zip(outline.allocations, offsets, strict=True):
        edits += [(path, _declaring(each, as_bytes, offset)) for path in each.paths]
    edits.append(((0,), lambda body: [*head, body]))
    return tree.edited(kernel, edits)


def _addresses(reading: Reading, plan: Plan) -> tuple[Sequence[int | Expr], int | Expr]:
    """Return the offsets and the pool's size. With symbolic sizes each is the top of a stack."""
    if plan.above is None:
        return plan.offsets, plan.size
    above, buffers, analyzer = plan.above, reading.kernel.buffers, tvm.sym.Analyzer()
    offsets: dict[int, int | Expr] = {}

    def top(indices: Sequence[int]) -> int | Expr:
        # One that another of them lies above cannot be the highest.
        highest = set(indices).difference(*(above[i] for i in indices))
        ends = [offset(i) + reading.sizes[i] for i in sorted(highest)]
        if all(isinstance(end, int) for end in ends):
            return max(ends, default=0)
        return analyzer.simplify(reduce(tirx.max, ends))

    def offset(index: int) -> int | Expr:
        if index not in offsets:
            alignment = buffers[index].alignment
            start = (top(above[index]) + alignment - 1) // alignment * alignment
            offsets[index] = start if isinstance(start, int) else analyzer.simplify(start)
        return offsets[index]

    everything = range(len(buffers))
    return [offset(index) for index in everything], top(everything)


def _declaring(allocation: Allocation, pool: Var, offset: int | Expr) -> Edit:
    """The buffer becomes a typed pointer into the pool, so no access to it has to change."""
    if not allocation.addressed and (allocation.volatile or not allocation.used):
        return lambda _: []
    address = tirx.address_of(tirx.BufferLoad(pool, [offset]))
    return lambda _: [tirx.DeclBuffer(allocation.buffer, data=address)]


def _twin(name: str, buffer: Var, pool: Var) -> Var:
    """Return a view of the whole pool with the buffer's type. Only such a view stays volatile."""
    dtype = buffer.ty.dtype
    count = pool.ty.shape[0] * element_bits(pool.ty.dtype.dtype) // element_bits(dtype.dtype)
    return tirx.decl_buffer(count, dtype, name, scope=pool.ty.storage_scope, layout=None)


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


def _barrier_edits(reading: Reading, plan: Plan) -> Iterator[tuple[Path, Edit]]:
    barrier = tirx.Evaluate(tirx.op.tvm_storage_sync("shared"))
    # Only CUDA takes a "shared.dyn" barrier for what it is.
    for path in reading.outline.dynamic_barriers:
        yield path, lambda _: [barrier]
    for added in plan.barriers:
        assert isinstance(added.site, Site)
        if added.site.after:
            yield added.site.path, lambda stmt: [stmt, barrier]
        else:
            yield added.site.path, lambda stmt: [barrier, stmt]
