"""Formats and evaluates symbolic sizes, in the user's variable names and without TVM's casts."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

import tvm
from tvm import ir, tirx

from ..ir.tree import find_all, substituted
from .records import Bytes

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def at_sizes(size: int | ir.Expr, sizes: Mapping[str, int]) -> int | ir.Expr:
    """Substitute values for a size's variables, by name. Return an int if no variable is left."""
    if isinstance(size, int) or not sizes:
        return size
    variables = (var for var in find_all(size, ir.Var) if var.name in sizes)
    known = {var: tirx.const(sizes[var.name], var.ty.dtype) for var in variables}
    value = tvm.sym.Analyzer().simplify(substituted(size, known))
    return getattr(value, "value", value) if isinstance(value, tirx.IntImm) else value


def readable(size: int | ir.Expr) -> Bytes:
    """Return a size as an int or as text, simplified assuming that no variable is negative."""
    if isinstance(size, int):
        return size
    analyzer = tvm.sym.Analyzer()
    for var in set(find_all(size, ir.Var)):
        if str(var.ty.dtype) in ("int32", "int64"):
            analyzer.bind(var, ir.Range(*(tirx.const(n, var.ty.dtype) for n in (0, (1 << 31) - 1))))
    if isinstance(size := analyzer.simplify(size), tirx.IntImm):
        return size.value
    # An expression printed alone comes after declarations of its variables.
    return ast.unparse(_parsed(size.script().splitlines()[-1].replace("T.", "")))


def value_at(size: Bytes, value_of: Callable[[str], int]) -> int | None:
    """Evaluate a size from a report, or return None if that is not possible.

    ``value_of`` gives the value of a variable, by name.
    """

    def evaluated(node: ast.AST) -> int:
        match node:
            case ast.Constant(value=int() as number):
                return number
            case ast.Name():
                return value_of(node.id)
            case ast.UnaryOp(op=ast.USub()):
                return -evaluated(node.operand)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](evaluated(node.left), evaluated(node.right))
            case ast.Call(func=ast.Name(id="min" | "max" as name)):
                return (min if name == "min" else max)(map(evaluated, node.args))
        raise ValueError(node)

    try:
        return evaluated(_parsed(str(size)))
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError):
        return None


class _WithoutCasts(ast.NodeTransformer):
    def visit_Call(self, call: ast.Call) -> Any:
        self.generic_visit(call)
        name = getattr(call.func, "id", "")
        is_cast = name in ("Cast", "int32", "int64", "uint32", "uint64") and call.args
        return call.args[-1] if is_cast else call


def _parsed(text: str) -> ast.AST:
    return _WithoutCasts().visit(ast.parse(text, mode="eval").body)
