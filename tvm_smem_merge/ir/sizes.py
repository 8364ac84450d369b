"""Sizes of buffers, in terms that are known before the kernel is launched."""

from __future__ import annotations

from functools import cache, reduce
from operator import mul
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from .tree import Expr, Stmt, Var, found, is_shared

# TVM's CUDA code holds int4 and int1 packed in words.
_PACKED_WORD_BITS = 32
_MORE_THAN_ANY_GPU_HAS = 1 << 20


@cache
def element_bits(dtype: Any) -> int:
    """Return the room that one element takes. Narrow floats are stored a byte each."""
    packed = dtype.bits < 8 and str(dtype).startswith(("int", "uint"))
    return (dtype.bits if packed else max(dtype.bits, 8)) * dtype.lanes


@cache
def natural_alignment(dtype: Any) -> int:
    bits = element_bits(dtype)
    if bits < 8 * dtype.lanes:
        bits = max(bits, _PACKED_WORD_BITS)
    return 1 << (bits // 8 - 1).bit_length()


def size_in_bytes(buffer: Var, kernel: Stmt, pads_triples: bool = False) -> int | Expr:
    dtype = buffer.ty.dtype.dtype
    if pads_triples and dtype.lanes == 3:
        dtype = dtype.with_lanes(4)
    bits, count = element_bits(dtype), element_count(buffer, kernel)
    if not isinstance(count, int):
        count = tirx.Cast("int32", count) if count.ty.dtype != "int32" else count
    if bits >= 8 * dtype.lanes:
        return count * (bits // 8)
    return (count * bits + _PACKED_WORD_BITS - 1) // _PACKED_WORD_BITS * (_PACKED_WORD_BITS // 8)


def constant_if_bounded(size: int | Expr) -> int | Expr:
    """A size such as ``min(n, 64)`` can be static after all."""
    most = size if isinstance(size, int) else tvm.sym.Analyzer().const_int_bound(size).max_value
    return most if most <= _MORE_THAN_ANY_GPU_HAS else size


def is_symbolic(buffer: Var) -> bool:
    return not all(isinstance(extent, tirx.IntImm) for extent in buffer.ty.shape)


def declared_bytes(body: Stmt) -> int | Expr:
    """Return the sum of all shared allocations in ``body``."""
    buffers = (allocation.buffer for allocation in found(body, tirx.AllocBuffer))
    return sum(size_in_bytes(buffer, body) for buffer in buffers if is_shared(buffer))


def element_count(buffer: Var, kernel: Stmt) -> int | Expr:
    """Return the most elements that the buffer has, free of the kernel's own variables."""
    shape = list(buffer.ty.shape)
    if not is_symbolic(buffer):
        return max(0, reduce(mul, (extent.value for extent in shape), 1))
    count = _upper_bound(reduce(mul, shape), kernel)
    if count is None:
        raise ValueError(
            f"the size of shared buffer {buffer.name!r} is not known when its kernel is launched"
        )
    count = _at_least_zero(count)
    return count.value if isinstance(count, tirx.IntImm) else count


def _at_least_zero(count: Expr) -> Expr:
    """TVM trims a buffer to the extent of its loop, which is negative if the loop does not run."""
    return tvm.sym.Analyzer().simplify(tirx.max(count, 0))


def _upper_bound(expr: Expr, kernel: Stmt) -> Expr | None:
    values: dict[Var, Expr] = {}
    ranges: dict[Var, tuple[Expr, Expr]] = {}

    def note_thread(attr: Stmt) -> None:
        if attr.attr_key == "thread_extent":
            ranges[thread_variable(attr)] = tirx.const(0, attr.value.ty.dtype), attr.value

    tvm_ffi.structural_walk(
        kernel,
        [
            (tirx.Bind, lambda bind: values.__setitem__(bind.var, bind.value)),
            (tirx.For, lambda loop: ranges.__setitem__(loop.loop_var, (loop.min, loop.extent))),
            (tirx.AttrStmt, note_thread),
        ],
    )

    def inlined(value: Expr) -> Expr:
        return tvm_ffi.structural_map(
            value, (ir.Var, lambda var: inlined(values[var]) if var in values else var)
        )

    analyzer = tvm.sym.Analyzer()
    expr = inlined(expr)
    # The walk lists inner loops first, and their ranges may depend on outer ones.
    for var, (first, extent) in ranges.items():
        if var in set(found(expr, ir.Var)):
            interval = tvm.sym.IntervalSet(inlined(first), inlined(first + extent - 1))
            expr = analyzer.int_set(expr, {var: interval}).max_value
    unbounded = any(var.name in ("pos_inf", "neg_inf") for var in found(expr, ir.Var))
    return None if unbounded or found(expr, ir.TensorLoad) else analyzer.simplify(expr)


def thread_variable(attr: Stmt) -> Var:
    return attr.node.var if isinstance(attr.node, tirx.IterVar) else attr.node


def thread_tag(attr: Stmt) -> str:
    return attr.node.thread_tag if isinstance(attr.node, tirx.IterVar) else attr.node.name
