"""Intrinsics: mathematics, pointers, atomics, barriers and asynchronous copies.

Each takes the block, the name of its result's type, and its evaluated arguments.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...errors import CheckError
from .. import copies
from ..block import BYTE, Block
from ..memory import Pointer
from ..races.access import Strong
from ..values import Array, Value, chosen, constant, element, joint_taint, rearranged, viewed

Call = Callable[..., Any]

_AS_IN_NUMPY = "exp exp2 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh floor ceil trunc fabs"
_AS_IN_NUMPY += " fmod hypot copysign isnan isinf isfinite"
_HAVE_INVERSES = "sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"
_REAL: dict[str, Call] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in _HAVE_INVERSES},
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "pow": np.power,
    "round": np.rint,
    "nearbyint": np.rint,
    "fma": lambda a, b, c: a * b + c,
}


def _real(function: Call) -> Call:
    """Return an intrinsic that computes in float64, and rounds to the result's type."""

    def call(_: Block, result: str, *args: Value) -> Value:
        data = function(*(arg.data.astype(np.float64) for arg in args))
        return Value(data.astype(element(result).dtype), joint_taint(*(arg.taint for arg in args)))

    return call


def _on_bits(function: Callable[[int, int], int]) -> Call:
    """Return an intrinsic that calls ``function(word, width_in_bits)`` on each element."""

    def call(_: Block, result: str, value: Value) -> Value:
        size = value.data.dtype.itemsize
        vectorized = np.vectorize(lambda word: function(int(word), size * 8))
        return Value(
            vectorized(value.data.view(f"u{size}")).astype(element(result).dtype), value.taint
        )

    return call


def _reinterpret(block: Block, result: str, value: Value | Pointer) -> Value:
    if isinstance(value, Pointer):
        return _address(block, result, value)
    if element(result).bits < 8:
        raise CheckError(f"check does not model reinterpreting as {result}")
    return viewed(value, element(result))


def _address(block: Block, result: str, pointer: Pointer) -> Value:
    """Return a pointer's address as an integer, and remember the pointer for ``pointer_at``."""
    if pointer.memory.hazards or pointer.memory.is_argument:
        block.addressed.pop(pointer.buffer, None)
        block.addressed[pointer.buffer] = pointer
    return Value((pointer.offset + pointer.memory.address).astype(element(result).dtype))


def _access_ptr(block: Block, _: str, bits: int, base: Pointer, offset: Value, *__: Any) -> Pointer:
    return replace(base, bits=bits).moved(block.defined(offset))


def _byte_offset(block: Block, _: str, base: Pointer, offset: Value, bits: int = 8) -> Pointer:
    return replace(base.moved(block.defined(offset), 8), bits=bits)


def _dp4a(_: Block, result: str, a: Value, b: Value, total: Value) -> Value:
    x, y = (np.ascontiguousarray(v.data).view(f"{v.data.dtype.kind}1").astype("i4") for v in (a, b))
    data = total.data + (x * y).sum(1, keepdims=True).astype(total.data.dtype)
    taint = joint_taint(a.taint, b.taint, total.taint)
    return Value(data, None if taint is None else taint.max(1, keepdims=True))


_RELAXED = Strong(is_update=True)


@dataclass(frozen=True)
class Atomic:
    """An atomic intrinsic that stores ``update(old, *operands)``, and gives the old value.

    Threads update memory in ascending order.
    """

    update: Call
    strong: Strong = _RELAXED

    def without_result(self) -> "Atomic":
        """Return the reduction that a call is if its result is dropped, which sees no write."""
        return replace(self, strong=self.strong._replace(has_result=False))

    def __call__(self, block: Block, _: str, pointer: Pointer, *operands: Value) -> Value:
        kind, offsets = element(str(operands[0].data.dtype)), block.rows(pointer.offset)
        block.require_aligned(pointer, block.threads, offsets, kind.dtype.itemsize)
        old = block.read(pointer, block.threads, offsets, kind, strong=self.strong)
        rows = [block.rows(operand.data)[:, 0] for operand in operands]
        current: dict[int, Any] = {}
        for row, offset in enumerate(offsets[:, 0]):
            old.data[row] = before = current.get(offset, old.data[row, 0])
            current[offset] = self.update(before, *(column[row] for column in rows))
        final = np.array([[current[offset]] for offset in offsets[:, 0]], kind.dtype)
        taints = [
            None if operand.taint is None else block.rows(operand.taint) for operand in operands
        ]
        taint = joint_taint(None if self.update is _exchange else old.taint, *taints)
        if taint is not None:  # one tainted update taints the address for every thread
            taint = (taint.T * (offsets == offsets.T)).max(1, keepdims=True)
        block.write(pointer, block.threads, offsets, Value(final, taint), strong=self.strong)
        return block.spread(old)


def _exchange(_: Any, new: Any) -> Any:
    return new


def _active_mask(block: Block, result: str) -> Value:
    warps, lanes = np.divmod(block.everyone, block.warps.size)
    masks = np.zeros(warps[-1] + 1, np.uint64)
    np.bitwise_or.at(masks, warps, block.active.astype(np.uint64) << lanes.astype(np.uint64))
    return Value(masks[warps, None].astype(element(result).dtype))


def _sync(block: Block, _: str, scope: str = "shared", *rest: Any) -> None:
    if scope == "warp":
        if not block.run.is_cuda:  # for CUDA, TVM emits nothing
            block.warps.sync(block.threads)
    elif scope.startswith("shared"):
        block.barrier()
    else:
        raise CheckError(f"check does not model a barrier of scope {scope!r}")


def start_copy(block: Block, target: Pointer, source: Pointer, size: int, wanted: Array) -> None:
    """Start a ``cp.async`` of ``size`` bytes: read the first ``wanted``, and zero the rest."""
    each_byte, nothing = np.arange(size), constant(0, np.uint8)
    if (is_too_long := block.rows(wanted) > size).any():
        reason = f"a copy of {size} bytes cannot read more than that from its source"
        block.report_operand(reason, block.threads[is_too_long.argmax()])
    value = Value(nothing.data.repeat(size, 1))
    with block.only(wanted > 0) as anyone:
        if anyone:
            starts = block.rows(source.offset)
            block.require_aligned(source, block.threads, starts, size)
            offsets = starts + np.minimum(each_byte, block.rows(wanted).astype(np.int64) - 1)
            read = block.read(source, block.threads, offsets, BYTE, "asynchronous")
            value = chosen(Value(each_byte < wanted), block.spread(read), nothing)
    starts = block.rows(target.offset)
    block.require_aligned(target, block.threads, starts, size)
    copies.start(block, target, starts + each_byte, rearranged(value, block.rows))


_ALWAYS = constant(True, bool)


def _raw_copy(block: Block, result: str, *args: Any) -> None:
    """Run ``cp_async_raw``, whose predicate is optional. A false one fills with zeros."""
    target, target_index, source, source_index, size, *optional = args
    predicate = optional[0] if optional else _ALWAYS
    bits = element(result).bits
    target = target.moved(block.defined(target_index), bits)
    source = source.moved(block.defined(source_index), bits)
    count = block.uniform(size, "a copy's size")
    start_copy(block, target, source, count, np.where(block.defined(predicate) != 0, count, 0))


def _pointer_offset(block: Block, _: str, base: Pointer, count: Value, *__: str) -> Pointer:
    return base.moved(block.defined(count))


def _elect(block: Block, result: str) -> Value:
    """Run ``elect_sync``, which is true for the first active lane of each warp."""
    _, firsts = np.unique(block.threads // block.warps.size, return_index=True)
    return Value(
        np.isin(block.everyone, block.threads[firsts])[:, None].astype(element(result).dtype)
    )


def jump(block: Block, kind: str) -> None:
    """Deactivate the active threads, and record that they ran a break, continue or return."""
    block.jumped[kind] = block.jumped[kind] | block.active
    block.activate(np.zeros(block.size, bool))


ATOMICS: dict[str, Call] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Max": max,
    "Min": min,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Exch": _exchange,
    "Inc": lambda old, limit: 0 if old >= limit else old + 1,
    "Dec": lambda old, limit: limit if old == 0 or old > limit else old - 1,
    "CAS": lambda old, expected, new: new if old == expected else old,
}
FOREIGN_CALLS: dict[str, Call] = {
    **{f"atomic{name}": Atomic(update) for name, update in ATOMICS.items()},
    "__cvta_generic_to_shared": _address,
    "(uint64_t)": _address,
    "__dp4a": _dp4a,
    "tvm_builtin_pointer_offset": _pointer_offset,
}
_TIRX: dict[str, Call] = {
    **{name: _real(function) for name, function in _REAL.items()},
    "popcount": _on_bits(lambda word, _: word.bit_count()),
    "clz": _on_bits(lambda word, bits: bits - word.bit_length()),
    "dp4a": _dp4a,
    "reinterpret": _reinterpret,
    "isnullptr": lambda _, __, p: (
        constant(False, bool) if isinstance(p, Pointer) else Value(p.data == 0)
    ),
    "likely": lambda _, __, value: value,
    "tvm_thread_invariant": lambda _, __, value: value,
    "buffer_data": lambda _, __, pointer: pointer,
    "tvm_access_ptr": _access_ptr,
    "handle_add_byte_offset": _byte_offset,
    "ptr_byte_offset": _byte_offset,
    "cuda.cvta_generic_to_shared": _address,
    "atomic_add": FOREIGN_CALLS["atomicAdd"],
    "cuda.atomic_add": FOREIGN_CALLS["atomicAdd"],
    "cuda.atomic_cas": FOREIGN_CALLS["atomicCAS"],
    "tvm_warp_activemask": _active_mask,
    "tvm_storage_sync": _sync,
    "cuda.cta_sync": _sync,
    "cuda.warp_sync": lambda block, _: block.warps.sync(block.threads),
    "s_tir.cp_async_raw": _raw_copy,
    "cuda.elect_sync": _elect,
    "cuda.thread_rank": lambda block, _: Value(block.everyone[:, None]),
    **dict.fromkeys(("cuda.uint_as_float", "cuda.float_as_uint"), _reinterpret),
    "cuda.nano_sleep": lambda *_: None,
    "break_loop": lambda block, _: jump(block, "break"),
    "continue_loop": lambda block, _: jump(block, "continue"),
    "thread_return": lambda block, _: jump(block, "return"),
}
CALLS = {f"{space}.{name}": call for name, call in _TIRX.items() for space in ("tirx", "prim")}
