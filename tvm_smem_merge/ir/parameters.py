"""Finds a function's scalar inputs: its scalar parameters, and the sizes in its shapes."""

from collections.abc import Iterable
from typing import Any

from tvm.ir import Var

from ..errors import nearest
from .tree import find_all, is_buffer


def scalars_of(func: Any) -> list[Var]:
    """Return a function's scalar parameters and symbolic sizes."""
    extents = [extent for p in func.params if is_buffer(p) for extent in p.ty.shape]
    scalars = [p for p in func.params if not is_buffer(p)]
    return scalars + [var for extent in extents for var in find_all(extent, Var)]


def require_known(given: Iterable[str], funcs: Iterable[Any]) -> None:
    """Raise ValueError if a name is not a scalar input of any of the functions."""
    names = [var.name for func in funcs for var in scalars_of(func)]
    for name in given:
        if name not in names:
            hint = f" Did you mean {nearest(name, names)!r}?" if names else ""
            raise ValueError(
                f"a value is set for {name!r}, which is not a scalar parameter or a size.{hint}"
            )
