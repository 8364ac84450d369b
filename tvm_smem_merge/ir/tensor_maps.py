"""Reads the properties of TMA tensor maps from the host code that encodes them."""

import math
from collections import Counter
from typing import Any, NamedTuple

from tvm import DataType, ir, tirx
from tvm.ir import Var
from tvm.tirx import Stmt

from .effects import name_of
from .ptx import TENSOR_ALIGNMENT, WIDEST_SWIZZLE, swizzle_alignment
from .tree import find_all


class TensorMap(NamedTuple):
    """The alignment that a box needs in shared memory, and its bytes if they are known."""

    alignment: int = WIDEST_SWIZZLE
    bytes: int | None = None


def tensor_maps_in(host: Stmt) -> dict[Var, TensorMap]:
    """Return the tensor maps that host code encodes, by variable.

    A variable that is encoded more than once is left out, as either encoding may reach a kernel.
    """
    maps = [encoded for encoded in map(_encoded, find_all(host, ir.Call)) if encoded]
    counts = Counter(var for var, _ in maps)
    return {var: tensor_map for var, tensor_map in maps if counts[var] == 1}


def _encoded(call: ir.Call) -> tuple[Var, TensorMap] | None:
    """Return the variable and the tensor map that a call encodes, or None for any other call."""
    name = name_of(call)
    if name == "tirx.tensormap_encode_tiled":
        var, _, *sizes = list(call.args)
        dtype, rank = call.attrs.descriptor_dtype, call.attrs.rank
        modes = [call.attrs.interleave, call.attrs.swizzle]
    elif name == "tirx.tvm_call_packed" and call.args[0].value == "runtime.cuTensorMapEncodeTiled":
        _, var, text, count, _, *sizes = list(call.args)
        dtype, rank = text.value, count.value
        modes = [*map(_constant, sizes[4 * rank - 1 : 4 * rank + 1])]
        if len(modes) < 2:  # TVM's runtime will refuse the call
            return None
    else:
        return None
    # The sizes are the tensor's shape, its rank - 1 strides, the box's shape and the box's steps.
    box = [_constant(size) for size in sizes[2 * rank - 1 : 3 * rank - 1]]
    steps = [_constant(size) for size in sizes[3 * rank - 1 : 4 * rank - 1]]
    bits = DataType(str(dtype)).bits
    is_plain = all(box) and set(steps) == {1} and modes[0] == 0 and bits >= 8
    alignment = max(TENSOR_ALIGNMENT, swizzle_alignment(modes[1]))
    return var, TensorMap(alignment, math.prod(box) * bits // 8 if is_plain else None)


def _constant(value: Any) -> Any:
    return value.value if isinstance(value, tirx.IntImm) else None
