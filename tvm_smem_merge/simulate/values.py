"""Values for all threads at once, and TVM's element types in numpy."""

import re
from functools import cache, reduce
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (gives numpy the names of the narrow floats)
import numpy as np

from ..errors import CheckError

Array = Any


class Value(NamedTuple):
    """The value of an expression in every thread.

    ``data`` has a row for each thread and a column for each vector lane; either axis may be
    broadcast. ``taint`` is None, or nonzero where the data came from undefined bytes.
    """

    data: Array
    taint: Array | None = None


class Element(NamedTuple):
    """A scalar type. A 4-bit integer has the numpy dtype of a whole byte."""

    dtype: np.dtype[Any]
    bits: int


@cache
def element(name: str) -> Element:
    """Return the scalar type of a TVM dtype such as "float16x4"."""
    scalar = name.rpartition("x")[0] if "x" in name else name
    if scalar in ("int4", "uint4"):
        return Element(np.dtype(scalar.replace("4", "8")), 4)
    if not re.match(r"u?int(?!128)|bool|b?float(?!4|6_)", scalar):
        raise CheckError(f"check does not model the type {name}")
    dtype = np.dtype(scalar)
    return Element(dtype, dtype.itemsize * 8)


def element_of(expr: Any) -> Element:
    """Return the scalar type of an expression."""
    return element(str(expr.ty.dtype))


def constant(value: Any, dtype: Any) -> Value:
    """Return a scalar that is the same in every thread."""
    return Value(np.array([[value]]).astype(dtype))


def joint_taint(*taints: Array | None) -> Array | None:
    """Return the taint of a result that depends on operands with these taints."""
    present = [taint for taint in taints if taint is not None]
    return reduce(np.maximum, present) if present else None


def rearranged(value: Value, how: Any) -> Value:
    """Apply ``how``, a function that only moves elements, to a value's data and to its taint."""
    if value.taint is None:
        return Value(how(value.data))
    data, taint = np.broadcast_arrays(value.data, value.taint)
    return Value(how(data), how(taint))


def chosen(condition: Value, yes: Value, no: Value) -> Value:
    """Select by thread and lane. Only the side that is taken can taint the result."""
    taint = None
    if yes.taint is not None or no.taint is not None:
        arms = (np.uint8(0) if arm.taint is None else arm.taint for arm in (yes, no))
        taint = np.where(condition.data, *arms)
    return Value(np.where(condition.data, yes.data, no.data), joint_taint(condition.taint, taint))
