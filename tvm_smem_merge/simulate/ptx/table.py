"""Maps each PTX instruction to the function that runs it, and decodes a call's operands."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

from tvm import ir, tirx
from tvm.backend.cuda.ptx import table as tvm_table

from ...errors import CheckError
from ...ir.tree import is_local
from .. import copies
from ..block import Block
from ..intrinsics.common import Call
from ..races.access import Strong
from ..values import element_of
from . import accesses, barriers, bulk, collectives, mbarriers, wgmma
from .arithmetic.table import ARITHMETIC
from .modifiers import require_modelled
from .operands import SINK, Code, Operands, Register, Run, pointer_at

_PATTERNS: dict[str, Run] = {
    **ARITHMETIC,
    r"shfl_sync(_p)?": collectives.shuffle,
    r"vote_sync(_ballot)?": collectives.vote,
    r"match_(any|all)_sync(_p)?": collectives.match,
    r"redux_sync(_bitwise|_f32)?": collectives.reduce,
    r"elect_sync": collectives.elect,
    r"activemask": collectives.active_mask,
    r"movmatrix": collectives.transpose,
    r"ldu?(_vec(256)?)?": accesses.load,
    r"st(_vec(256)?)?": accesses.store,
    r"(atom|red)(_cas|_exch|_vec)?(_half|_f32)?(_noftz)?(_bitbucket)?": accesses.atomic,
    r"cvta(_generic)?": accesses.convert_address,
    r"ldmatrix": accesses.ldmatrix,
    r"stmatrix": accesses.stmatrix,
    r"mma(_f16acc|_f16c_f32d|_int)?": accesses.mma,
    r"cp_async_c[ag](_src_size|_ignore_src)?": accesses.copy,
    r"cp_async_commit_group": lambda given: copies.commit(given.block),
    r"cp_async_wait_group": lambda given: copies.wait(given.block, given.number("group")),
    r"cp_async_wait_all": accesses.wait_all,
    r"cp_async_mbarrier_arrive": mbarriers.arrive_after_copies,
    r"cp_async_bulk(_tensor)?_g2s_(cta|cluster)": bulk.load,
    r"cp(_reduce)?_async_bulk(_tensor)?_s2g|cp_reduce_async_bulk_tensor": bulk.store,
    r"cp_async_bulk_commit_group": bulk.commit,
    r"cp_async_bulk_wait_group": bulk.wait,
    r"mbarrier_init": mbarriers.initialize,
    r"mbarrier_inval": mbarriers.invalidate,
    r"mbarrier_(arrive|expect_tx|complete_tx)(?!.*multicast).*": mbarriers.update,
    r"mbarrier_(test|try)_wait(?!.*report).*": mbarriers.poll,
    r"bar(rier)?_(sync|arrive)(_count)?": barriers.named,
    r"bar(rier)?_red_(popc|pred)(_count)?": barriers.reduce,
    r"bar_warp_sync": collectives.synchronise,
    r"wgmma_(?!b1).*_[rs]s": wgmma.multiply,
    r"wgmma_commit_group": wgmma.commit,
    r"wgmma_fence": wgmma.fence,
    r"wgmma_wait_group": wgmma.wait,
    r"cp_async_bulk(_tensor)?_prefetch": bulk.prefetch,
    r"fence_proxy": lambda given: _proxy_fence(given),
    r"fence": accesses.fence,
    # These have no effect on anything that is simulated.
    r"fence_mbarrier_init|fence_proxy_tensormap_\w+|setmaxnreg|griddepcontrol|applypriority"
    r"|prefetchu?": lambda _: None,
}
INSTRUCTIONS = {
    name: run
    for name in tvm_table.TABLE
    for pattern, run in _PATTERNS.items()
    if re.fullmatch(pattern, name)
}
HOPPER_CALLS: dict[str, Call] = {
    "tirx.cuda.mbarrier_wait": mbarriers.wait,
    "tirx.cuda.mbarrier_wait_acquire_cluster": mbarriers.wait,
    "tirx.cuda.warpgroup_sync": barriers.warpgroup,
    "tirx.cuda.syncthreads_and": partial(barriers.block_vote, "and"),
    "tirx.cuda.syncthreads_or": partial(barriers.block_vote, "or"),
    "tirx.cuda.thread_fence": lambda block, _: block.memory_fence(Strong("sc")),
    "tirx.cuda.wgmma_encode_matrix_descriptor": wgmma.describe,
    "tirx.ptx.addr": lambda block, _, base, by: pointer_at(block, base).moved(block.defined(by), 8),
}
FENCES = "tirx.ptx.fence", "tirx.cuda.thread_fence"
_WAITS = re.compile(
    r"mbarrier_|_bulk_|wgmma|\.bar(rier)?_(sync|arrive|red)|warpgroup_sync|syncthreads_"
)


class Compiler(Protocol):
    """The part of ``Expressions`` that is needed here. Importing it would make a cycle."""

    def compile(self, expr: Any) -> Code: ...
    def place(self, buffer: Any, indices: Any, value: Any, storing: bool) -> Code: ...


def needs_scheduler(call: Any) -> bool:
    """Return whether a call makes its kernel run warp by warp, with vector clocks.

    That is so if it may wait for another warp, orders only some threads, or uses the asynchronous
    proxy. A strong read may poll a flag that another warp is to set.
    """
    name = call.op.name
    if re.fullmatch(r"tirx\.ptx\.(ld|atom)(_.*)?", name):
        words = {str(arg.value) for arg in call.args if isinstance(arg, ir.StringImm)}
        # Relaxed atomics on global memory are common, and order nothing without a fence.
        is_polling = "relaxed" in words and not (".atom" in name and "global" in words)
        return is_polling or bool(words & {"volatile", "acquire", "acq_rel"})
    if name == "tirx.ptx.bar_warp_sync":
        return getattr(call.args[0], "value", None) not in (-1, 0xFFFFFFFF)
    return name in FENCES or bool(_WAITS.search(name))


def instruction(call: Any, compiler: Compiler) -> Code:
    """Return code for a ``T.ptx`` call.

    The call's arguments are the operands, an optional predicate, the modifiers, and one string of
    flags. A flag such as "s2" says that the operand at that position is discarded and left out.
    """
    name, args = call.op.name.removeprefix("tirx.ptx."), list(call.args)
    entry, flags, run = tvm_table.TABLE[name], args[-1].value.split(","), INSTRUCTIONS[name]
    count = len(args) - len(entry.slots) - 1
    modifiers = tvm_table.mods(entry, [str(arg.value) for arg in args[count:-1]])
    require_modelled(name, modifiers)
    predicate = compiler.compile(args[count - 1]) if "pred" in flags else None
    for position in sorted(int(flag[1:]) for flag in flags if re.fullmatch(r"s\d+", flag)):
        args.insert(position, None)
    layout = [row for row in tvm_table.operand_layout(entry, modifiers) if row[2]]
    registers = {}
    for slot, first, lanes in layout:
        operand = args[first : first + lanes]
        if slot.rw != "w" and any(arg is None for arg in operand):
            raise CheckError(f"check does not model T.ptx.{name} with a discarded source")
        # A wgmma holds the registers of its left operand too, so their addresses are needed.
        is_held = name.startswith("wgmma") and slot.name == "a"
        registers[slot.name] = _registers(operand, slot.rw != "r" or is_held, compiler)
    slots = [slot for slot, _, _ in layout]
    types = {slot.name: _type(slot, modifiers) for slot in slots}
    spaces = {slot.name: _space(name, slot, modifiers) for slot in slots if slot.kind == "addr"}
    sources = [slot.name for slot in slots if slot.rw != "w"]
    results = [slot.name for slot in slots if slot.rw != "r"]

    def code(block: Block) -> None:
        given = Operands(block, name, modifiers, registers, types, spaces, sources, results)
        if predicate is None:
            run(given)
            return
        with block.only(block.defined(predicate(block)) != 0) as anyone:
            if anyone:
                run(given)

    return code


def _type(slot: Any, modifiers: dict[str, str]) -> str:
    """Return an operand's PTX type. An address or an immediate has none, and counts as "u32"."""
    return str(tvm_table.operand_type(slot, modifiers)) if slot.kind == "reg" else "u32"


def _space(name: str, slot: Any, modifiers: dict[str, str]) -> str:
    """Return the state space that an address must lie in, or "" if it may lie in any."""
    if name.startswith(("ldmatrix", "stmatrix")):
        return "shared"
    return str(tvm_table.operand_space(slot, modifiers)).partition("::")[0]


def _registers(args: Sequence[Any], needs_places: bool, compiler: Compiler) -> list[Register]:
    """Compile an operand's registers. An argument of None is a sink.

    For speed, consecutive elements of a local buffer become one vector: an accumulator has up to
    128 registers.
    """

    def register(arg: Any) -> Register:
        if arg is None:
            return SINK
        if needs_places and isinstance(arg, ir.TensorLoad):
            place = compiler.place(arg.source, arg.indices, arg, storing=True)
            return Register(compiler.compile(arg), place, element_of(arg))
        return Register(compiler.compile(_without_cvta(arg)), None, None)

    return [*map(register, [_as_vector(args)] if _are_consecutive(args) else args)]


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
