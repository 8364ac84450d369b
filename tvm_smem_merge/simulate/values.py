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

    ``marks`` is set only if some elements are partly defined, as is a pair of floats with one half
    left unused. It is an array of unsigned integers like ``data``, in which each byte holds the
    taint of that byte. An operation that ignores it taints whole elements.
    """

    data: Array
    taint: Array | None = None
    marks: Array | None = None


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
    if value.marks is not None:
        return marked(how(value.data), how(value.marks))
    data, taint = np.broadcast_arrays(value.data, value.taint)
    return Value(how(data), how(taint))


def bytes_of(words: Array) -> Array:
    """Return an array's bytes, along a new last axis."""
    return np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, words.itemsize)


def words_of(parts: Array) -> Array:
    """Join the bytes along an array's last axis into unsigned integers."""
    return np.ascontiguousarray(parts, np.uint8).view(f"u{parts.shape[-1]}")[..., 0]


def marks_of(value: Value) -> Array:
    """Return the taint of each byte of a value, in the form of ``Value.marks``."""
    if value.marks is not None:
        return value.marks
    _, taint = np.broadcast_arrays(value.data, np.uint8(0) if value.taint is None else value.taint)
    return words_of(taint[..., None].repeat(value.data.itemsize, -1))


def marked(data: Array, marks: Array) -> Value:
    """Return a value whose bytes have the taints in ``marks``."""
    if not marks.any():
        return Value(data)
    data, marks = np.broadcast_arrays(data, marks)
    each_byte = bytes_of(marks)
    taint = each_byte.max(-1)
    return Value(data, taint, marks if (each_byte.min(-1) < taint).any() else None)


def viewed(value: Value, kind: Element) -> Value:
    """Reinterpret a value's bits as another element type, which may change the number of lanes."""
    if value.taint is None:
        return Value(np.ascontiguousarray(value.data).view(kind.dtype))
    data, marks = map(np.ascontiguousarray, np.broadcast_arrays(value.data, marks_of(value)))
    return marked(data.view(kind.dtype), marks.view(f"u{kind.dtype.itemsize}"))


def chosen(condition: Value, yes: Value, no: Value) -> Value:
    """Select by thread and lane. Only the side that is taken can taint the result."""
    if condition.taint is None and (yes.marks is not None or no.marks is not None):
        marks = np.where(condition.data, marks_of(yes), marks_of(no))
        return marked(np.where(condition.data, yes.data, no.data), marks)
    taint = None
    if yes.taint is not None or no.taint is not None:
        arms = (np.uint8(0) if arm.taint is None else arm.taint for arm in (yes, no))
        taint = np.where(condition.data, *arms)
    return Value(np.where(condition.data, yes.data, no.data), joint_taint(condition.taint, taint))
