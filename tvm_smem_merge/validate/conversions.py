"""Checks that a conversion has only moved from a buffer's stores to its loads.

    a[i] = T.Cast("float32", x)                 a[i] = x
    ... = a[j]                                  ... = T.Cast("float32", a[j])

The two kernels are compared node by node. They may differ only in those conversions, which must be
the same at every store and every load of a buffer.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ..errors import InvalidRewrite
from ..ir import effects, tree
from .program import Program

_CONSTANTS = tirx.IntImm, tirx.FloatImm


def validate_conversions(old: Stmt, new: Stmt) -> None:
    """Raise ``InvalidRewrite`` unless each load of a narrowed buffer gives what it gave before."""
    before, after = Program(old), Program(new)
    both = zip(before.shared.values(), after.shared.values(), strict=True)
    comparison = _Comparison({wide: narrow for wide, narrow in both if not wide.same_as(narrow)})
    for one, other in zip(before.sites, after.sites, strict=True):
        comparison.compare(one.node, other.node)
    for wide, conversions in comparison.conversions.items():
        if len(conversions) > 1:
            raise InvalidRewrite(wide.name, "its loads do not convert as its stores did")


class _Comparison:
    """Compares two kernels, and collects the conversions of each buffer that has been narrowed."""

    def __init__(self, narrowed: dict[Buffer, Buffer]) -> None:
        self.narrowed, self.conversions = narrowed, defaultdict[Buffer, set[Any]](set)

    def compare(self, old: Any, new: Any) -> None:
        if not (used := [each for each in tree.find_all(old, ir.Var) if each in self.narrowed]):
            _require(tvm_ffi.structural_equal(old, new), None)
        elif type(old) is ir.TensorLoad and old.source in self.narrowed:
            load = self._unconverted(old.source, new)
            _require(type(load) is ir.TensorLoad, old.source)
            _require(load.source.same_as(self.narrowed[old.source]), old.source)
            self.compare(old.indices[0], load.indices[0])
        elif type(old) is tirx.BufferStore and old.buffer in self.narrowed:
            _require(new.buffer.same_as(self.narrowed[old.buffer]), old.buffer)
            self.compare(old.indices[0], new.indices[0])
            self._compare_stored(old.buffer, old.value, new.value)
        else:
            _require(type(old) is type(new) and type(old) is not ir.Var, used[0])
            for pair in zip(_parts(old), _parts(new), strict=True):
                self.compare(*pair)

    def _compare_stored(self, buffer: Buffer, wide: Any, narrow: Any) -> None:
        if type(wide) is tirx.Select or _is_call(wide, "prim.if_then_else"):
            conditions, *arms = zip(_parts(wide), _parts(narrow), strict=True)
            self.compare(*conditions)
            for pair in arms:
                self._compare_stored(buffer, *pair)
        elif type(wide) is tirx.Broadcast:
            self._compare_stored(buffer, wide.value, narrow.value)
        elif isinstance(wide, _CONSTANTS):
            _require(_is_same_constant(wide, narrow), buffer)
        else:
            self.compare(self._unconverted(buffer, wide), narrow)

    def _unconverted(self, buffer: Buffer, value: Any) -> Any:
        """Record the operations that make a wide value of a narrow one, and return that."""
        operations, narrow = [], self.narrowed[buffer].ty.dtype.dtype
        while (dtype := value.ty.dtype.with_lanes(1)) != narrow:
            _require(bool(_parts(value)) and type(value) is not ir.TensorLoad, buffer)
            kind = effects.name_of(value) if type(value) is ir.Call else type(value)
            value, *others = _parts(value)
            scalars = (each.value if type(each) is tirx.Broadcast else each for each in others)
            operations.append((kind, str(dtype), *map(int, scalars)))
        self.conversions[buffer].add((*operations,))
        return value


def _parts(node: Any) -> list[Expr]:
    if type(node) is tirx.BufferStore:
        return [node.value, *node.indices]
    return [*node.vectors] if type(node) is tirx.Shuffle else tree.operands(node)


def _is_call(value: Expr, name: str) -> bool:
    return type(value) is ir.Call and effects.name_of(value) == name


def _is_same_constant(wide: Any, narrow: Any) -> bool:
    """Return whether a narrow constant has a wide one's value, once it is rounded to its type."""
    if _is_call(narrow, "tirx.reinterpret"):  # a zero of a type that has no constants
        return str(wide.value) == "0.0" and tree.is_constant(narrow.args[0], 0)
    first, second = (np.array(each.value).astype(str(each.ty.dtype)) for each in (wide, narrow))
    return bool(first.tobytes() == second.astype(first.dtype).tobytes())


def _require(holds: bool, buffer: Any) -> None:
    if not holds:
        name = None if buffer is None else buffer.name
        raise InvalidRewrite(name, "a statement has changed in more than a conversion")
