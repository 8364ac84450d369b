"""Emits NVIDIA's ``cp.async``, with which each thread copies 4, 8 or 16 aligned bytes."""

from typing import Any

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.ir.prim.expr import CmpExpr
from tvm.script import tirx as T
from tvm.tirx import Stmt

from ....ir import tree
from ....ir.opaque import opaque
from ..async_copies import Annotation, Chunk
from ..nests import as_conditional
from .base import AsyncCopyInstruction, is_multiple, masked


class CpAsync(AsyncCopyInstruction):
    """The async copy of sm_80 and later."""

    def source_alignment(self, size: int) -> int:
        return size

    def copy(self, chunk: Chunk, annotation: Annotation, span: Any) -> Stmt:
        """Start the copy. If the fill is zeros, the instruction itself writes them."""
        destination, source = map(tirx.address_of, (chunk.destination, chunk.source))
        dtype, args = chunk.destination.ty.dtype, [destination, 0, source, 0, annotation.size]

        def instruction(*predicate: Expr) -> Stmt:
            call = tirx.call_intrin(dtype, "tirx.s_tir.cp_async_raw", *args, *predicate)
            return tirx.Evaluate(call, span)

        # That form computes the source's address even where the mask fails. A load in the
        # address, such as of a page table, could then be out of bounds.
        is_address_safe = not tree.find_all(chunk.source.indices, ir.TensorLoad)
        fills = [] if chunk.fill is None else tree.find_all(chunk.fill, tirx.BufferStore)
        if chunk.mask is not None and is_address_safe and all(map(_stores_zero, fills)):
            return instruction(_as_zero_or_one(chunk.mask))
        return masked(chunk, instruction())

    def commit(self) -> Stmt:
        return tirx.Evaluate(T.ptx.cp.async_.commit_group())

    def wait(self, groups: int, copies: int, are_issued: Expr) -> Stmt:
        return tirx.Evaluate(T.ptx.cp.async_.wait_group(groups))

    def is_aligned(self, pointer: Expr, alignment: int) -> Expr:
        # Before sm_89, FP8StorageLegalize crashes on a pointer that is reinterpreted as a number.
        return is_multiple(tirx.call_pure_extern("uint64", "(uint64_t)", pointer), alignment)


def _as_zero_or_one(mask: Expr) -> Expr:
    """Return a mask in a form that TVM's helper takes as it is meant.

    The helper copies only if its predicate equals 1, but in C++ a sum of bools may be 2. And its
    emitter takes any predicate with a field ``value``, such as a cast, for a constant.
    """
    return (
        mask
        if _is_made_of_comparisons(mask)
        else opaque(tirx.Select(mask, tirx.const(1, "int32"), tree.ZERO))
    )


def _is_made_of_comparisons(mask: Expr) -> bool:
    if isinstance(mask, tirx.And | tirx.Or | tirx.Not) or as_conditional(mask):
        return all(map(_is_made_of_comparisons, tree.operands(mask)))
    return isinstance(mask, CmpExpr | tirx.IntImm)


def _stores_zero(store: tirx.BufferStore) -> bool:
    """Return whether all the bits that are stored are zero, which those of -0.0 are not."""
    value = store.value.value if isinstance(store.value, tirx.Broadcast) else store.value
    return isinstance(value, tirx.IntImm | tirx.FloatImm) and str(value.value) in ("0", "0.0")
