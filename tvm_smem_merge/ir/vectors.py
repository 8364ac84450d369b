"""Takes vector expressions apart into their lanes."""

from collections.abc import Callable
from functools import partial

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.ir.prim.expr import BinaryOpExpr, CmpExpr

from . import tree
from .effects import name_of
from .opaque import opaque, wrapped_value


def lane(expr: Expr, first: Expr, count: int = 1) -> Expr | None:
    """Return ``count`` lanes of ``expr`` from ``first`` on, or None if it cannot be taken apart."""

    def of_lanes(make: Callable[..., Expr], *operands: Expr) -> Expr | None:
        parts = [lane(operand, first, count) for operand in operands]
        return None if any(part is None for part in parts) else make(*parts)

    match expr:
        case _ if expr.ty.dtype.lanes == 1:
            return expr
        case BinaryOpExpr() | CmpExpr() | tirx.And() | tirx.Or():
            return of_lanes(type(expr), expr.a, expr.b)
        case tirx.Ramp():
            start = expr.base + expr.stride * tree.cast(first, expr.stride.ty.dtype)
            return tirx.Ramp(start, expr.stride, count) if count > 1 else start
        case tirx.Broadcast():
            return tree.broadcast(expr.value, count)
        case tirx.Cast():
            return of_lanes(partial(tirx.Cast, expr.ty.dtype.with_lanes(count)), expr.value)
        case ir.TensorLoad(source=buffer) if buffer.ty.dtype.dtype.lanes == 1:
            return of_lanes(lambda index: tirx.BufferLoad(buffer, [index]), expr.indices[0])
        case ir.Call() if name_of(expr) == "prim.if_then_else":
            return of_lanes(tirx.if_then_else, *expr.args)
        case ir.Call() if (value := wrapped_value(expr)) is not None:
            return of_lanes(opaque, value)
    return None


def first_index(index: Expr) -> Expr:
    """Return the first lane of a contiguous vector index, and any other index unchanged."""
    if isinstance(index, tirx.Ramp) and tree.is_constant(index.stride, 1):
        return index.base
    return index


def is_contiguous(index: Expr) -> bool:
    """Return whether an index is a scalar, or a vector of consecutive elements."""
    return first_index(index).ty.dtype.lanes == 1


def run_of(first: Expr, count: int) -> Expr:
    """Return the index of ``count`` consecutive elements."""
    return tirx.Ramp(first, tirx.const(1, first.ty.dtype), count) if count > 1 else first
