"""Measures the bytes that stock TVM saves by its own reuse, which bound the occupancy policy.

That reuse is off under the flag, so it is tried on a copy of the function where TVM would do it.
The result reaches the merge as an attribute of the function.
"""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm.tirx import PrimFunc, Stmt

from ..ir import tree
from ..ir.sizes import declared_bytes

_SAVED = "tvm_smem_merge.saved_by_stock"


def with_savings(func: PrimFunc, storage_rewrite: Any) -> PrimFunc:
    """Return the function with a record of the bytes that stock TVM saves in each kernel."""
    merge = tvm.get_global_func("s_tir.transform.MergeSharedMemoryAllocations")()
    try:
        stock = merge(storage_rewrite(tvm.IRModule({"main": func})))["main"]
        pairs = zip(_sizes(func.body), _sizes(stock.body), strict=True)
        saved = [a - b if isinstance(a, int) and isinstance(b, int) else 0 for a, b in pairs]
    except (RuntimeError, ValueError):  # stock TVM cannot build it, so it sets no bound
        return func
    return func.with_attr(_SAVED, [max(0, count) for count in saved])


def take_savings(func: PrimFunc) -> tuple[PrimFunc, list[int]]:
    """Return the function without its record, and the savings in the order of its kernels."""
    if _SAVED not in func.attrs:
        return func, []
    return func.without_attr(_SAVED), [int(count) for count in func.attrs[_SAVED]]


def _sizes(stmt: Stmt) -> Iterator[object]:
    """Yield the shared bytes of each kernel in a statement."""
    if tree.is_kernel(stmt):
        yield declared_bytes(stmt)
    else:
        for child in tree.children(stmt):
            yield from _sizes(child)
