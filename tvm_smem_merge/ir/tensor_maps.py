"""What the host's code says of the tensor maps that it hands to kernels."""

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
    """A map that is encoded twice is left out."""
    maps = [each for each in map(_encoded, find_all(host, ir.Call)) if each]
    counts = Counter(var for var, _ in maps)
    return {var: each for var, each in maps if counts[var] == 1}


def _encoded(call: ir.Call) -> tuple[Var, TensorMap] | None:
    name = name_of(call)
    if name == "tirx.tensormap_encode_tiled":
        (var, _, *sizes), given = list(call.args), call.attrs
        dtype, rank, modes = given.descriptor_dtype, given.rank, [given.interleave, given.swizzle]
    elif name == "tirx.tvm_call_packed" and call.args[0].value == "runtime.cuTensorMapEncodeTiled":
        _, var, text, count, _, *sizes = list(call.args)
        dtype, rank = text.value, count.value
        modes = [*map(_constant, sizes[4 * rank - 1 : 4 * rank + 1])]
    else:
        return None
    box, steps = ([*map(_constant, sizes[n * rank - 1 :][:rank])] for n in (2, 3))
    bits = DataType(str(dtype)).bits
    is_plain = all(box) and set(steps) == {1} and modes[0] == 0 and bits >= 8
    alignment = max(TENSOR_ALIGNMENT, swizzle_alignment(modes[1]))
    return var, TensorMap(alignment, math.prod(box) * bits // 8 if is_plain else None)


def _constant(value: Any) -> Any:
    return value.value if isinstance(value, tirx.IntImm) else None
