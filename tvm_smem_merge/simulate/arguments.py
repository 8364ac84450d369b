"""Binds the caller's arrays and numbers to a function's parameters and symbolic sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, tirx

from ..ir.tree import find_all, is_buffer, substituted
from .expressions import bits_of
from .host.tensor_arguments import decoded, is_tensor_map, require_record, tensor_of
from .memory import Memory, Pointer
from .values import constant, element, element_of

ADDRESS = 256
"""The low bits of every array's simulated address. It is aligned as a GPU's allocations are."""
# Arrays lie so far apart that an address tells which one it is in.
_SPACING = 1 << 40


def evaluated(expr: Any, sizes: dict[Any, int]) -> Any:
    """Substitute the known sizes into an expression, and simplify it."""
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
    for number, (parameter, argument) in enumerate(zip(parameters, arguments, strict=True), 1):
        address = number * _SPACING + ADDRESS
        if is_buffer(parameter):
            array = _checked(parameter, argument)
            bound[parameter] = _pointer(parameter, array, address)
            equations += _equations(parameter, array)
        elif is_tensor_map(parameter):
            record = require_record(parameter.name, argument)
            bound[parameter] = decoded(record, _pointer(parameter, tensor_of(record), address))
        elif isinstance(parameter.ty, ir.PointerType):
            bound[parameter] = _pointer(parameter, np.asarray(argument), address)
        elif not np.isscalar(argument):
            raise TypeError(f"argument {parameter.name!r} must be a number")
        else:
            bound[parameter] = constant(argument, element_of(parameter).dtype)
            if bound[parameter].data.dtype.kind in "iu":
                sizes[parameter] = bound[parameter].data.item()
    _solve(equations, sizes)
    return {var: constant(size, element_of(var).dtype) for var, size in sizes.items()} | bound


def sizes_of(arrays: Mapping[Any, Any], known: Mapping[Any, int]) -> dict[Any, int]:
    """Return the ``known`` symbolic sizes, and those that follow from the shapes of ``arrays``."""
    sizes = dict(known)
    equations = []
    for parameter, array in arrays.items():
        equations += _equations(parameter, array)
    _solve(equations, sizes)
    return sizes


def _checked(parameter: Any, argument: Any) -> Any:
    """Return an argument as a numpy array, or raise TypeError if it has the wrong type."""
    array = argument.numpy() if isinstance(argument, tvm.runtime.Tensor) else argument
    dtype = parameter.ty.dtype.dtype
    kind = element(str(dtype))
    if not isinstance(array, np.ndarray) or (kind.bits >= 8 and array.dtype != kind.dtype):
        given = getattr(array, "dtype", type(array).__name__)
        raise TypeError(f"argument {parameter.name!r} must be an array of {dtype}, not {given}")
    return array


def _pointer(parameter: Any, array: Any, address: int) -> Pointer:
    """Copy an array into simulated global memory, and return a pointer to it."""
    memory = Memory("global", array.nbytes, address)
    memory.data[: array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    memory.taint[:], memory.is_argument = 0, True
    bits = bits_of(parameter) if is_buffer(parameter) else 8
    return Pointer.to(memory, str(parameter.name), bits)


def _equations(parameter: Any, array: Any) -> list[tuple[Any, int, str]]:
    """Return the equations between a buffer parameter's type and the array given for it.

    Each has an extent, stride or offset, the value that it must have, and the error message to use
    if it does not.
    """
    buffer_type, dtype = parameter.ty, parameter.ty.dtype.dtype
    if dtype.bits < 8 and str(dtype) != "bool":  # numpy has no such arrays, so they come packed
        return []
    wanted = list(buffer_type.shape)
    if dtype.lanes > 1:  # a vector's lanes are the array's last axis
        wanted.append(tirx.const(dtype.lanes))
    extents = ", ".join(extent.script().splitlines()[-1] for extent in wanted)
    message = f"argument {parameter.name!r} must have shape ({extents}), not {array.shape}"
    if len(wanted) != array.ndim:
        raise ValueError(message)
    shape = array.shape[: len(buffer_type.shape)]
    strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(buffer_type.strides))]
    exprs = [*wanted, *buffer_type.strides, buffer_type.elem_offset]
    pairs = zip(exprs, [*array.shape, *strides, 0], strict=True)
    return [(expr, value, message) for expr, value in pairs]


def _solve(equations: list[tuple[Any, int, str]], sizes: dict[Any, int]) -> None:
    """Add to ``sizes`` the variables that the equations determine, and check every equation.

    Expressions are assumed to be linear in the unknown. Bare variables are solved first.
    """
    for expr, value, message in sorted(equations, key=lambda e: not isinstance(e[0], ir.Var)):
        unknowns = [var for var in find_all(expr, ir.Var) if var not in sizes]
        if unknowns:
            var = unknowns[0]
            at_zero, at_one = (evaluated(expr, sizes | {var: point}) for point in (0, 1))
            if isinstance(at_zero, tirx.IntImm) and at_one.value != at_zero.value:
                sizes[var] = (value - at_zero.value) // (at_one.value - at_zero.value)
        solved = expr if isinstance(expr, tirx.IntImm) else evaluated(expr, sizes)
        if getattr(solved, "value", None) != value:
            raise ValueError(message)
