"""Builds a function's arguments, generating seeded values for those that the user omits."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .config import Scale
from .ir.parameters import scalars_of
from .ir.tree import is_buffer
from .simulate.arguments import evaluated, sizes_of
from .simulate.host.tensor_arguments import is_tensor_map, require_record
from .simulate.values import element

# Values are small, because integers are often indices and floats must be exact in any type.
DISTINCT_VALUES = 8


def seeded_arguments(func: Any, seed: int, given: Mapping[str, Any], scale: Scale) -> list[Any]:
    """Return an argument for each parameter, generating those that are not in ``given``.

    ``given`` maps names to scalars and arrays. Symbolic sizes are inferred from the arrays' shapes.
    """
    arrays = {
        p: _converted(p, given[p.name]) for p in func.params if is_buffer(p) and p.name in given
    }
    values = {var: _scalar(var, given, scale) for var in scalars_of(func)}
    known = {v: n for v, n in values.items() if v.name in given and isinstance(n, int)}
    values |= sizes_of(arrays, known) | arrays
    rng = np.random.default_rng(seed)
    sizes = {v: n for v, n in values.items() if not is_buffer(v) and not is_tensor_map(v)}
    return [values[p] if p in values else _array(p, sizes, rng, scale) for p in func.params]


def _converted(parameter: Any, array: Any) -> Any:
    """Convert an array to its parameter's type.

    numpy makes 64-bit arrays unless it is told otherwise, and saves narrow floats as raw bytes.
    """
    kind, array = element(str(parameter.ty.dtype.dtype)), np.asarray(array)
    is_raw_bytes = array.dtype.kind == "V" and not array.dtype.names
    if is_raw_bytes and array.dtype.itemsize == kind.dtype.itemsize:
        return array.view(kind.dtype)
    if kind.bits < 8:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(kind.dtype) if array.dtype.kind in "biuf" else None
    if converted is None or (kind.dtype.kind in "biu" and not np.array_equal(converted, array)):
        raise ValueError(f"the input {parameter.name!r} has values that {kind.dtype} cannot hold")
    return converted


def _scalar(var: Any, given: Mapping[str, Any], scale: Scale) -> Any:
    """Return the value that is given for a scalar, or a default, as a number of its type."""
    if is_tensor_map(var):
        return require_record(var.name, given.get(var.name))
    dtype = str(getattr(var.ty, "dtype", ""))
    if not dtype:
        raise ValueError(f"cannot make an input for {var.name!r}, a pointer with no shape")
    value = given.get(var.name, scale.size if "int" in dtype else 1.0)
    if isinstance(value, np.ndarray) and (value.size != 1 or value.dtype.kind not in "biuf"):
        raise ValueError(f"the input {var.name!r} must be one number")
    value = value.item() if isinstance(value, np.ndarray) else value
    if dtype == "bool":
        if value not in (0, 1):
            raise ValueError(f"{var.name!r} is a bool, so it must be 0 or 1, not {value}")
        return bool(value)
    if "int" in dtype and not isinstance(value, int):
        raise ValueError(f"{var.name!r} must be an integer, not {value}")
    if "int" in dtype and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise ValueError(f"{var.name!r} is {value}, which {dtype} cannot hold")
    return value


def _array(parameter: Any, sizes: dict[Any, int], rng: np.random.Generator, scale: Scale) -> Any:
    """Return a random array for a buffer. The lanes of a vector type are its last axis."""
    dtype = parameter.ty.dtype.dtype
    kind, shape = element(str(dtype)), [int(evaluated(e, sizes)) for e in parameter.ty.shape]
    if dtype.lanes > 1:
        shape.append(dtype.lanes)
    if not 0 <= min(shape, default=0) <= math.prod(shape) <= scale.max_elements and 0 not in shape:
        raise ValueError(
            f"{parameter.name!r} would have shape {tuple(shape)}, "
            f"but an input may have 0 to {scale.max_elements:,} elements"
        )
    if kind.bits < 8:
        return rng.integers(0, 256, -(-math.prod(shape) * kind.bits // 8), np.uint8)
    values = rng.integers(0, 2 if kind.dtype.kind == "b" else DISTINCT_VALUES, shape, np.int8)
    table = np.arange(DISTINCT_VALUES, dtype=float)
    if kind.dtype.kind not in "iub":
        table = table / 4 - 1
    return np.asarray(table.astype(kind.dtype)[values])
