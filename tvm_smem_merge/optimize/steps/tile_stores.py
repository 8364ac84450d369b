"""Writes out TVM's ``mma_store`` of a 16x16 tile as the loop that it stands for."""

from collections.abc import Callable
from functools import partial

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ...ir import effects, pointers, tree
from ...ir.vectors import run_of
from ..analyzed import AnalyzedKernel

_STORE, _FILL = "tirx.mma_store_legacy", "tirx.mma_fill_legacy"
_SHARE, _WARP = 8, 32
"""The elements of a tile that each thread holds, and the threads that hold a tile."""
_Test = Callable[[Buffer], bool]


def with_tile_stores_as_loops(kernel: AnalyzedKernel, is_wanted: _Test) -> AnalyzedKernel:
    """Return the kernel with ordinary stores to some buffers in place of those calls.

    No path changes, unless one of them is shared.
    """
    if not _calls(kernel.stmt, _STORE):
        return kernel
    bindings = filter(tree.is_kernel, tree.find_all(kernel.stmt, tirx.AttrStmt))
    lanes = [var for tag, var in map(tree.thread_axis, bindings) if tag == "threadIdx.x"]
    if len(lanes) != 1:
        return kernel
    as_loop = partial(_as_loop, kernel, is_wanted, lanes[0])
    return kernel.changed_to(tree.mapped(kernel.stmt, (tirx.Evaluate, as_loop)))


def _as_loop(kernel: AnalyzedKernel, is_wanted: _Test, lane: Expr, stmt: tirx.Evaluate) -> Stmt:
    """Return the loop that CUDA's code generator would emit, or the call if that is not known."""
    if not isinstance(call := stmt.value, ir.Call) or effects.name_of(call) != _STORE:
        return stmt
    _, _, destination, source, first, stride = call.args
    tensor, start = _element_at(destination)
    held, offset = _element_at(source)
    if tensor is None or held is None or not is_wanted(tensor):
        return stmt
    if not tree.is_constant(offset, 0) or held.ty.dtype.dtype != tensor.ty.dtype.dtype:
        return stmt
    element, dtype = Var("element", lane.ty), lane.ty.dtype
    if tree.is_local(held):
        value: Expr = tirx.BufferLoad(held, [first + element])
    elif _has_whole_tiles(kernel, held, first):
        # LowerWarpMemory can only tell that a thread reads its own share if it reads all of it.
        # And it looks through no binding.
        first = kernel.affine.for_emission(first).expr()
        share = run_of(tree.cast(first, dtype) + lane * _SHARE, _SHARE)
        value = tirx.Shuffle([tirx.BufferLoad(held, [share])], [element])
    else:
        return stmt
    row, column = element // 2 % 2 * 8 + lane // 4, element // 4 * 8 + lane % 4 * 2 + element % 2
    store = tirx.BufferStore(tensor, value, [start + row * stride + column], stmt.span)
    if tree.is_shared(tensor) and isinstance(value, tirx.Shuffle):
        # TVM takes only a constant lane of a vector, and no later step unrolls this loop.
        numbers = (tirx.const(number, str(dtype)) for number in range(_SHARE))
        return tree.sequence([tree.substituted(store, {element: n}) for n in numbers])
    count = tirx.const(_SHARE, dtype)
    return tirx.For(element, tree.zero(dtype), count, tirx.ForKind.SERIAL, store)


def _element_at(expr: Expr) -> tuple[Buffer | None, Expr]:
    """Return the buffer that a pointer points into, if that is known, and the element's index."""
    pointer = pointers.resolve(expr, tree.is_buffer)
    if not pointer or not tree.is_buffer(pointer.base) or pointer.element_index is None:
        return None, tree.ZERO
    return pointer.base, pointer.element_index


def _has_whole_tiles(kernel: AnalyzedKernel, buffer: Buffer, first: Expr) -> bool:
    """Return whether a warp's buffer gives each thread 8 neighbouring elements of a tile.

    LowerWarpMemory takes that number from the calls that fill the buffer.
    """
    fills = (call for call in _calls(kernel.stmt, _FILL) if buffer in tree.find_all(call, Var))
    return (
        {call.args[0].value for call in fills} == {_SHARE}
        and tree.is_constant(kernel.outline.extents["threadIdx.x"], _WARP)
        and kernel.ranges.alignment(first) % (_SHARE * _WARP) == 0
        and all(term.identity.exact for term in kernel.affine.for_emission(first).terms)
    )


def _calls(stmt: Stmt, name: str) -> list[ir.Call]:
    return [call for call in tree.find_all(stmt, ir.Call) if effects.name_of(call) == name]
