"""Follows the taint of single bytes through the operations that pack and unpack registers.

Each rule takes an operation's result and its operands, of which at least one is tainted, and
returns the result with its taint.
"""

from collections.abc import Callable

import numpy as np

from ..values import Array, Value, bytes_of, joint_taint, marked, marks_of, words_of

Rule = Callable[..., Value]


def whole(result: Array, *operands: Value) -> Value:
    """Taint all of a result that has a tainted operand."""
    return Value(result, joint_taint(*(operand.taint for operand in operands)))


def _has_undefined_sign(value: Value) -> bool:
    return value.data.dtype.kind == "i" and bool(bytes_of(marks_of(value))[..., -1].any())


def resize(result: Array, value: Value) -> Value:
    """Taint the result of dropping high bytes, or of extending a value with zeros or its sign."""
    if result.itemsize > value.data.itemsize and _has_undefined_sign(value):
        return whole(result, value)
    return marked(result, marks_of(value).astype(f"u{result.itemsize}"))


def _shift(function: Callable[[Array, Array], Array], fills_with_sign: bool) -> Rule:
    def rule(result: Array, value: Value, count: Value) -> Value:
        is_by_bytes = count.taint is None and not (count.data % 8).any()
        if not is_by_bytes or (fills_with_sign and _has_undefined_sign(value)):
            return whole(result, value, count)
        marks = marks_of(value)
        return marked(result, function(marks, count.data.astype(marks.dtype)))

    return rule


shift_left, shift_right = _shift(np.left_shift, False), _shift(np.right_shift, True)


def merge(result: Array, a: Value, b: Value) -> Value:
    """Taint each byte of an "or" or an "xor" from the same bytes of its operands."""
    return marked(result, words_of(np.maximum(bytes_of(marks_of(a)), bytes_of(marks_of(b)))))


def mask(result: Array, a: Value, b: Value) -> Value:
    """Taint the result of an "and". A byte that is masked by a defined zero is defined."""
    first, second = (bytes_of(marks_of(operand)) for operand in (a, b))
    is_kept = ((bytes_of(a.data) | first) != 0) & ((bytes_of(b.data) | second) != 0)
    return marked(result, words_of(np.maximum(first, second) * is_kept))
