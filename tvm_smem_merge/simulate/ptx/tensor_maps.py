"""Tensor maps, which the host encodes, and the boxes that they describe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import CheckError
from ..block import Block
from ..memory import Pointer
from ..values import Array, Element, Value, constant, element

_FIELDS = "interleave", "swizzle", "l2_promotion", "oob_fill"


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
    box: Sequence[int]
    steps: Sequence[int]
    swizzle: int
    fills_with_nan: bool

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
    numbers, n = (
        [block.uniform(argument, "a tensor map") for argument in rest],
        int(rank.data.item()),
    )
    into.base, into.kind = base, element(dtype)
    into.extents, into.strides = numbers[:n], [into.kind.dtype.itemsize, *numbers[n : 2 * n - 1]]
    into.box, into.steps = numbers[2 * n - 1 : 3 * n - 1], numbers[3 * n - 1 : 4 * n - 1]
    interleave, into.swizzle = numbers[4 * n - 1 : 4 * n + 1]
    into.fills_with_nan = bool(numbers[4 * n + 2])
    is_short = into.swizzle and into.box[0] * into.kind.dtype.itemsize != 16 << into.swizzle
    if interleave or into.swizzle > 3 or is_short or into.kind.bits < 8:
        raise CheckError(
            "check does not model interleaved tensor maps, or a swizzle of part of a row"
        )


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
