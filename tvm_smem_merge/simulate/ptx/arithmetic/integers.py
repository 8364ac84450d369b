"""Integer arithmetic and operations on bits.

Most take Python's unbounded integers, so that they read like the PTX manual's definitions. The
caller keeps the low bits of each result.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ...values import Array
from .formats import Modifiers, format_of

_INT32 = np.iinfo(np.int32)
_ALL_64 = (1 << 64) - 1
# For each mode of prmt, the source byte of result byte i under selector s.
_PERMUTATIONS: dict[str, Callable[[int, int], int]] = {
    "f4e": lambda s, i: s + i,
    "b4e": lambda s, i: (s - i) % 8,
    "rc8": lambda s, _: s,
    "ecl": max,
    "ecr": min,
    "rc16": lambda s, i: s % 2 * 2 + i % 2,
}


def elementwise(function: Callable[..., int]) -> Callable[..., Array]:
    """Return a function of arrays that calls ``function(modifiers, *integers)`` on each element."""

    def on_arrays(modifiers: Modifiers, *operands: Array) -> Array:
        each = np.frompyfunc(partial(function, modifiers), len(operands), 1)
        return (each(*(operand.astype(object) for operand in operands)) & _ALL_64).astype(np.uint64)

    return on_arrays


def width(modifiers: Modifiers) -> int:
    """Return the bits of the instruction's type."""
    return format_of(modifiers["type"]).bits


def low_bits(word: int, count: int, is_signed: bool = False) -> int:
    """Return the number in the lowest ``count`` bits of a word."""
    field = word & (1 << count) - 1
    return field - (1 << count) if is_signed and count and field >> count - 1 else field


def saturated(modifiers: Modifiers, number: int) -> int:
    """Apply ``sat``, which exists only for signed 32-bit results."""
    return max(_INT32.min, min(number, _INT32.max)) if modifiers.get("sat") else number


def multiply(modifiers: Modifiers, a: int, b: int, c: int = 0) -> int:
    """Run ``mul`` or ``mad``, in the mode "lo", "hi" or "wide"."""
    shift = width(modifiers) if modifiers["mode"] == "hi" else 0
    return saturated(modifiers, (a * b >> shift) + c)


def multiply24(modifiers: Modifiers, a: int, b: int, c: int = 0) -> int:
    """Run ``mul24`` or ``mad24``. The high part is bits 16 to 47 of the product."""
    is_signed = modifiers["type"] == "s32"
    product = low_bits(a, 24, is_signed) * low_bits(b, 24, is_signed)
    return saturated(modifiers, (product >> (16 if modifiers["mode"] == "hi" else 0)) + c)


def divide(_: Modifiers, a: int, b: int) -> int:
    """Run ``div``, which rounds towards zero. The manual leaves division by zero unspecified."""
    if b == 0:
        return -1
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def dot(modifiers: Modifiers, a: int, b: int, c: int) -> int:
    """Run ``dp4a``, or ``dp2a``, which has a mode and takes ``a`` as two halves."""
    bits = 16 if "mode" in modifiers else 8
    b >>= 16 if modifiers.get("mode") == "hi" else 0
    return c + sum(
        low_bits(a >> i * bits, bits, modifiers["atype"] == "s32")
        * low_bits(b >> i * 8, 8, modifiers["btype"] == "s32")
        for i in range(32 // bits)
    )


def find_top_bit(modifiers: Modifiers, a: int) -> int:
    """Run ``bfind``, which finds the highest bit that is not a copy of the sign."""
    position = (~a if a < 0 else a).bit_length() - 1
    return width(modifiers) - 1 - position if modifiers["shiftamt"] and position >= 0 else position


def find_set_bit(_: Modifiers, mask: int, base: int, offset: int) -> int:
    """Run ``fns``, which finds the n-th set bit from ``base``, upwards or downwards."""
    if offset == 0:
        return base if mask >> base & 1 else -1
    positions = range(base, 32) if offset > 0 else range(min(base, 31), -1, -1)
    found = [position for position in positions if mask >> position & 1]
    return found[abs(offset) - 1] if abs(offset) <= len(found) else -1


def extract(modifiers: Modifiers, a: int, position: int, length: int) -> int:
    """Run ``bfe``."""
    return low_bits(a >> position % 256, length % 256, modifiers["type"].startswith("s"))


def insert(_: Modifiers, a: int, b: int, position: int, length: int) -> int:
    """Run ``bfi``, which puts the low bits of ``a`` into ``b``."""
    mask = (1 << length % 256) - 1 << position % 256
    return b & ~mask | a << position % 256 & mask


def _amount(modifiers: Modifiers, count: int) -> int:
    """Return a number of bits under the mode "clamp" or "wrap"."""
    return min(count, 32) if modifiers["mode"] == "clamp" else count % 32


def extend(modifiers: Modifiers, a: int, count: int) -> int:
    """Run ``szext``."""
    return low_bits(a, _amount(modifiers, count), modifiers["type"] == "s32")


def bit_mask(modifiers: Modifiers, position: int, length: int) -> int:
    """Run ``bmsk``."""
    return (1 << _amount(modifiers, length)) - 1 << _amount(modifiers, position)


def funnel_shift(modifiers: Modifiers, low: int, high: int, count: int) -> int:
    """Run ``shf``."""
    joined, count = high << 32 | low, _amount(modifiers, count)
    return joined << count >> 32 if modifiers["dir"] == "l" else joined >> count


def look_up(_: Modifiers, a: int, b: int, c: int, table: int) -> int:
    """Run ``lop3``. Bit ``4a + 2b + c`` of the table is the result for those three bits."""
    result = 0
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def permute(modifiers: Modifiers, a: int, b: int, selectors: int) -> int:
    """Run ``prmt``. With no mode, the top bit of a selector asks for the byte's sign."""
    source, result = (b << 32 | a).to_bytes(8, "little"), 0
    for i in range(4):
        if modifiers["mode"]:
            byte = source[_PERMUTATIONS[modifiers["mode"]](selectors % 4, i)]
        else:
            selector = selectors >> 4 * i
            byte = source[selector % 8]
            if selector & 8:
                byte = 0xFF if byte & 0x80 else 0
        result |= byte << 8 * i
    return result


def pack_saturated(modifiers: Modifiers, a: int, b: int, rest: int = 0) -> int:
    """Run ``cvt.pack``, which puts ``b`` lowest, then ``a``, and then the bits of ``rest``."""
    bits = int(modifiers["convert"][1:])
    least = -(1 << bits - 1) if modifiers["convert"].startswith("s") else 0
    high, low = (low_bits(max(least, min(x, least + (1 << bits) - 1)), bits) for x in (a, b))
    return (rest << bits | high) << bits | low
