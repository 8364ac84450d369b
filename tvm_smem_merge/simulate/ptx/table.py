"""Maps each PTX instruction to the function that runs it, and decodes a call's operands."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tvm import ir, tirx
from tvm.backend.cuda.ptx import table as tvm_table

from ...errors import CheckError
from ...ir.tree import is_local
from ..block import Block
from ..intrinsics.common import Call
from ..values import element_of
from . import accesses, bulk, groups, mbarriers, wgmma
from .operands import Code, Operands, Register, pointer_at

Run = Callable[[Operands], None]

_PATTERNS: dict[str, Run] = {
    r"ldu?(_vec(256)?)?": accesses.load,
    r"st(_vec(256)?)?": accesses.store,
    r"(atom|red)(_cas|_exch|_vec)?(_half|_f32)?(_noftz)?(_bitbucket)?": accesses.atomic,
    r"ldmatrix": accesses.ldmatrix,
    r"stmatrix": accesses.stmatrix,
    r"mma(_f16acc|_f16c_f32d|_int)?": accesses.mma,
    r"cp_async_c[ag](_src_size|_ignore_src)?": accesses.copy,
    r"cp_async_commit_group": lambda given: given.block.commit(),
    r"cp_async_wait_group": lambda given: given.block.wait(given.number("group")),
    r"cp_async_wait_all": accesses.wait_all,
    r"cp_async_mbarrier_arrive": mbarriers.arrive_after_copies,
    r"cp_async_bulk(_tensor)?_g2s_(cta|cluster)": bulk.load,
    r"cp(_reduce)?_async_bulk(_tensor)?_s2g|cp_reduce_async_bulk_tensor": bulk.store,
    r"cp_async_bulk_commit_group": lambda given: groups.commit(given.block, "bulk"),
    r"cp_async_bulk_wait_group": lambda g: groups.wait(g.block, "bulk", g.number("group")),
    r"mbarrier_init": mbarriers.initialize,
    r"mbarrier_inval": mbarriers.invalidate,
    r"mbarrier_(arrive|expect_tx|complete_tx)(?!.*multicast).*": mbarriers.update,
    r"mbarrier_(test|try)_wait(?!.*report).*": mbarriers.poll,
    r"bar(rier)?_(sync|arrive)(_count)?": mbarriers.named_barrier,
    r"bar_warp_sync": lambda given: given.block.warps.sync(given.block.threads),
    r"wgmma_(?!b1).*_[rs]s": wgmma.multiply,
    r"wgmma_commit_group": lambda given: groups.commit(given.block, "wgmma"),
    r"wgmma_wait_group": wgmma.wait,
    r"fence_proxy": lambda given: _proxy_fence(given),
    # These have no effect on anything that is simulated.
    r"fence|fence_mbarrier_init|fence_proxy_tensormap_\w+|wgmma_fence|setmaxnreg|griddepcontrol"
    r"|(cp_async_bulk(_tensor)?_)?prefetchu?": lambda _: None,
}
INSTRUCTIONS = {
    name: run
    for name in tvm_table.TABLE
    for pattern, run in _PATTERNS.items()
    if re.fullmatch(pattern, name)
}
HOPPER_CALLS: dict[str, Call] = {
    "tirx.cuda.mbarrier_wait": mbarriers.wait,
    "tirx.cuda.warpgroup_sync": mbarriers.warpgroup_barrier,
    "tirx.cuda.wgmma_encode_matrix_descriptor": wgmma.describe,
    "tirx.cuda.wgmma_noop_barrier": lambda *_: None,
    "tirx.ptx.addr": lambda block, _, base, by: pointer_at(block, base).moved(block.defined(by), 8),
}
_PLAIN_FLAG = re.compile(r"|pred|keep|p\d+")


class Compiler(Protocol):
    """The part of ``Expressions`` that is needed here. Importing it would make a cycle."""

    def compile(self, expr: Any) -> Code: ...
    def place(self, buffer: Any, indices: Any, value: Any, storing: bool) -> Code: ...


def needs_scheduler(name: str) -> bool:
    """Return whether a call may wait for another warp, or use the asynchronous proxy."""
    return bool(
        re.search(r"mbarrier_|_bulk_|wgmma|\.bar(rier)?_(sync|arrive)|warpgroup_sync", name)
    )


def instruction(call: Any, compiler: Compiler) -> Code:
    """Return code for a ``T.ptx`` call.

    The call's arguments are the operands, an optional predicate, the modifiers, and one string of
    flags.
    """
    name, args = call.op.name.removeprefix("tirx.ptx."), list(call.args)
    entry, flags, run = tvm_table.TABLE[name], args[-1].value.split(","), INSTRUCTIONS[name]
    if not all(map(_PLAIN_FLAG.fullmatch, flags)):
        raise CheckError(f"check does not model T.ptx.{name} with a discarded result")
    count = len(args) - len(entry.slots) - 1
    modifiers = tvm_table.mods(entry, [str(arg.value) for arg in args[count:-1]])
    registers = {
        slot.name: _registers(args[first : first + lanes], slot.rw != "r", compiler)
        for slot, first, lanes in tvm_table.operand_layout(entry, modifiers)
    }
    predicate = compiler.compile(args[count - 1] if "pred" in flags else tirx.const(True))

    def code(block: Block) -> None:
        with block.only(block.defined(predicate(block)) != 0) as anyone:
            if anyone:
                run(Operands(block, modifiers, registers))

    return code


def _registers(args: Sequence[Any], is_assigned: bool, compiler: Compiler) -> list[Register]:
    """Compile an operand's registers.

    For speed, consecutive elements of a local buffer become one vector: an accumulator has up to
    128 registers.
    """
    args = [_as_vector(args)] if _are_consecutive(args) else [*map(_without_cvta, args)]
    if not is_assigned:
        return [Register(compiler.compile(arg), None, None) for arg in args]
    if not all(isinstance(arg, ir.TensorLoad) for arg in args):
        raise CheckError("check models only elements of buffers as an instruction's results")
    places = (compiler.place(arg.source, arg.indices, arg, storing=True) for arg in args)
    return [*map(Register, map(compiler.compile, args), places, map(element_of, args))]


def _are_consecutive(args: Sequence[Any]) -> bool:
    """Return whether these are more than four consecutive elements of one local buffer."""
    if len(args) <= 4 or not all(isinstance(arg, ir.TensorLoad) for arg in args):
        return False
    indices = [getattr(arg.indices[0], "value", None) for arg in args]
    is_one_local = all(arg.source.same_as(args[0].source) for arg in args) and is_local(
        args[0].source
    )
    return (
        is_one_local
        and isinstance(indices[0], int)
        and indices == [*range(indices[0], indices[0] + len(args))]
    )


def _as_vector(args: Sequence[Any]) -> Any:
    return tirx.BufferLoad(args[0].source, [tirx.Ramp(args[0].indices[0], 1, len(args))])


def _without_cvta(arg: Any) -> Any:
    """Strip ``cvta_generic_to_shared`` from an address, so that it stays a ``Pointer``."""
    is_cvta = isinstance(arg, ir.Call) and arg.op.name == "tirx.cuda.cvta_generic_to_shared"
    return arg.args[0] if is_cvta else arg


def _proxy_fence(given: Operands) -> None:
    if given.modifiers["proxykind"] == "async" and given.modifiers["space"] != "global":
        given.block.warps.fence(given.block.threads)
