"""Takes vector expressions apart into their lanes."""

from __future__ import annotations

from tvm import ir, tirx

from ..analysis.indices import BINARY
from .effects import name_of
from .tree import Expr


def lane(expr: Expr, which: Expr) -> Expr | None:
    """Return one lane of ``expr``, or None if it cannot be written as a scalar expression."""
    try:
        return _lane(expr, which)
    except _Whole:
        return None


class _Whole(Exception):
    """The vector has no expression for each lane."""


def _lane(expr: Expr, which: Expr) -> Expr:
    dtype = expr.ty.dtype
    if dtype.lanes == 1:
        return expr
    if type(expr) in BINARY:
        return type(expr)(_lane(expr.a, which), _lane(expr.b, which))
    match expr:
        case tirx.Ramp():
            return expr.base + expr.stride * which
        case tirx.Broadcast():
            return expr.value
        case tirx.Cast():
            return tirx.Cast(dtype.with_lanes(1), _lane(expr.value, which))
        case ir.TensorLoad() if expr.source.ty.dtype.dtype.lanes == 1:
            return tirx.BufferLoad(expr.source, [_lane(expr.indices[0], which)])
        case ir.Call() if name_of(expr) == "prim.if_then_else":
            return tirx.if_then_else(*(_lane(arg, which) for arg in expr.args))
    raise _Whole
