"""Calls into TVM that skip its Python wrappers, which check more than the calls themselves cost.

A build makes thousands of them. ``tree.py`` gives them their meaning; tests compare each with TVM's
wrapper.
"""

from collections.abc import Callable, Iterable
from typing import Any

from tvm import DataType
from tvm.ir import PrimType
from tvm_ffi import WalkOrder, get_global_func

Callback = tuple[Any, Callable[..., Any]]
"""A class of node, and the function that is called for each such node."""

array_size = get_global_func("ffi.ArraySize")
array_item = get_global_func("ffi.ArrayGetItem")
structural_map = get_global_func("ffi.StructuralMap")
structural_walk = get_global_func("ffi.StructuralWalk")
structural_visit = get_global_func("ffi.StructuralVisit")
visit = get_global_func("ffi.StructuralVisitorVisit")
seq_stmt = get_global_func("tirx.SeqStmt")
call = get_global_func("ir.Call")
buffer_type = get_global_func("tirx.BufferType")
buffer_var = get_global_func("tirx.BufferVar")

POSTORDER = int(WalkOrder.POSTORDER)

_MOST_TYPES = 1024
_dtypes: dict[int, tuple[DataType, PrimType]] = {}


def entries(callbacks: Iterable[Callback]) -> list[tuple[int, Callable[..., Any]]]:
    """Return callbacks in the form that the traversals take."""
    return [(kind.__tvm_ffi_type_info__.type_index, function) for kind, function in callbacks]


def dtype_of(kind: PrimType) -> DataType:
    """Return ``kind.dtype``. TVM has one object for each usual type, so it can be looked up."""
    if (known := _dtypes.get(address := kind.__chandle__())) is None:
        if len(_dtypes) >= _MOST_TYPES:
            _dtypes.clear()
        known = _dtypes[address] = kind.dtype, kind  # kept, so that its address is not reused
    return known[0]
