"""Tensor maps, which the host encodes, and the boxes that they describe."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ...errors import CheckError
from ..block import Block
from ..memory import Pointer
from ..values import Array, Element, Value, constant, element

_FIELDS = "interleave", "swizzle", "l2_promotion", "oob_fill", "force_cu_dtype"
ALIGNMENT = 16
"""Of a tensor's address, of its strides, and of the rows of a box, in bytes."""
MAX_RANK = 5
# The largest values of CUtensorMapInterleave, Swizzle, L2promotion and FloatOOBfill in cuda.h.
_LAST_MODES = 2, 6, 3, 1


class HostFailed(Exception):
    """The host code would raise an error, so nothing more is launched. It has been reported."""


def objections(
    extents: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle_bytes: int
) -> Iterator[str]:
    """Yield why ``cuTensorMapEncodeTiled`` would refuse these sizes, as cuda.h gives its rules.

    Dimensions come innermost first. ``strides`` are in bytes, and the first is an element's size.
    """
    row_bytes = box[0] * strides[0]
    if not all(1 <= extent <= 1 << 32 for extent in extents):
        yield "a tensor's extents must be 1 to 2**32"
    for stride in strides[1:]:
        if stride % ALIGNMENT or not 0 <= stride < 1 << 40:
            yield f"a stride must be a multiple of {ALIGNMENT} bytes below 2**40, not {stride:,}"
    for extent in box:
        if not 1 <= extent <= 256:
            yield f"a box's extents must be 1 to 256, not {extent:,}"
    if row_bytes % ALIGNMENT:
        yield f"a box's rows must be a multiple of {ALIGNMENT} bytes, not {row_bytes:,}"
    if 0 < swizzle_bytes < row_bytes:
        yield f"a box's rows of {row_bytes:,} bytes are longer than its swizzle of {swizzle_bytes}"


@dataclass(init=False)
class TensorMap:
    """A decoded ``CUtensorMap``.

    Dimensions come innermost first. ``strides`` are in bytes, and ``swizzle`` is a value of
    ``CUtensorMapSwizzle``.
    """

    base: Pointer
    kind: Element
    extents: Sequence[int]
    strides: Sequence[int]
    steps: Sequence[int]
    swizzle: int
    fills_with_nan: bool
    box: Sequence[int] = ()
    """It is empty until the map has been encoded."""

    def places(self, corner: Sequence[int]) -> tuple[Array, Array]:
        """Return the byte offset of each element of a box, and whether it is within the tensor."""
        offsets, inside = np.zeros(1, np.int64), np.ones(1, bool)
        for axis in reversed(range(len(self.box))):
            indices = corner[axis] + np.arange(0, self.box[axis], self.steps[axis] if axis else 1)
            offsets = np.add.outer(offsets, indices * self.strides[axis]).ravel()
            is_within = (indices >= 0) & (indices < self.extents[axis])
            inside = np.logical_and.outer(inside, is_within).ravel()
        return offsets + self.base.offset.item(), inside


def swizzled(offsets: Array, swizzle: int) -> Array:
    """Apply a swizzle mode to byte offsets.

    Modes 1 to 3 permute the 16-byte chunks within each 32, 64 or 128 bytes, by XOR with the number
    of the 128-byte row. Mode 0 changes nothing.
    """
    return offsets ^ (offsets >> 7 & (1 << swizzle) - 1) << 4


def require_aligned(block: Block, pointer: Pointer, swizzle: int) -> None:
    """Report a swizzled buffer that does not start at a multiple of the pattern's period.

    The hardware swizzles absolute addresses, not offsets in the buffer.
    """
    if swizzle:
        block.require_aligned(pointer, block.threads[:1], np.array([[pointer.low]]), 128 << swizzle)


def _encode(
    block: Block, _: str, into: TensorMap, dtype: str, rank: Value, base: Pointer, *rest: Value
) -> None:
    """Fill in a tensor map from the arguments of ``runtime.cuTensorMapEncodeTiled``."""
    numbers = (block.uniform(argument, "a tensor map") for argument in rest)
    if not 1 <= (n := block.uniform(rank, "a tensor map")) <= MAX_RANK:
        _require_encodable(block, [f"its rank must be 1 to {MAX_RANK}, not {n}"])
    if (count := 4 * n - 1 + len(_LAST_MODES)) not in (len(rest), len(rest) - 1):
        _require_encodable(
            block, [f"it needs {count} arguments after the address, not {len(rest)}"]
        )
    into.base, into.kind = base, element(dtype)
    into.extents, strides, into.box, into.steps, modes = (
        [*islice(numbers, count)] for count in (n, n - 1, n, n, len(_LAST_MODES))
    )
    into.strides = [into.kind.dtype.itemsize, *strides]
    interleave, into.swizzle, into.fills_with_nan = modes[0], modes[1], bool(modes[3])
    if not all(0 <= mode <= last for mode, last in zip(modes, _LAST_MODES, strict=True)):
        _require_encodable(block, [f"one of its last arguments, {modes}, is not in its enum"])
    _refuse_if(interleave, "an interleaved layout")
    _refuse_if(into.kind.bits < 8, f"the type {dtype}")
    _refuse_if(next(numbers, -1) != -1, "force_cu_dtype")
    _require_encodable(block, _host_objections(into, dtype))
    _refuse_if(into.swizzle > 3, "a swizzle in pieces of over 16 bytes")
    is_short = into.swizzle and into.box[0] * into.strides[0] < 16 << into.swizzle
    _refuse_if(is_short, "rows that are shorter than its swizzle")


def _host_objections(tensor: TensorMap, dtype: str) -> Iterator[str]:
    """Yield why the driver, or TVM's runtime before it, would refuse to encode a tensor map."""
    swizzle_bytes = 16 << min(tensor.swizzle, 3) if tensor.swizzle else 0
    yield from objections(tensor.extents, tensor.strides, tensor.box, swizzle_bytes)
    if (tensor.base.offset.item() + tensor.base.memory.address) % ALIGNMENT:
        yield f"the tensor's address must be a multiple of {ALIGNMENT} bytes"
    if tensor.steps[0] != 1 or not all(1 <= step <= 8 for step in tensor.steps):
        yield f"its element strides must be 1 to 8, and the first 1, not {tensor.steps}"
    if not re.fullmatch(r"u?int(8|32|64)|uint16|b?float(16|32|64)|float8_(e4m3fn|e5m2)", dtype):
        yield f"it cannot have the type {dtype}"
    if tensor.fills_with_nan and not re.fullmatch(r"b?float(16|32|64)", dtype):
        yield f"it cannot fill a tensor of {dtype} with NaN"


def _require_encodable(block: Block, reasons: Iterable[str]) -> None:
    """Report why a tensor map cannot be encoded, and stop the host if there is any reason."""
    if reason := "; ".join(reasons):
        block.run.findings.add("invalid-tensor-map", [block.site], (), reason=reason)
        raise HostFailed


def _refuse_if(has_feature: object, feature: str) -> None:
    if has_feature:
        raise CheckError(f"check does not model a tensor map with {feature}")


def encoding(call: Any, compile_: Callable[[Any], Any]) -> Callable[[Block], None]:
    """Return code for ``T.tensormap_encode_tiled``, which keeps some arguments as attributes."""
    into, base, *sizes = map(compile_, call.args)
    dtype, rank = str(call.attrs.descriptor_dtype), constant(call.attrs.rank, int)
    modes = [constant(getattr(call.attrs, name), int) for name in _FIELDS]

    def encode(block: Block) -> None:
        given = (size(block) for size in sizes)
        _encode(block, "", into(block), dtype, rank, base(block), *given, *modes)

    return encode


CALLS: dict[str, Callable[..., Any]] = {
    "tensormap": lambda *_: TensorMap(),
    "runtime.cuTensorMapEncodeTiled": _encode,
}
"""The host's calls that make tensor maps, by the name in their first argument."""
