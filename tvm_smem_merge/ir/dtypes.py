"""The size and the alignment of each dtype in memory."""

from functools import cache

from tvm import DataType

from ..devices import Backend

PACKED_WORD_BITS = 32
"""TVM's CUDA code holds int4 and int1 packed in words."""


@cache
def stored_type(dtype: DataType, backend: Backend) -> DataType:
    """Return the type whose size and alignment an element has in a back end's source."""
    lane, lanes = backend.stored_as(str(dtype.with_lanes(1)), dtype.lanes)
    return DataType(lane).with_lanes(lanes)


@cache
def element_bits(dtype: DataType) -> int:
    """Return the bits that one element takes in memory.

    Integers narrower than a byte are packed, as are 4-bit floats in a vector with an even number of
    lanes. Other narrow types take a byte for each lane.
    """
    is_integer = str(dtype).startswith(("int", "uint"))
    packed = dtype.bits < 8 and (is_integer or (dtype.bits == 4 and dtype.lanes % 2 == 0))
    return (dtype.bits if packed else max(dtype.bits, 8)) * dtype.lanes


@cache
def whole_bytes(dtype: DataType) -> int:
    """Return the bytes in an element, or 0 if it has sub-byte lanes or exactly three lanes."""
    return element_bits(dtype) // 8 if dtype.bits >= 8 and dtype.lanes != 3 else 0


@cache
def natural_alignment(dtype: DataType) -> int:
    """Return the alignment, in bytes, that a load or a store of the whole value needs."""
    bits = element_bits(dtype)
    if bits < 8 * dtype.lanes:
        bits = max(bits, PACKED_WORD_BITS)
    return 1 << (bits // 8 - 1).bit_length()
