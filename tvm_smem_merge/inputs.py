"""Arguments for a function: those that are given, and seeded ones for the rest."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .config import Scale
from .ir.parameters import scalars_of
from .ir.tree import is_buffer
from .simulate.arguments import evaluated, sizes_of
from .simulate.values import element

# Small, as integers are often indices, and exact in any float type.
VALUES = 8


def seeded_arguments(func: Any, seed: int, given: Mapping[str, Any], scale: Scale) -> list[Any]:
    """``given`` has scalars and arrays by name. Symbolic sizes follow from the arrays' shapes."""
    arrays = {
        p: _converted(p, given[p.name]) for p in func.params if is_buffer(p) and p.name in given
    }
    values = {var: _scalar(var, given, scale) for var in scalars_of(func)}
    known = {v: n for v, n in values.items() if v.name in given and isinstance(n, int)}
    values |= sizes_of(arrays, known) | arrays
    rng = np.random.default_rng(seed)
    sizes = {var: value for var, value in values.items() if not is_buffer(var)}
    return [values[p] if p in values else _array(p, sizes, rng, scale) for p in func.params]


def _converted(parameter: Any, array: Any) -> Any:
    """numpy makes 64-bit arrays unless it is told otherwise, and stores narrow floats as bytes."""
    kind, array = element(str(parameter.ty.dtype.dtype)), np.asarray(array)
    if (
        array.dtype.kind == "V"
        and array.dtype.itemsize == kind.dtype.itemsize
        and not array.dtype.names
    ):
        return array.view(kind.dtype)
    if kind.bits < 8:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(kind.dtype) if array.dtype.kind in "biuf" else None
    if converted is None or (kind.dtype.kind in "biu" and not np.array_equal(converted, array)):
        raise ValueError(f"the input {parameter.name!r} has values that are no {kind.dtype}")
    return converted


def _scalar(var: Any, given: Mapping[str, Any], scale: Scale) -> Any:
    dtype = str(getattr(var.ty, "dtype", ""))
    if not dtype:
        raise ValueError(f"cannot make an input for {var.name!r}, a pointer with no shape")
    value = given.get(var.name, scale.size if "int" in dtype else 1.0)
    if isinstance(value, np.ndarray) and (value.size != 1 or value.dtype.kind not in "biuf"):
        raise ValueError(f"the input {var.name!r} must be one number")
    value = value.item() if isinstance(value, np.ndarray) else value
    if "int" in dtype and not isinstance(value, int):
        raise ValueError(f"{var.name!r} must be an integer, not {value}")
    if "int" in dtype and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise ValueError(f"{var.name!r} is {value}, which is no {dtype}")
    return value


def _array(parameter: Any, sizes: dict[Any, int], rng: np.random.Generator, scale: Scale) -> Any:
    dtype = parameter.ty.dtype.dtype
    kind, shape = element(str(dtype)), [int(evaluated(e, sizes)) for e in parameter.ty.shape]
    shape += [dtype.lanes] * (dtype.lanes > 1)
    if not 0 <= min(shape, default=0) <= math.prod(shape) <= scale.max_elements and 0 not in shape:
        raise ValueError(
            f"{parameter.name!r} would have shape {tuple(shape)}, "
            f"but an input may have 0 to {scale.max_elements:,} elements"
        )
    if kind.bits < 8:
        return rng.integers(0, 256, -(-math.prod(shape) * kind.bits // 8), np.uint8)
    values = rng.integers(0, 2 if kind.dtype.kind == "b" else VALUES, shape, np.int8)
    table = np.arange(VALUES) if kind.dtype.kind in "iub" else np.arange(VALUES) / 4 - 1
    return np.asarray(table.astype(kind.dtype)[values])
