"""Binds the caller's arrays and numbers to a function's parameters and symbolic sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, tirx

from ..ir.tree import find_all, is_buffer, substituted
from .expressions import bits_of
from .memory import Memory, Pointer
from .values import constant, element, element_of

ADDRESS = 256
"""Each array lies as a fresh allocation on a GPU would."""


def evaluated(expr: Any, sizes: dict[Any, int]) -> Any:
    """Return an extent, given the symbolic sizes in it."""
    known = {var: tirx.const(size, var.ty.dtype) for var, size in sizes.items()}
    return tvm.sym.Analyzer().simplify(substituted(expr, known))


def bind(parameters: Sequence[Any], arguments: Sequence[Any]) -> dict[Any, Any]:
    """Return a pointer or a value for each parameter and size. Arrays are copied."""
    if len(arguments) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise ValueError(f"expected {len(parameters)} arguments ({names}), not {len(arguments)}")
    bound: dict[Any, Any] = {}
    sizes: dict[Any, int] = {}
    equations: list[tuple[Any, int, str]] = []
    for parameter, argument in zip(parameters, arguments, strict=True):
        if is_buffer(parameter):
            array = _checked(parameter, argument)
            bound[parameter] = _pointer(parameter, array)
            equations += _equations(parameter, array)
        elif isinstance(parameter.ty, ir.PointerType):
            bound[parameter] = _pointer(parameter, np.asarray(argument))
        elif not np.isscalar(argument):
            raise TypeError(f"argument {parameter.name!r} must be a number")
        else:
            bound[parameter] = constant(argument, element_of(parameter).dtype)
            if bound[parameter].data.dtype.kind in "iu":
                sizes[parameter] = bound[parameter].data.item()
    _solve(equations, sizes)
    return {var: constant(size, element_of(var).dtype) for var, size in sizes.items()} | bound


def sizes_of(arrays: Mapping[Any, Any], known: Mapping[Any, int]) -> dict[Any, int]:
    """Return the symbolic sizes that are known or follow from some parameters' arrays."""
    sizes, equations = {**known}, [e for pair in arrays.items() for e in _equations(*pair)]
    _solve(equations, sizes)
    return sizes


def _checked(parameter: Any, argument: Any) -> Any:
    array = argument.numpy() if isinstance(argument, tvm.runtime.Tensor) else argument
    dtype = parameter.ty.dtype.dtype
    kind = element(str(dtype))
    if not isinstance(array, np.ndarray) or (kind.bits >= 8 and array.dtype != kind.dtype):
        given = getattr(array, "dtype", type(array).__name__)
        raise TypeError(f"argument {parameter.name!r} must be an array of {dtype}, not {given}")
    return array


def _pointer(parameter: Any, array: Any) -> Pointer:
    memory = Memory(array.nbytes, ADDRESS)
    memory.data[: array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    memory.taint[:], memory.is_argument = 0, True
    bits = bits_of(parameter) if is_buffer(parameter) else 8
    return Pointer.to(memory, str(parameter.name), bits)


def _equations(parameter: Any, array: Any) -> list[tuple[Any, int, str]]:
    """Return each expression of the parameter's type, its value, and what to say if they differ."""
    kind, dtype = parameter.ty, parameter.ty.dtype.dtype
    if dtype.bits < 8 and str(dtype) != "bool":  # numpy has no such arrays, so they come packed
        return []
    wanted = [*kind.shape, *([tirx.const(dtype.lanes)] if dtype.lanes > 1 else [])]
    extents = ", ".join(extent.script().splitlines()[-1] for extent in wanted)
    complaint = f"argument {parameter.name!r} must have shape ({extents}), not {array.shape}"
    if len(wanted) != array.ndim:
        raise ValueError(complaint)
    shape = array.shape[: len(kind.shape)]
    strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(kind.strides))]
    exprs = [*wanted, *kind.strides, kind.elem_offset]
    pairs = zip(exprs, [*array.shape, *strides, 0], strict=True)
    return [(expr, value, complaint) for expr, value in pairs]


def _solve(equations: list[tuple[Any, int, str]], sizes: dict[Any, int]) -> None:
    """Find each size from an extent that is linear in it, the plainest extents first."""
    for expr, value, complaint in sorted(equations, key=lambda e: not isinstance(e[0], ir.Var)):
        for var in [var for var in find_all(expr, ir.Var) if var not in sizes][:1]:
            at_zero, at_one = (evaluated(expr, sizes | {var: point}) for point in (0, 1))
            if isinstance(at_zero, tirx.IntImm) and at_one.value != at_zero.value:
                sizes[var] = (value - at_zero.value) // (at_one.value - at_zero.value)
        solved = expr if isinstance(expr, tirx.IntImm) else evaluated(expr, sizes)
        if getattr(solved, "value", None) != value:
            raise ValueError(complaint)
