"""Takes vector expressions apart into their lanes."""

from collections.abc import Callable
from functools import partial

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.ir.prim.expr import BinaryOpExpr, CmpExpr

from .effects import name_of


def lane(expr: Expr, which: Expr) -> Expr | None:
    """Return one lane of ``expr``, or None if it cannot be written as a scalar expression."""

    def of_lanes(make: Callable[..., Expr], *operands: Expr) -> Expr | None:
        scalars = [lane(each, which) for each in operands]
        return None if any(each is None for each in scalars) else make(*scalars)

    match expr:
        case _ if expr.ty.dtype.lanes == 1:
            return expr
        case BinaryOpExpr() | CmpExpr() | tirx.And() | tirx.Or():
            return of_lanes(type(expr), expr.a, expr.b)
        case tirx.Ramp():
            return expr.base + expr.stride * which
        case tirx.Broadcast():
            return expr.value
        case tirx.Cast():
            return of_lanes(partial(tirx.Cast, expr.ty.dtype.with_lanes(1)), expr.value)
        case ir.TensorLoad(source=buffer) if buffer.ty.dtype.dtype.lanes == 1:
            return of_lanes(lambda index: tirx.BufferLoad(buffer, [index]), expr.indices[0])
        case ir.Call() if name_of(expr) == "prim.if_then_else":
            return of_lanes(tirx.if_then_else, *expr.args)
    return None
