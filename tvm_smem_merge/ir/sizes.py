"""Sizes of buffers, in terms that are known before the kernel is launched."""

import math

import tvm
from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ..devices import Backend
from .bindings import inliner
from .dtypes import PACKED_WORD_BITS, element_bits, stored_type, whole_bytes
from .tree import find_all, is_shared, thread_axis

_MORE_THAN_ANY_GPU_HAS = 1 << 20
# Alignment adds at most this many bytes to the pool for each buffer.
MOST_PADDING = 1024


def size_in_bytes(buffer: Buffer, kernel: Stmt, backend: Backend | None = None) -> int | Expr:
    """Return an upper bound on the bytes that a buffer of the kernel takes.

    Without a ``backend``, its elements are as large as in TVM's own reckoning.
    """
    dtype = stored_type(buffer.ty.dtype.dtype, backend) if backend else buffer.ty.dtype.dtype
    bits, count = element_bits(dtype), element_count(buffer, kernel)
    if not isinstance(count, int):
        count = tirx.Cast("int32", count) if count.ty.dtype != "int32" else count
    if bits >= 8 * dtype.lanes:
        return count * (bits // 8)
    return (count * bits + PACKED_WORD_BITS - 1) // PACKED_WORD_BITS * (PACKED_WORD_BITS // 8)


def constant_if_bounded(size: int | Expr) -> int | Expr:
    """Replace a symbolic size such as ``min(n, 64)`` with its upper bound, if that is small.

    The buffer can then be static.
    """
    bound = size if isinstance(size, int) else tvm.sym.Analyzer().const_int_bound(size).max_value
    return bound if bound <= _MORE_THAN_ANY_GPU_HAS else size


def element_bytes(buffer: Buffer) -> int:
    """Return the bytes in one element of a buffer, or 0 if its elements do not fill whole bytes."""
    return whole_bytes(buffer.ty.dtype.dtype)


def is_symbolic(buffer: Buffer) -> bool:
    return not all(isinstance(extent, tirx.IntImm) for extent in list(buffer.ty.shape))


def declared_bytes(body: Stmt, backend: Backend | None = None) -> int | Expr:
    """Return the sum of all shared allocations in ``body``."""
    buffers = (allocation.buffer for allocation in find_all(body, tirx.AllocBuffer))
    return sum(size_in_bytes(buffer, body, backend) for buffer in buffers if is_shared(buffer))


def element_count(buffer: Buffer, kernel: Stmt) -> int | Expr:
    """Return an upper bound on a buffer's elements that uses no variable defined in the kernel."""
    shape = list(buffer.ty.shape)
    constants = [extent.value for extent in shape if isinstance(extent, tirx.IntImm)]
    if len(constants) == len(shape):
        return max(0, math.prod(constants))
    count = _upper_bound(math.prod(shape[1:], start=shape[0]), kernel)
    if count is None:
        size = f"the size of shared buffer {buffer.name!r}"
        raise ValueError(f"{size} is not known when its kernel is launched")
    count = _at_least_zero(count)
    return count.value if isinstance(count, tirx.IntImm) else count


def _at_least_zero(count: Expr) -> Expr:
    """Clamp a count at zero.

    TVM trims a buffer to the extent of its loop, which may be negative if the loop does not run.
    """
    return tvm.sym.Analyzer().simplify(tirx.max(count, 0))


def _upper_bound(expr: Expr, kernel: Stmt) -> Expr | None:
    """Return the maximum of ``expr`` over the kernel's loops and threads, or None if unknown."""
    values = {bind.var: bind.value for bind in find_all(kernel, tirx.Bind)}
    ranges = {loop.loop_var: (loop.min, loop.extent) for loop in find_all(kernel, tirx.For)}
    for attr in find_all(kernel, tirx.AttrStmt):
        if attr.attr_key == "thread_extent":
            ranges[thread_axis(attr)[1]] = tirx.const(0, attr.value.ty.dtype), attr.value
    inlined, analyzer = inliner(values.get), tvm.sym.Analyzer()
    expr = inlined(expr)
    # Inner loops come first, and their ranges may depend on outer ones.
    for var, (first, extent) in ranges.items():
        if var in set(find_all(expr, Var)):
            interval = tvm.sym.IntervalSet(inlined(first), inlined(first + extent - 1))
            expr = analyzer.int_set(expr, {var: interval}).max_value
    unbounded = any(
        var.name in ("pos_inf", "neg_inf") or var in values for var in find_all(expr, Var)
    )
    return None if unbounded or find_all(expr, ir.TensorLoad) else analyzer.simplify(expr)
