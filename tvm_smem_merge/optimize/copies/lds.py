"""AMD's direct loads, ``global_load_lds``. A wave names one place, and lane i lands i steps on.

Until all analysis is done, a load is a ``cp.async`` to its lane's own place, inside an attribute
that says what its wave fills. Loads land in order, so a wait counts those that may be left.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ...analysis.proofs import Axis, IndexProver
from ...analysis.waves import Span, rank
from ...ir import effects, tree
from ...ir.dtypes import whole_bytes
from ...ir.tree import Path
from ...planner import model
from . import instructions

_BY_LANE, _LOADS_LEFT = (f"{effects.OWN_ATTRIBUTE}{each}" for each in ("by_lane", "loads_left"))
_MAX_LOADS_LEFT = 63
# Operands of s_waitcnt on gfx9, by LLVM's AMDGPUBaseInfo: lgkmcnt(0), and vmcnt(0).
_NO_LDS_ACCESS, _NO_LOAD = 0xC07F, 0x0F70


class WaveLoad(NamedTuple):
    """The attribute at ``path`` holds one load to ``target``, and what masked lanes do instead."""

    path: Path
    attribute: tirx.AttrStmt
    target: ir.TensorLoad
    span: Span


def marked(copy: Stmt, span: Span, threads: Sequence[Axis]) -> Stmt:
    """Return a direct copy with what is known of its waves."""
    return tirx.AttrStmt([*span], _BY_LANE, rank(threads), copy)


def wave_loads(kernel: Stmt) -> list[WaveLoad]:
    """Return the marked copies."""
    attributes = ((p, s) for p, s in tree.walk(kernel) if isinstance(s, tirx.AttrStmt))
    return [
        WaveLoad(path, each, _call_in(each).args[0].args[0], Span(*each.node))
        for path, each in attributes
        if each.attr_key == _BY_LANE
    ]


def permuted(
    load: WaveLoad, moved: Callable[[Expr, int], Expr], into: Buffer, prover: IndexProver
) -> Stmt:
    """Return the load into a swizzled buffer. A swizzle is its own inverse, so each lane keeps its
    place, and does the work of the lane whose element now lies there."""
    attribute, unit = load.attribute, whole_bytes(into.ty.dtype.dtype)
    index = prover.inlined(load.target.indices[0])
    step = _call_in(attribute).args[4].value // unit
    partner = attribute.value + tree.cast((moved(index, unit) - index) // step, "int32")
    others: dict[ir.Var, Expr] = {}
    for variable in reversed(tree.find_all(attribute.value, ir.Var)):
        extent = prover.bounds(variable)[1] + 1
        others[variable], partner = (
            tree.cast(partner % extent, variable.ty.dtype),
            partner // extent,
        )

    def in_place(stmt: tirx.Evaluate) -> Stmt:
        call, place = _call_in(stmt), tree.address(into, index)
        return tirx.Evaluate(ir.Call(call.op, [place, *call.args[1:]], ret_ty=call.ty), stmt.span)

    body = tree.substituted(prover.inlined(attribute.body), others)
    return tree.with_children(attribute, [tree.mapped(body, (tirx.Evaluate, in_place))])


def counted(wait: Stmt, groups: int, fills: Stmt, are_fetched: Expr) -> Stmt:
    """Return a wait that leaves some groups of ``fills`` in flight, if they ``are_fetched``."""
    loads = min(groups * _least_loads(fills), _MAX_LOADS_LEFT)
    return tirx.AttrStmt(loads, _LOADS_LEFT, are_fetched, wait) if loads else wait


def finished(kernel: Stmt) -> Stmt:
    """Return the kernel with real loads and waits."""

    def attribute(old: tirx.AttrStmt) -> Stmt:
        if old.attr_key == _LOADS_LEFT:
            return tirx.IfThenElse(old.value, _wait(old.node), old.body)
        if old.attr_key != _BY_LANE:
            return old
        return tree.mapped(old.body, (tirx.Evaluate, lambda copy: _load(copy, old)))

    def event(old: tirx.Evaluate) -> Stmt:
        call = old.value
        name, args = (effects.name_of(call), call.args) if isinstance(call, ir.Call) else ("", [])
        match effects.control_effects(name, args):
            case [model.Commit()]:
                return tirx.Evaluate(0)
            case [model.Wait()]:
                return _wait(0)
        return old

    kernel = instructions.finished(_fenced(kernel), _is_aligned)
    return tree.mapped(kernel, (tirx.AttrStmt, attribute), (tirx.Evaluate, event))


def _is_aligned(pointer: Expr, alignment: int) -> Expr:
    """TVM's passes cannot take a pointer that is reinterpreted as a number."""
    mask = tirx.const(alignment - 1, "int64")
    return tirx.isnullptr(tirx.call_llvm_pure_intrin(pointer.ty, "llvm.ptrmask", pointer, mask))


def _call_in(stmt: Stmt) -> ir.Call:
    return cast(
        ir.Call, next(filter(instructions.is_copy, tree.find_all(stmt, tirx.Evaluate))).value
    )


def _least_loads(stmt: Stmt) -> int:
    """Return how many loads each wave is sure to issue."""
    match stmt:
        case tirx.Evaluate():
            return instructions.is_copy(stmt)
        case tirx.For(extent=tirx.IntImm() as extent) if stmt.step is None:
            return max(extent.value, 0) * _least_loads(stmt.body)
        case tirx.AttrStmt() if stmt.attr_key != instructions.IF_ALIGNED:
            return _least_loads(stmt.body)
        case tirx.SeqStmt():
            return sum(map(_least_loads, tree.children(stmt)))
    return 0


def _fenced(stmt: Stmt) -> Stmt:
    """A load takes another way to LDS than the wave's earlier accesses, so those must be over."""
    marks = [each for each in tree.find_all(stmt, tirx.AttrStmt) if each.attr_key == _BY_LANE]
    if not marks:
        return stmt
    kinds = tirx.BufferStore, tirx.Evaluate
    only_loads = all(
        len(tree.find_all(stmt, kind)) == len(tree.find_all(marks, kind)) for kind in kinds
    )
    if only_loads and not tree.is_kernel(stmt):
        return tirx.SeqStmt([_waitcnt(_NO_LDS_ACCESS), stmt])
    return tree.with_children(stmt, [*map(_fenced, tree.children(stmt))])


def _load(copy: tirx.Evaluate, mark: tirx.AttrStmt) -> Stmt:
    if not instructions.is_copy(copy):
        return copy
    target, _, source, _, size = _call_in(copy).args
    element, wave = target.args[0], Span(*mark.node).size // size.value
    step = size.value // whole_bytes(element.ty.dtype)
    index = element.indices[0] - tree.cast(mark.value % wave * step, element.indices[0].ty.dtype)
    first = tree.address(element.source, index)
    load = tirx.call_llvm_intrin("void", "llvm.amdgcn.global.load.lds", source, first, size, 0, 0)
    # LLVM would join the loads of two divergent arms, and take one arm's place for both. It moves
    # nothing past this call, which becomes no instruction.
    apart = tirx.call_llvm_intrin("void", "llvm.amdgcn.wave.barrier")
    return tirx.SeqStmt([tirx.Evaluate(load, copy.span), tirx.Evaluate(apart)])


def _wait(loads_left: int) -> Stmt:
    return _waitcnt(_NO_LOAD | loads_left & 15 | loads_left >> 4 << 14)


def _waitcnt(operand: int) -> Stmt:
    return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.amdgcn.s.waitcnt", operand))
