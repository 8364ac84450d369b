"""Hides an expression from TVM's simplifier, as a local or a binding of a load does.

The simplifier assumes that integers never wrap, looks through casts and reassociates floats. It
cannot see into a local, so writing a local's value in its place can change what a kernel computes:

    h = T.Cast("uint32", tx) * 2654435761
    h >> 24                                  right
    T.Cast("uint32", tx) * 2654435761 >> 24  simplified as if the product did not wrap
    opaque(T.Cast(...) * 2654435761) >> 24   right, as the two parts are simplified separately

Our own analyses look through the wrapper, and it costs no instruction.
"""

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from . import tree
from .effects import OPAQUE, THREAD_INVARIANT, is_opaque, name_of

# C promotes narrower integers to int, and truncates them only on assignment. So an expression of
# such a type may not equal the variable that holds it.
_WRAPPABLE = {"bool", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"}


def can_wrap(value: Expr) -> bool:
    """Return whether ``opaque(value)`` computes what a variable that holds the value would."""
    return str(value.ty.dtype.with_lanes(1)) in _WRAPPABLE


def opaque(value: Expr) -> Expr:
    """Return the value in a wrapper that TVM's simplifier does not look into."""
    return ir.Call("tirx.call_pure_extern", [ir.StringImm(OPAQUE), value], ret_ty=value.ty)


def wrapped_value(expr: Expr) -> Expr | None:
    """Return the value inside an opaque wrapper, or None if ``expr`` is not one."""
    if type(expr) is ir.Call and is_opaque(name_of(expr), expr.args):
        value: Expr = expr.args[1]
        return value
    return None


def with_bare_loads(expr: Expr) -> Expr:
    """Unwrap each load that is the whole value, or a whole arm of it, as it cannot cancel."""
    inner = expr
    while (value := wrapped_value(inner)) is not None:
        inner = value
    if isinstance(inner, ir.TensorLoad):
        return inner
    if isinstance(expr, tirx.Select):
        if_true, if_false = map(with_bare_loads, (expr.true_value, expr.false_value))
        return tirx.Select(expr.condition, if_true, if_false)
    if isinstance(expr, ir.Call) and name_of(expr) == "prim.if_then_else":
        condition, *arms = expr.args
        return ir.Call(expr.op, [condition, *map(with_bare_loads, arms)], ret_ty=expr.ty)
    return expr


def lower_wrappers(kernel: Stmt) -> Stmt:
    """Replace each wrapper with ``tvm_thread_invariant``, which back ends emit as its operand.

    In TVM only ThreadSync interprets that call, and it has already run. Our uniformity analysis
    interprets it too, so this must come after all analysis.
    """

    def lower(call: ir.Call) -> Expr:
        value = wrapped_value(call)
        if value is None:
            return call
        return ir.Call(THREAD_INVARIANT, [value], ret_ty=call.ty)

    return tree.mapped(kernel, (ir.Call, lower))
