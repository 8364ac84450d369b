"""Direct copies, commits and waits, as ``cp.async``. For AMD, ``lds.py`` rewrites them at last."""

from collections.abc import Callable
from functools import reduce
from typing import cast

import tvm_ffi
from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...ir import tree
from ...ir.dtypes import whole_bytes
from ...ir.effects import KILL, OWN_ATTRIBUTE, name_of
from ...ir.tree import zero
from .chunks import Chunk

IF_ALIGNED = f"{OWN_ATTRIBUTE}if_aligned"
_CP_ASYNC = "tirx.s_tir.cp_async_raw"


def start(chunk: Chunk) -> Stmt:
    """Return what starts to copy a chunk."""
    size, steps = chunk.size // chunk.parts, []
    predicate = [chunk.wanted] if chunk.wanted is not None and chunk.otherwise is None else []
    for offset in range(0, chunk.size, size):
        target, source = (_address(element, offset) for element in (chunk.target, chunk.source))
        args = [target, 0, source, 0, size, *predicate]
        steps.append(tirx.call_intrin(chunk.target.ty.dtype, _CP_ASYNC, *args))
    copy = tree.sequence([tirx.Evaluate(step, chunk.span) for step in steps])
    if chunk.tested is not None:
        counts = (tree.cast(count, "uint64") for count in chunk.tested)
        offset = reduce(tirx.BitwiseOr, counts, tirx.const(0, "uint64"))
        copy = tirx.AttrStmt(chunk.alignment, IF_ALIGNED, offset, copy)
    if chunk.wanted is None or chunk.otherwise is None:
        return copy
    return tirx.IfThenElse(chunk.wanted, copy, chunk.otherwise)


AlignmentTest = Callable[[Expr, int], Expr]
"""Gives whether a pointer is a multiple of so many bytes."""


def _on_cuda(pointer: Expr, alignment: int) -> Expr:
    # Before sm_89, FP8StorageLegalize crashes on a pointer that is reinterpreted as a number.
    return _is_multiple(tirx.call_pure_extern("uint64", "(uint64_t)", pointer), alignment)


def _is_multiple(number: Expr, divisor: int) -> Expr:
    return tirx.EQ(number % tirx.const(divisor, "uint64"), tirx.const(0, "uint64"))


def finished(kernel: Stmt, test: AlignmentTest = _on_cuda) -> Stmt:
    """Replace the attributes that the optimisations left for after all analysis."""
    return _with_attributes(_with_tests(kernel, test), KILL, lambda body: body)


def _with_tests(stmt: Stmt, test: AlignmentTest) -> Stmt:
    """TVM accepts a tensor at any address, so a widened copy falls back to single elements.

    That touches just what the copy does. One test serves the outermost statement that only copies,
    as a compiler would turn a short fall-back into predicated instructions, which still take time.
    """
    if not (marked := [a for a in tree.find_all(stmt, tirx.AttrStmt) if a.attr_key == IF_ALIGNED]):
        return stmt
    stores, calls = tree.find_all(stmt, tirx.BufferStore), tree.find_all(stmt, tirx.Evaluate)
    only_copies = (
        not stores and not tree.find_all(stmt, tirx.DeclBuffer) and all(map(is_copy, calls))
    )
    if not only_copies or isinstance(stmt, tirx.SeqStmt) or tree.is_kernel(stmt):
        return tree.with_children(stmt, [_with_tests(s, test) for s in tree.children(stmt)])
    tests = dict.fromkeys(tvm_ffi.StructuralKey(_is_aligned(each, test)) for each in marked)
    fast = _with_attributes(stmt, IF_ALIGNED, lambda body: body)
    slow = _with_attributes(
        stmt, IF_ALIGNED, lambda body: tree.sequence([*map(_by_elements, _steps(body))])
    )
    return tirx.IfThenElse(reduce(tirx.And, (each.key for each in tests)), fast, tree.renewed(slow))


def _with_attributes(stmt: Stmt, key: str, replace: Callable[[Stmt], Stmt]) -> Stmt:
    def replaced(attr: tirx.AttrStmt) -> Stmt:
        return replace(attr.body) if attr.attr_key == key else attr

    return tree.mapped(stmt, (tirx.AttrStmt, replaced))


def is_copy(stmt: tirx.Evaluate) -> bool:
    """Return whether a statement is one step of a direct copy."""
    return isinstance(stmt.value, ir.Call) and name_of(stmt.value) == _CP_ASYNC


def _steps(copy: Stmt) -> list[ir.Call]:
    return [cast(ir.Call, step.value) for step in tree.find_all(copy, tirx.Evaluate)]


def _is_aligned(attr: tirx.AttrStmt, test: AlignmentTest) -> Expr:
    tensor = _steps(attr.body)[0].args[2].args[0].source
    if tree.is_constant(attr.value, 0):
        return test(tensor.data, attr.node)
    offset = attr.value * whole_bytes(tensor.ty.dtype.dtype)
    return tirx.And(test(tensor.data, attr.node), _is_multiple(offset, attr.node))


def _by_elements(copy: ir.Call) -> Stmt:
    """If one buffer's elements are vectors, it goes by those."""
    target, _, source, _, size, *wanted = list(copy.args)
    sides, i = (target.args[0], source.args[0]), ir.Var("i", ir.PrimType("int32"))
    dtype = max((side.ty.dtype for side in sides), key=lambda each: each.lanes)

    def index(side: ir.TensorLoad) -> Expr:
        lanes = dtype.lanes // side.ty.dtype.lanes
        first = side.indices[0] + i * lanes
        return tirx.Ramp(first, tirx.const(1, first.ty.dtype), lanes) if lanes > 1 else first

    value = tirx.BufferLoad(sides[1].source, [index(sides[1])])
    if wanted:
        value = tirx.if_then_else(wanted[0], value, zero(dtype))
    store = tirx.BufferStore(sides[0].source, value, [index(sides[0])])
    return tirx.For(i, 0, size.value // whole_bytes(dtype), tirx.ForKind.SERIAL, store)


def _address(element: ir.TensorLoad, offset: int) -> Expr:
    elements, spare = divmod(offset, whole_bytes(element.ty.dtype))
    address = tree.address(element.source, element.indices[0] + elements)
    return tirx.handle_add_byte_offset(address, spare) if spare else address


def commit() -> Stmt:
    """Return what closes a thread's group of copies."""
    from tvm.script import tirx as T

    return tirx.Evaluate(T.ptx.cp.async_.commit_group())


def wait(in_flight: int) -> Stmt:
    """Return what ends all of a thread's groups but so many of the latest."""
    from tvm.script import tirx as T

    return tirx.Evaluate(T.ptx.cp.async_.wait_group(in_flight))
