"""The room that a value of each dtype takes in memory."""

from functools import cache

from tvm import DataType

PACKED_WORD_BITS = 32
"""TVM's CUDA code holds int4 and int1 packed in words."""


@cache
def element_bits(dtype: DataType) -> int:
    """Return the room that one element takes. Narrow floats are stored a byte each, but for
    vectors of 4-bit ones."""
    is_integer = str(dtype).startswith(("int", "uint"))
    packed = dtype.bits < 8 and (is_integer or (dtype.bits == 4 and dtype.lanes % 2 == 0))
    return (dtype.bits if packed else max(dtype.bits, 8)) * dtype.lanes


@cache
def whole_bytes(dtype: DataType) -> int:
    """Return the bytes in a scalar or vector, or 0 if its lanes do not start on bytes."""
    return element_bits(dtype) // 8 if dtype.bits >= 8 and dtype.lanes != 3 else 0


@cache
def natural_alignment(dtype: DataType) -> int:
    """Return the alignment, in bytes, that a load or a store of the whole value needs."""
    bits = element_bits(dtype)
    if bits < 8 * dtype.lanes:
        bits = max(bits, PACKED_WORD_BITS)
    return 1 << (bits // 8 - 1).bit_length()
