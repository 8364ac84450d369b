"""Seeded arguments for a function."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from tvm.ir import Var

from .config import Scale
from .errors import nearest
from .ir.tree import found, is_buffer
from .simulate.arguments import evaluated
from .simulate.values import element

# Small, as integers are often indices, and exact in any float type.
VALUES = 8


def scalars_of(func: Any) -> list[Var]:
    """Return a function's scalar parameters and symbolic sizes."""
    extents = [extent for p in func.params if is_buffer(p) for extent in p.ty.shape]
    scalars = [p for p in func.params if not is_buffer(p)]
    return scalars + [var for extent in extents for var in found(extent, Var)]


def require_known(given: Iterable[str], funcs: Iterable[Any]) -> None:
    """Refuse a name that none of the functions has."""
    names = [var.name for func in funcs for var in scalars_of(func)]
    for name in given:
        if name not in names:
            hint = f" Did you mean {nearest(name, names)!r}?" if names else ""
            raise ValueError(f"--set names {name!r}, which is no scalar parameter or size.{hint}")


def seeded_arguments(func: Any, seed: int, given: Mapping[str, float], scale: Scale) -> list[Any]:
    """``given`` has scalars by name."""
    values = {var: _scalar(var, given, scale) for var in scalars_of(func)}
    rng = np.random.default_rng(seed)
    return [_array(p, values, rng, scale) if is_buffer(p) else values[p] for p in func.params]


def _scalar(var: Any, given: Mapping[str, float], scale: Scale) -> Any:
    dtype = str(getattr(var.ty, "dtype", ""))
    if not dtype:
        raise ValueError(f"cannot make an input for {var.name!r}, a pointer with no shape")
    value = given.get(var.name, scale.size if "int" in dtype else 1.0)
    if "int" in dtype and not isinstance(value, int):
        raise ValueError(f"{var.name!r} must be an integer, not {value}")
    return value


def _array(parameter: Any, sizes: dict[Any, int], rng: np.random.Generator, scale: Scale) -> Any:
    dtype = parameter.ty.dtype.dtype
    kind, shape = element(str(dtype)), [int(evaluated(e, sizes)) for e in parameter.ty.shape]
    shape += [dtype.lanes] * (dtype.lanes > 1)
    if not 0 <= min(shape, default=0) <= math.prod(shape) <= scale.most_elements and 0 not in shape:
        raise ValueError(
            f"{parameter.name!r} would have shape {tuple(shape)}, "
            f"but an input may have 0 to {scale.most_elements:,} elements"
        )
    if kind.bits < 8:
        return rng.integers(0, 256, -(-math.prod(shape) * kind.bits // 8), np.uint8)
    values = rng.integers(0, 2 if kind.dtype.kind == "b" else VALUES, shape, np.int8)
    table = np.arange(VALUES) if kind.dtype.kind in "iub" else np.arange(VALUES) / 4 - 1
    return np.asarray(table.astype(kind.dtype)[values])
