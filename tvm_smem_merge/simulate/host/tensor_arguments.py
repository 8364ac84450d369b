"""The argument for a parameter of type ``T.TensorMap``, which a caller would encode for a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import ir, tirx

from ..memory import Pointer
from ..ptx.tensor_maps import MAX_RANK, TensorMap, objections
from ..values import element

_FIELDS = "bytes", "dtype", "shape", "box", "swizzle"
_SWIZZLE_BYTES = 0, 32, 64, 128


def tensor_map(tensor: Any, box: Sequence[int], swizzle: int = 0) -> Any:
    """Return the argument that ``check`` takes for a parameter of type ``T.TensorMap``.

    ``box`` is the shape of one copy, with its axes in the order of the numpy array ``tensor``.
    ``swizzle`` is 0, or else the bytes of the box's rows, which must then be 32, 64 or 128. The
    result is a numpy record, so ``numpy.savez`` can store it for ``--inputs``.
    """
    tensor = np.ascontiguousarray(tensor)
    if not len(box) == tensor.ndim <= MAX_RANK:
        raise ValueError(
            f"a box needs an extent for each of the tensor's axes, of which there may be 1 to "
            f"{MAX_RANK}, but it has {len(box)} for {tensor.ndim}"
        )
    for objection in objections(tensor.shape[::-1], tensor.strides[::-1], box[::-1], swizzle):
        raise ValueError(objection)
    row_bytes = box[-1] * tensor.itemsize
    if swizzle not in _SWIZZLE_BYTES or swizzle not in (0, row_bytes):
        raise ValueError(
            f"swizzle must be 0, or the bytes of a box's row if those are 32, 64 or 128, "
            f"but it is {swizzle} for rows of {row_bytes}"
        )
    values = tensor.reshape(-1).view(np.uint8), tensor.dtype.name, tensor.shape, box, swizzle
    parts = [*map(np.asarray, values)]
    layout = [(name, part.dtype, part.shape) for name, part in zip(_FIELDS, parts, strict=True)]
    return np.array(tuple(parts), layout)


def is_tensor_map(parameter: Any) -> bool:
    """Return whether a parameter has the type ``T.TensorMap``."""
    is_pointer = isinstance(parameter.ty, ir.PointerType)
    return is_pointer and isinstance(parameter.ty.element_type, tirx.TensorMapType)


def require_record(name: str, argument: Any) -> Any:
    """Return an argument, or raise ValueError if ``tensor_map`` did not make it."""
    if not isinstance(argument, np.ndarray) or argument.dtype.names != _FIELDS:
        raise ValueError(
            f"{name!r} is a tensor map, which cannot be made up: make it with "
            "tvm_smem_merge.tensor_map, and pass it as an argument or with --inputs"
        )
    return argument


def tensor_of(record: Any) -> Any:
    """Return the array that a record describes."""
    return record["bytes"].view(element(str(record["dtype"])).dtype).reshape(record["shape"])


def decoded(record: Any, base: Pointer) -> TensorMap:
    """Return the tensor map that a record describes, given a pointer to a copy of its array."""
    tensor, result = tensor_of(record), TensorMap()
    result.base, result.kind = base, element(tensor.dtype.name)
    result.extents, result.strides = tensor.shape[::-1], tensor.strides[::-1]
    result.box, result.steps = record["box"].tolist()[::-1], [1] * tensor.ndim
    result.swizzle, result.fills_with_nan = _SWIZZLE_BYTES.index(record["swizzle"]), False
    return result
