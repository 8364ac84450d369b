"""The builtins of ``T.cuda`` that wrap CUDA's functions: votes, packed floats and plain loads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...errors import CheckError
from .. import elements
from ..block import Block
from ..memory import Pointer
from ..values import (
    Array,
    Value,
    bytes_of,
    constant,
    element,
    joint_taint,
    marks_of,
    rearranged,
    viewed,
)
from .common import CALLS, Call
from .lanes import Members


def _packed(
    source: str,
    target: str,
    function: Callable[..., Array],
    spread: Callable[..., Array] | None = None,
) -> Call:
    """Return a builtin on registers that hold one or more elements each.

    ``function`` gets the arguments' elements of type ``source``, and gives those of the result,
    which are converted to ``target``. ``spread`` does the same for their taints, unless
    ``function`` only moves elements and so serves for both.
    """

    def call(_: Block, result: str, *args: Value) -> Value:
        parts = [viewed(arg, element(source)) for arg in args]
        data = function(*np.broadcast_arrays(*(part.data for part in parts))).astype(target)
        taint = None
        if any(part.taint is not None for part in parts):
            taints = (bytes_of(marks_of(part)).max(-1) for part in parts)
            taint = (spread or function)(*np.broadcast_arrays(*taints))
        return viewed(Value(data, taint), element(result))

    return call


def _joined(*columns: Array) -> Array:
    return np.hstack(columns)


def _joined_within_e4m3(*columns: Array) -> Array:
    """Join floats for CUDA's conversion to e4m3, which saturates at that type's largest number."""
    return np.clip(np.hstack(columns), -448, 448)


def _first_set_bit(words: Array) -> Array:
    """Return the position of the lowest set bit, counted from one, or zero if there is none."""
    return np.frexp(words & -words)[1]


def _vote(mode: str, block: Block, result: str, mask: Value, predicate: Value) -> Value:
    members = Members(block, block.rows(block.defined(mask)))
    data, taint, _ = members.vote(mode, rearranged(predicate, block.rows))
    return block.spread(Value(data.astype(element(result).dtype), taint))


def _reduce(combine: Any, block: Block, result: str, mask: Value, value: Value) -> Value:
    members, rows = Members(block, block.rows(block.defined(mask))), rearranged(value, block.rows)
    data = members.reduce(combine.reduce, rows.data.astype(np.uint32))
    return block.spread(Value(data.astype(element(result).dtype), members.taint(rows)))


def _load(block: Block, pointer: Pointer, count: int, dtype: str) -> Value:
    """Return ``count`` consecutive elements for each active thread."""
    kind = element(dtype)
    bits = elements.consecutive(block, pointer, count, kind)
    return elements.load(block, pointer, block.threads, bits, kind)


def _store(block: Block, pointer: Pointer, value: Value) -> None:
    kind = element(str(value.data.dtype))
    bits = elements.consecutive(block, pointer, value.data.shape[1], kind)
    elements.store(block, pointer, block.threads, bits, kind, value)


def _load_global(block: Block, _: str, *args: Any) -> Value | None:
    """Run ``ldg``, which returns one element, or stores a vector's through its first arguments."""
    *targets, source, dtype = args if len(args) == 2 else args[:-2]
    kind, count, starts = element(dtype), len(targets) or 1, block.rows(source.offset)
    block.require_aligned(source, block.threads, starts, count * kind.dtype.itemsize)
    offsets = starts + np.arange(count) * kind.dtype.itemsize
    value = block.read(source, block.threads, offsets, kind, "non-coherent")
    for lane, target in enumerate(targets):
        _store(block, target, rearranged(value, lambda rows, at=lane: rows[:, [at]]))
    return None if targets else block.spread(value)


def _convert(
    count: int, old: str, new: str, block: Block, _: str, source: Pointer, target: Pointer
) -> None:
    """Convert ``count`` elements from one array into another."""
    value = _load(block, source, count, old)
    _store(block, target, Value(value.data.astype(new), value.taint))


def _special_register(block: Block, result: str, _: Value, name: str) -> Value:
    """Run ``mov_sreg``, for the registers that depend only on a thread's place in its block."""
    warp, lane = np.divmod(block.everyone[:, None].astype(np.int64), block.warps.size)
    below, own = (1 << lane) - 1, 1 << lane
    known = {"laneid": lane, "warpid": warp, "lanemask_eq": own}
    known |= {"lanemask_lt": below, "lanemask_le": below | own}
    known |= {"lanemask_gt": ~(below | own), "lanemask_ge": ~below}
    if name not in known:
        raise CheckError(f"check does not model the special register %{name}")
    return Value(known[name].astype(element(result).dtype))


def _trap_unless(block: Block, _: str, condition: Value) -> None:
    if not block.rows(block.defined(condition)).all():
        raise CheckError(f"an assertion failed in {block.site.kernel}: {block.site.text}")


_BUILTINS: dict[str, Call] = {
    "make_float2": _packed("float32", "float32", _joined),
    "float2_x": _packed("float32", "float32", lambda pair: pair[:, :1]),
    "float2_y": _packed("float32", "float32", lambda pair: pair[:, 1:]),
    "fadd2_rn": _packed("float32", "float32", np.add, joint_taint),
    "fmul2_rn": _packed("float32", "float32", np.multiply, joint_taint),
    "fdividef": _packed("float32", "float32", np.divide, joint_taint),
    "float22bfloat162_rn": _packed("float32", "bfloat16", _joined),
    "float22bfloat162_rn_from_float2": _packed("float32", "bfloat16", _joined),
    "fp8x4_e4m3_from_float4": _packed("float32", "float8_e4m3fn", _joined_within_e4m3, _joined),
    "bfloat1622float2": _packed("bfloat16", "float32", _joined),
    "bfloat162float": _packed("bfloat16", "float32", _joined),
    "half2float": _packed("float16", "float32", _joined),
    "hmin2": _packed("bfloat16", "bfloat16", np.fmin, joint_taint),
    "hmax2": _packed("bfloat16", "bfloat16", np.fmax, joint_taint),
    "ffs_u32": _packed("uint32", "int32", _first_set_bit, joint_taint),
    "smem_addr_from_uint64": _packed("uint64", "uint32", _joined),
    "half8tofloat8": partial(_convert, 8, "float16", "float32"),
    "float8tohalf8": partial(_convert, 8, "float32", "float16"),
    "float22half2": lambda block, _, target, source: _convert(
        2, "float32", "float16", block, _, source, target
    ),
    "any_sync": partial(_vote, "any"),
    "ballot_sync": partial(_vote, "ballot"),
    "reduce_add_sync_u32": partial(_reduce, np.add),
    "reduce_min_sync_u32": partial(_reduce, np.minimum),
    "__activemask": CALLS["tirx.tvm_warp_activemask"],
    "ldg": _load_global,
    "mov_sreg": _special_register,
    "trap_when_assert_failed": _trap_unless,
    "printf": lambda *_: None,
    # The clock stands still, so that a kernel's outputs do not depend on how it was built.
    "clock64": lambda _, result: constant(0, element(result).dtype),
}
CUDA_CALLS = {f"tirx.cuda.{name}": call for name, call in _BUILTINS.items()}
