"""Comparisons, of integers and of floats."""

import operator
from collections.abc import Callable

import numpy as np

from ...values import Array
from .formats import Modifiers, format_of

_Binary = Callable[[Array, Array], Array]
_ORDERED: dict[str, _Binary] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
}
LOGIC: dict[str, _Binary] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def _compare(modifiers: Modifiers, a: Array, b: Array) -> Array:
    """Compare two operands. A NaN makes only the unordered comparisons, such as "ltu", true."""
    name, has_nan = modifiers["cmp"], np.isnan(a) | np.isnan(b)
    if name in ("nan", "num"):
        return has_nan if name == "nan" else ~has_nan
    return _ORDERED[name[:2]](a, b) | (has_nan & name.endswith("u"))


def _combined(modifiers: Modifiers, truth: Array, predicate: Array | None) -> Array:
    return truth if predicate is None else LOGIC[modifiers["boolop"]](truth, predicate)


def set_predicates(
    modifiers: Modifiers, a: Array, b: Array, predicate: Array | None = None
) -> tuple[Array, Array]:
    """Run ``setp``. The second result is the first's complement, or that of a pair's upper half."""
    truth = _compare(modifiers, a, b)
    first, second = (truth[:, :1], truth[:, 1:]) if truth.shape[1] == 2 else (truth, ~truth)
    return _combined(modifiers, first, predicate), _combined(modifiers, second, predicate)


def set_register(modifiers: Modifiers, a: Array, b: Array, predicate: Array | None = None) -> Array:
    """Run ``set``. True is 1.0 in a float, and all ones in an integer or in its half for a pair."""
    truth = _combined(modifiers, _compare(modifiers, a, b), predicate)
    if format_of(modifiers["dtype"]).precision is not None:
        return truth
    if truth.shape[1] == 2:
        return (truth * np.array([0xFFFF, 0xFFFF0000])).sum(1, keepdims=True)
    return -truth.astype(np.int64)
