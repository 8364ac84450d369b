"""Measures what stock TVM's own reuse reaches, by trying it on a copy of the function.

That reuse is off under the flag. The bytes that it saves bound the occupancy policy, and reach the
merge as an attribute of the function.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm.tirx import PrimFunc, Stmt

from ..errors import warn
from ..ir import tree
from ..ir.sizes import declared_bytes
from ..planner import policy
from .job import Barriers, Outcome

_SAVED = "tvm_smem_merge.saved_by_stock"


def with_savings(func: PrimFunc, storage_rewrite: Any) -> PrimFunc:
    """Return the function with a record of the bytes that stock TVM saves in each kernel."""
    stock = _stock_sizes(func, storage_rewrite)
    if not stock:  # stock TVM cannot build it, so it sets no bound
        return func
    pairs = zip(_sizes(func.body), stock, strict=True)
    saved = [a - b if isinstance(a, int) and isinstance(b, int) else 0 for a, b in pairs]
    return func.with_attr(_SAVED, [max(0, count) for count in saved])


def warn_of_pinned_buffers(func: PrimFunc, outcomes: Sequence[Outcome]) -> None:
    """Warn of each pool that is larger than stock TVM's because a buffer stays live throughout."""
    costly = [i for i, outcome in enumerate(outcomes) if _pins_cost_bytes(outcome)]
    storage_rewrite = tvm.get_global_func("tirx.transform.StorageRewrite")() if costly else None
    stock = _stock_sizes(func, storage_rewrite) if costly else []
    for outcome, theirs in ((outcomes[i], stock[i]) for i in costly if stock):
        if isinstance(theirs, int) and outcome.plan.size > theirs:
            pinned = next(b for b in outcome.given.kernel.buffers if b.pinned and b.size)
            warn(
                f"kernel {outcome.job.name!r} takes {outcome.plan.size:,} bytes, where stock TVM "
                f"takes {theirs:,}. {pinned.name!r} shares no bytes, as {pinned.pinned}. If a "
                "function keeps no pointer once it returns, name it in the option noescape."
            )


def _pins_cost_bytes(outcome: Outcome) -> bool:
    """Return whether a pool would be smaller with no buffer pinned. TIRx has no reuse to beat."""
    kernel = outcome.given.kernel
    is_pinned = any(buffer.pinned and buffer.size for buffer in kernel.buffers)
    if not is_pinned or kernel.symbolic or outcome.job.barriers is Barriers.AUTHOR:
        return False
    unpinned = replace(kernel, buffers=tuple(replace(b, pinned="") for b in kernel.buffers))
    return policy.plan(unpinned, outcome.budget.tolerated).size < outcome.plan.size


def _stock_sizes(func: PrimFunc, storage_rewrite: Any) -> list[object]:
    """Return the shared bytes of each kernel in stock TVM, or nothing if it cannot build them."""
    merge = tvm.get_global_func("s_tir.transform.MergeSharedMemoryAllocations")()
    try:
        return [*_sizes(merge(storage_rewrite(tvm.IRModule({"main": func})))["main"].body)]
    except (RuntimeError, ValueError):
        return []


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
