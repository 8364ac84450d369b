"""The instructions that copy from global to shared memory without registers, by device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import tvm_ffi
from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...ir import tree
from ...ir.dtypes import whole_bytes
from ...ir.tree import zero
from .chunks import Chunk

_IF_ALIGNED = "tvm_smem_merge.if_aligned"


@dataclass(frozen=True)
class Instruction:
    """``copy`` starts a chunk, and ``wait`` ends a thread's copies."""

    copy: Callable[[Chunk], Stmt]
    wait: Callable[[], list[Stmt]]


def _cp_async(chunk: Chunk) -> Stmt:
    size, steps = chunk.size // chunk.parts, []
    predicate = [chunk.wanted] if chunk.wanted is not None and chunk.otherwise is None else []
    for offset in range(0, chunk.size, size):
        target, source = (_address(element, offset) for element in (chunk.target, chunk.source))
        args = [target, 0, source, 0, size, *predicate]
        steps.append(tirx.call_intrin(chunk.target.ty.dtype, "tirx.s_tir.cp_async_raw", *args))
    copy = tree.sequence([*map(tirx.Evaluate, steps)])
    if chunk.is_wider:
        copy = tirx.AttrStmt(0, _IF_ALIGNED, size, copy)
    if chunk.wanted is None or chunk.otherwise is None:
        return copy
    return tirx.IfThenElse(chunk.wanted, copy, chunk.otherwise)


def with_alignment_tests(kernel: Stmt) -> Stmt:
    """TVM accepts a tensor at any address, so a widened copy falls back to single elements.

    This comes after all analysis, as the fall-back touches just what the copy does.
    """

    def tested(attr: tirx.AttrStmt) -> Stmt:
        if attr.attr_key != _IF_ALIGNED:
            return attr
        steps = [cast(ir.Call, step.value) for step in tree.found(attr.body, tirx.Evaluate)]
        # Before sm_89, FP8StorageLegalize crashes on a pointer that is reinterpreted as a number.
        tensor = steps[0].args[2].args[0].source
        address = tirx.call_pure_extern("uint64", "(uint64_t)", tensor.data)
        is_aligned = address % tirx.Cast("uint64", attr.value) == tirx.const(0, "uint64")
        return tirx.IfThenElse(is_aligned, attr.body, tree.sequence([*map(_by_elements, steps)]))

    return tvm_ffi.structural_map(kernel, (tirx.AttrStmt, tested))


def _by_elements(copy: ir.Call) -> Stmt:
    target, _, source, _, size, *wanted = tree.listed(copy.args)
    target, source, i = target.args[0], source.args[0], ir.Var("i", ir.PrimType("int32"))
    value = tirx.BufferLoad(source.source, [source.indices[0] + i])
    if wanted:
        value = tirx.if_then_else(wanted[0], value, zero(value.ty.dtype))
    store = tirx.BufferStore(target.source, value, [target.indices[0] + i])
    return tirx.For(i, 0, size.value // whole_bytes(value.ty.dtype), tirx.ForKind.SERIAL, store)


def _address(element: ir.TensorLoad, offset: int) -> Expr:
    elements, spare = divmod(offset, whole_bytes(element.ty.dtype))
    address = tirx.address_of(tirx.BufferLoad(element.source, [element.indices[0] + elements]))
    return tirx.handle_add_byte_offset(address, spare) if spare else address


def _commit_and_wait() -> list[Stmt]:
    from tvm.script import tirx as T

    calls: list[ir.Call] = [T.ptx.cp.async_.commit_group(), T.ptx.cp.async_.wait_group(0)]
    return [*map(tirx.Evaluate, calls)]


INSTRUCTIONS = {"cp.async": Instruction(_cp_async, _commit_and_wait)}
"""By the name that a device's memory model gives."""
