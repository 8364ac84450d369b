"""Takes vector expressions apart into their lanes."""

from collections.abc import Callable
from functools import partial

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.ir.prim.expr import BinaryOpExpr, CmpExpr

from .effects import name_of


def lane(expr: Expr, which: Expr, count: int = 1) -> Expr | None:
    """Return ``count`` lanes of ``expr`` from one on, or None if they cannot be written apart."""

    def of_lanes(make: Callable[..., Expr], *operands: Expr) -> Expr | None:
        parts = [lane(each, which, count) for each in operands]
        return None if any(each is None for each in parts) else make(*parts)

    match expr:
        case _ if expr.ty.dtype.lanes == 1:
            return expr
        case BinaryOpExpr() | CmpExpr() | tirx.And() | tirx.Or():
            return of_lanes(type(expr), expr.a, expr.b)
        case tirx.Ramp():
            first = expr.base + expr.stride * which
            return tirx.Ramp(first, expr.stride, count) if count > 1 else first
        case tirx.Broadcast():
            return tirx.Broadcast(expr.value, count) if count > 1 else expr.value
        case tirx.Cast():
            return of_lanes(partial(tirx.Cast, expr.ty.dtype.with_lanes(count)), expr.value)
        case ir.TensorLoad(source=buffer) if buffer.ty.dtype.dtype.lanes == 1:
            return of_lanes(lambda index: tirx.BufferLoad(buffer, [index]), expr.indices[0])
        case ir.Call() if name_of(expr) == "prim.if_then_else":
            return of_lanes(tirx.if_then_else, *expr.args)
    return None
