"""Describes what calls do to memory and to synchronisation.

``_TABLE`` lists the intrinsics whose accesses we know, by pointer operand. ``ptx.py`` decodes calls
of ``T.ptx`` and describes Hopper's asynchronous instructions, and ``pointers.py`` knows the calls
that only compute addresses. Any other call that is given a pointer is assumed to read and write
through it at any time, so its buffer shares no bytes.

The table covers accesses only. Other questions, such as whether a call shuffles or synchronises
part of a block, are answered by matching its name, or a foreign function's source. Those patterns
can miss a new intrinsic. A few calls are also recognised by name where they matter, as in
``analysis/indices.py`` and ``analysis/walk.py``.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from tvm import ir, tirx
from tvm.ir import Expr

from ..planner import model
from . import ptx
from .dtypes import natural_alignment
from .tree import find_all

STOCK_ALIGNMENT = 64
"""TVM's default alignment of a buffer, which foreign code may rely on."""

OWN_ATTRIBUTE = "tvm_smem_merge."
"""The prefix of the attributes that optimisations add, which are lowered after all analysis."""
KILL = f"{OWN_ATTRIBUTE}kill"
"""An attribute that marks a buffer's contents as dead. Its value is the buffer's position."""
KNOWN_VALUE = f"{OWN_ATTRIBUTE}known_value"
"""An attribute that gives the value of its variable, whose binding computes it in another way."""
DIRECT_COPY, COMMIT, WAIT = (f"{OWN_ATTRIBUTE}{name}" for name in ("direct_copy", "commit", "wait"))
"""The attributes for async copies and their groups. See optimize/copies/async_copies.py."""
THREAD_INVARIANT = "tirx.tvm_thread_invariant"
OPAQUE = f"{OWN_ATTRIBUTE}opaque"
"""The name of the function that wraps a value in ``opaque.py``."""

Arguments = Sequence[Any]
Event = model.Barrier | model.Commit | model.Wait | model.Kill
Jump = Literal["break", "continue", "return"]
Completion = Literal["return", "group", "token", "unknown"]
"""When an access is complete: when the call returns, at the wait for its commit group, at a wait
on a token such as an mbarrier, or at an unknown time."""


@dataclass(frozen=True)
class Operand:
    """What a call does through one pointer.

    If ``width`` is not 0, the call accesses that many bytes on each of ``rows`` rows, provided that
    ``predicate`` holds. ``skip`` is the position of the argument that gives the first row's offset
    in elements, and ``stride`` that of the argument that gives the elements between rows.
    ``lanes``, if given, is how many threads of a warp supply an address. If ``is_bound``, the call
    stays within those bytes, but need not access them as a load or a store would.
    """

    reads: bool = False
    writes: bool = False
    completion: Completion = "return"
    alignment: int = 1
    width: int = 0
    skip: int | None = None
    rows: int = 1
    stride: int | None = None
    lanes: int | None = None
    predicate: Expr | None = None
    is_bound: bool = False
    is_atomic: bool = False


_Rule = Callable[[Arguments, int], Operand]
"""Makes an Operand from a call's arguments and the bytes in an element, which is 0 if unknown."""
_READ, _WRITE, _UPDATE = Operand(reads=True), Operand(writes=True), Operand(True, True)
_ASYNC_READ = replace(_READ, completion="group")
_ASYNC_WRITE = replace(_WRITE, completion="group")
_ANY = -1
"""In a row of the table, the key of a rule that applies to every argument."""


def _fragment(effect: Operand) -> _Rule:
    """Return the rule for a load or a store of a wmma fragment."""

    def rule(args: Arguments, element: int) -> Operand:
        m, n, k = (size.value for size in args[1:4])
        shapes = {"wmma.matrix_a": (m, k), "wmma.matrix_b": (k, n)}
        rows, columns = shapes.get(args[0].ty.storage_scope, (m, n))
        if args[7].value == "col_major":
            rows, columns = columns, rows
        return replace(effect, alignment=32, width=columns * element, rows=rows, stride=6)

    return rule


def _ldmatrix(args: Arguments, element: int) -> Operand:
    # To transpose elements that are not 16 bits wide, TVM loads them one by one instead.
    width = 16 if element == 2 or not args[0].value else 0
    return replace(_READ, alignment=16, width=width, skip=6, lanes=8 * args[1].value)


def _raw_copy(effect: Operand, skip: int) -> _Rule:
    """Return the rule for one side of ``cp_async_raw``.

    If its predicate is false, the copy reads nothing but still writes zeros. So only the read has a
    predicate.
    """

    def rule(args: Arguments, _: int) -> Operand:
        predicate = args[5] if effect.reads and len(args) > 5 else None
        return replace(
            effect, alignment=args[4].value, width=args[4].value, skip=skip, predicate=predicate
        )

    return rule


def _ptx_copy(name: str, effect: Operand) -> _Rule:
    """Return the rule for one side of a ``cp.async`` that is written with ``T.ptx``."""
    return lambda args, _: replace(
        effect, alignment=args[2].value, width=args[2].value, predicate=_predicate(name, args)
    )


def _ptx_access(name: str, effect: Operand) -> _Rule:
    """Return the rule for ``ld``, ``st``, ``ldmatrix`` or ``stmatrix``.

    The first two move one vector of their type, and the others move rows of 16 bytes.
    """

    def rule(args: Arguments, _: int) -> Operand:
        instruction = ptx.decoded(f"tirx.ptx.{name}", args)
        if not instruction or instruction.has_sinks:
            return _somewhere(effect)(args, 0)
        modifiers, lanes = instruction.modifiers, None
        width = int(re.sub(r"\D", "", modifiers["type"])) // 8 * int(modifiers.get("vec", "v1")[1:])
        if "num" in modifiers:
            width, lanes = 16, 8 * int(modifiers["num"][1:])
        return replace(
            effect, alignment=width, width=width, lanes=lanes, predicate=instruction.predicate
        )

    return rule


def _somewhere(effect: Operand, alignment: int = 16) -> _Rule:
    """Return the rule for an access whose bytes are unknown, such as an atomic or a masked one.

    It is aligned for the widest value among its arguments, whatever the type of its pointer.
    """

    def rule(args: Arguments, _: int) -> Operand:
        values = (arg.ty.dtype for arg in args if isinstance(arg.ty, ir.PrimType))
        return replace(effect, alignment=max([alignment, *map(natural_alignment, values)]))

    return rule


def _atomic(args: Arguments, element: int) -> Operand:
    """Return the operand of an atomic, which is as wide as its element or its widest value."""
    operand = _somewhere(_UPDATE, alignment=1)(args, element)
    return replace(operand, width=max(operand.alignment, element), is_bound=True, is_atomic=True)


def _sized_copy(args: Arguments, element: int) -> Operand:
    """Return the destination of a ``cp.async`` that may read fewer bytes than it writes."""
    width = args[2].value if isinstance(args[2], tirx.IntImm) else 0
    return replace(_somewhere(_ASYNC_WRITE)(args, element), width=width, is_bound=True)


def _tile(effect: Operand, side: int, stride: int) -> _Rule:
    """Return the rule for a warp's square tile, given the positions of its side and its stride."""

    def rule(args: Arguments, element: int) -> Operand:
        operand, sides = _somewhere(effect)(args, element), list(args)[side : side + 2]
        if not all(isinstance(each, tirx.IntImm) for each in sides):
            return operand
        rows = max(each.value for each in sides)
        return replace(operand, width=rows * element, rows=rows, stride=stride, is_bound=True)

    return rule


def _rows(names: str, rules: dict[int, _Rule]) -> dict[str, dict[int, _Rule]]:
    """Return the same row of the table for each of some space-separated names."""
    return {f"tirx.{name}": rules for name in names.split()}


_TABLE = {
    **_rows("tvm_load_matrix_sync", {5: _fragment(_READ)}),
    **_rows("tvm_store_matrix_sync", {5: _fragment(_WRITE)}),
    **_rows("ptx_legacy.ldmatrix", {5: _ldmatrix}),
    **_rows("s_tir.cp_async_raw", {0: _raw_copy(_ASYNC_WRITE, 1), 2: _raw_copy(_ASYNC_READ, 3)}),
    **{
        name: {0: _ptx_copy(name, _ASYNC_WRITE), 1: _ptx_copy(name, _ASYNC_READ)}
        for name in ("tirx.ptx.cp_async_ca", "tirx.ptx.cp_async_cg")
    },
    **_rows(
        "ptx.cp_async_ca_src_size ptx.cp_async_ca_ignore_src "
        "ptx.cp_async_cg_src_size ptx.cp_async_cg_ignore_src",
        {0: _sized_copy},
    ),
    **{f"tirx.ptx.{n}": {_ANY: _ptx_access(n, _READ)} for n in ("ld", "ld_vec", "ldmatrix")},
    **{f"tirx.ptx.{n}": {_ANY: _ptx_access(n, _WRITE)} for n in ("st", "st_vec", "stmatrix")},
    **_rows("simdgroup_load", {_ANY: _tile(_READ, side=4, stride=3)}),
    **_rows("simdgroup_store", {_ANY: _tile(_WRITE, side=4, stride=3)}),
    **_rows("mma_store mma_store_legacy", {_ANY: _tile(_WRITE, side=0, stride=5)}),
    **_rows("masked_load", {_ANY: _somewhere(_READ)}),
    **_rows("masked_store", {_ANY: _somewhere(_WRITE)}),
    **_rows("atomic_add cuda.atomic_add cuda.atomic_cas", {_ANY: _atomic}),
    **_rows("cuda.cta_reduce", {_ANY: _somewhere(_UPDATE, alignment=1)}),
}
_MAX_OPERANDS = {"tirx.s_tir.cp_async_raw": 6, "tirx.ptx_legacy.ldmatrix": 7}
_MATRIX_OPERATIONS = {
    "tirx.tvm_load_matrix_sync",
    "tirx.tvm_mma_sync",
    "tirx.ptx_legacy.ldmatrix",
    "tirx.ptx_legacy.mma",
    "tirx.tvm_access_ptr",
    "tirx.type_annotation",
    "tirx.buffer_data",
}
_PURE_FOREIGN = "tirx.call_pure_extern"
_FOREIGN = {"tirx.call_extern", _PURE_FOREIGN, "tirx.cuda.func_call", ""}
_BUILT_IN_ATOMICS = re.compile(
    r"atomic(Add|Sub|Exch|Min|Max|Inc|Dec|CAS|And|Or|Xor)(_block|_system)?"  # CUDA
    r"|atom(ic)?_(add|sub|xchg|min|max|inc|dec|cmpxchg|and|or|xor)"  # OpenCL
)
# These write one value through each pointer, by CUDA's Math API and the OpenCL C specification.
_BUILT_IN_MATH = re.compile(r"(__)?(sincos(pi)?|frexp|modf|remquo)f?|fract|lgamma_r")
_BUILT_IN_MEMORY = re.compile(r"mem(cpy|set)|v(load|store)a?(_half)?\d*(_rt[ezpn])?")
_PTX_ATOMICS = {f"tirx.ptx.{name}" for name in ("atom", "atom_cas", "atom_exch", "red")}
# The modifiers of T.ptx that change nothing about which bytes are used, or when.
_PLAIN_MODIFIER = re.compile(
    r"|async|commit_group|wait_group|wait_all|sync|aligned|m8n8|x[124]|trans|weak|volatile|nc"
    r"|global|local|shared(::cta)?|c[agsv]|lu|w[bt]|L[12]::\w+|v[24]|[busf]\d+"
)
_SYNCS_PART_OF_A_BLOCK = re.compile(
    r"mbarrier|\bbar(rier)?[._](sync|arrive|red|cluster)|warpgroup_sync|cluster_sync|wait_until"
    r"|setmaxnreg"
)
# The calls that cannot wait for, or signal to, another block. A global barrier is the exception.
_STAYS_IN_THE_BLOCK = re.compile(
    r"tvm_(storage_sync|warp_\w+|b?mma_sync|fill_fragment|access_ptr|(load|store)_matrix_sync)"
    r"|cuda\.(cta_sync|warp_sync|warp_reduce|cta_reduce|thread_rank|elect_sync|__shfl\w*)"
    r"|(metal\.simd|webgpu\.subgroup)_shuffle\w*|(make_filled_)?simdgroup_\w+|mma_(fill|store)\w*"
    r"|ptx_legacy\.\w+|ptx\.(mma\w*|ldmatrix|stmatrix|shfl\w*|mov\w*|cvt\w*)"
    r"|(break|continue)_loop|thread_return|type_annotation|buffer_data|isfinite|isinf|ctpop"
)
_NAMES: dict[int, str] = {}
_PURE_EFFECTS = (0, 1)  # kExprAnnotation and kPure
_JUMPS: dict[str, Jump] = {
    "tirx.break_loop": "break",
    "tirx.continue_loop": "continue",
    "tirx.thread_return": "return",
}
_JUMP_NODES: dict[type, Jump] = {
    tirx.Break: "break",
    tirx.Continue: "continue",
    tirx.Return: "return",
}


def name_of(call: ir.Call) -> str:
    """Return the name of the intrinsic that is called, or "" if the callee is not an intrinsic."""
    if type(op := call.op) is not ir.Op:
        return ""
    if (name := _NAMES.get(handle := op.__chandle__())) is None:  # an Op is never freed
        name = _NAMES[handle] = "".join(op.name)  # TVM's own strings are slow to hash and compare
    return name


def is_pure(node: ir.Node | Sequence[ir.Node]) -> bool:
    """Return whether every call in ``node`` is a pure function of its arguments."""
    return all(map(is_function, find_all(node, ir.Call)))


def is_function(call: ir.Call) -> bool:
    """Return whether a call has no side effects and depends only on its arguments.

    TVM's purity attribute is not enough: it is also set on target-specific intrinsics that read the
    device's state, such as the thread's rank.
    """
    name = name_of(call)
    if moves_pointer(name, call.args) or is_opaque(name, call.args):
        return True
    is_portable = name.count(".") == 1 and not re.search("extern|intrin|warp", name)
    return is_portable and call.op.get_attr("TCallEffectKind") in _PURE_EFFECTS


def moves_pointer(name: str, args: Arguments) -> bool:
    """Return whether a call is the helper through which TIRx's tile copies move a pointer."""
    return name == "tirx.cuda.func_call" and args[0].value == "tvm_builtin_pointer_offset"


def is_opaque(name: str, args: Arguments) -> bool:
    """Return whether a call is our own wrapper, which hides a value from TVM's simplifier."""
    return name == _PURE_FOREIGN and args[0].value == OPAQUE


def is_shuffle(name: str) -> bool:
    """Return whether an intrinsic returns a value from another lane of the warp."""
    return "shuffle" in name


def moves_registers(name: str) -> bool:
    """Return whether an instruction only moves values between registers, in a thread or a warp."""
    return name.startswith(("tirx.ptx.mov", "tirx.ptx.shfl"))


def may_sync_externally(name: str, args: Arguments, uses_global_memory: bool) -> bool:
    """Return whether a call with side effects may wait for, or signal to, another block.

    Fences and unknown calls may. A known access may only if it is to global memory, where it could
    be reading or setting a flag.
    """
    if _STAYS_IN_THE_BLOCK.fullmatch(name.removeprefix("tirx.")) or name == _PURE_FOREIGN:
        return name == "tirx.tvm_storage_sync" and args[0].value == "global"
    is_access = _is_built_in_atomic(name, args) or (name in _TABLE and _is_understood(name, args))
    return uses_global_memory or not is_access


def operand_at(position: int, name: str, args: Arguments, element: int) -> Operand:
    """Return what a call does through the pointer at ``position``.

    An unknown call is assumed to read and write through it at any later time.
    """
    if _is_built_in_atomic(name, args):
        return _atomic(args, element)
    if _BUILT_IN_MATH.fullmatch(callee := callee_of(name, args)):
        return replace(_WRITE, alignment=max(element, 1), width=element, is_bound=True)
    if _BUILT_IN_MEMORY.fullmatch(callee):
        return _somewhere(_UPDATE)(args, element)
    rules = _TABLE.get(name, {})
    if (rule := rules.get(position, rules.get(_ANY))) and _is_understood(name, args):
        return rule(args, element)
    alignment = ptx.alignment_at(position, name, args) or STOCK_ALIGNMENT
    is_atomic = name in _PTX_ATOMICS
    return replace(_UPDATE, completion="unknown", alignment=alignment, is_atomic=is_atomic)


def operand_of(step: ptx.Operation, position: int, name: str, args: Arguments) -> Operand:
    """Return what an asynchronous operation does through the pointer at ``position``."""
    alignment = ptx.alignment_at(position, name, args) or 1
    if position == step.mbarrier:
        updates = step.kind != "init"
        return Operand(updates, True, "return", alignment, 8, is_bound=True, is_atomic=updates)
    if position != step.memory:
        return operand_at(position, name, args, 0)
    width = step.bytes.value if isinstance(step.bytes, tirx.IntImm) else 0
    return Operand(
        reads=step.kind == "store",
        writes=step.kind == "load",
        completion="token",
        alignment=alignment,
        width=width,
        predicate=step.predicate,
    )


def why_unknown(call: ir.Call) -> str:
    """Return the reason, for the report, why a pointer given to this call cannot be tracked."""
    if function := foreign_name(call):
        return f"its pointer escapes through {function}"
    return f"its pointer is handed to {script_name(name_of(call))}"


def script_name(name: str) -> str:
    """Return an intrinsic's name roughly as it is spelled in TVMScript."""
    return f"T.{name.removeprefix('tirx.')}"


def is_asynchronous(name: str) -> bool:
    """Return whether an intrinsic or an attribute starts, commits or waits for copies."""
    return "cp_async" in name or name.startswith("async_")


def ignores_pointer_types(name: str) -> bool:
    """Return whether an intrinsic takes its pointers as bare addresses."""
    return name.startswith("tirx.ptx.") or name == "tirx.cuda.cvta_generic_to_shared"


def proxy_fence() -> tirx.Stmt:
    """Return the fence between a thread's ordinary accesses and later asynchronous ones."""
    from tvm.script import tirx as T

    return tirx.Evaluate(T.ptx.fence.proxy.async_.shared__cta())


def is_matrix_product(name: str) -> bool:
    """Return whether an intrinsic runs on the tensor cores."""
    return bool(re.search(r"[._](wg)?mma(_sync|_async|_sp)?$|multiply_accumulate", name))


def is_matrix_operation(name: str) -> bool:
    """Return whether an intrinsic only points to, loads or multiplies a warp's matrices."""
    return name in _MATRIX_OPERATIONS


def assigned_operands(name: str, args: Arguments) -> list[ir.TensorLoad]:
    """Return the buffer elements among the arguments that the call may assign to.

    C++ may take an element by reference, and PTX may use it as an output register.
    """
    if name.startswith("tirx.ptx."):
        writes = ptx.may_assign_operands(name)
    else:
        is_known = _is_built_in(name, args) or moves_pointer(name, args)
        writes = name in _FOREIGN and name != _PURE_FOREIGN and not is_known
    return [arg for arg in args if type(arg) is ir.TensorLoad] if writes else []


def takes_values(name: str, args: Arguments, result_is_used: bool) -> bool:
    """Return whether a foreign call looks like arithmetic, which assigns to none of its operands.

    Its result is used, and its source, if it has one, declares no reference.
    """
    has_reference = name == "tirx.cuda.func_call" and "&" in args[-1].value.partition("{")[0]
    return name in _FOREIGN and result_is_used and not has_reference


def warp_barrier(name: str, args: Arguments) -> model.WarpBarrier | None:
    """Return the barrier of each warp that a call amounts to, if any.

    CUDA's code generator emits nothing for TVM's own form.
    """
    if name == "tirx.tvm_storage_sync" and args[0].value == "warp":
        return model.WarpBarrier(volatile_only=True)
    return model.WarpBarrier() if name == "tirx.cuda.warp_sync" else None


def syncs_part_of_a_block(name: str, args: Arguments, result_is_used: bool) -> bool:
    """Return whether a call may synchronise only some of the block's threads.

    An intrinsic is judged by its name, and a foreign function by its source. One with no source is
    assumed to synchronise, unless it is pure, is built in, or looks like arithmetic: its
    result is used and it takes no pointer.
    """
    if name not in _FOREIGN:
        is_known = name not in _TABLE or _is_understood(name, args)
        return not is_known or _mentions_partial_sync(name)
    if name == "tirx.cuda.func_call":
        source = args[-1].value.replace(f"{args[0].value}(", "(")
        return _mentions_partial_sync(source)
    if name == _PURE_FOREIGN or _is_built_in(name, args):
        return False
    return not result_is_used or any(isinstance(arg.ty, ir.PointerType) for arg in args)


@lru_cache(1024)
def _mentions_partial_sync(text: str) -> bool:
    return bool(_SYNCS_PART_OF_A_BLOCK.search(text))


def _is_built_in_atomic(name: str, args: Arguments) -> bool:
    return bool(_BUILT_IN_ATOMICS.fullmatch(callee_of(name, args)))


def _is_built_in(name: str, args: Arguments) -> bool:
    """Return whether a call is to one of the language's own functions that take pointers."""
    patterns = _BUILT_IN_ATOMICS, _BUILT_IN_MATH, _BUILT_IN_MEMORY
    return any(pattern.fullmatch(callee_of(name, args)) for pattern in patterns)


def callee_of(name: str, args: Arguments) -> str:
    """Return the name of the external function that is called, or "" for any other call."""
    return str(args[0].value) if name in ("tirx.call_extern", _PURE_FOREIGN) else ""


def llvm_name(call: ir.Call) -> str:
    """Return the name of the LLVM intrinsic that is called, or "" for any other call."""
    if name_of(call) not in ("tirx.call_llvm_intrin", "tirx.call_llvm_pure_intrin"):
        return ""
    from tvm.target import codegen

    return str(codegen.llvm_get_intrinsic_name(call.args[0].value))


def foreign_name(call: ir.Call) -> str:
    """Return the name by which a user knows a foreign function, or "" for an intrinsic."""
    if isinstance(call.op, ir.GlobalVar):
        return str(call.op.name_hint)
    return str(call.args[0].value) if name_of(call) in _FOREIGN - {""} else ""


def _is_understood(name: str, args: Arguments) -> bool:
    """Return whether a call has only the operands and the modifiers that its row allows for."""
    if not name.startswith("tirx.ptx."):
        return len(args) <= _MAX_OPERANDS.get(name, len(args))
    instruction = ptx.decoded(name, args)
    return instruction is not None and all(
        map(_PLAIN_MODIFIER.fullmatch, instruction.modifiers.values())
    )


def _predicate(name: str, args: Arguments) -> Expr | None:
    """Return the ``pred=`` of a call of T.ptx."""
    instruction = ptx.decoded(name, args)
    return instruction.predicate if instruction else None


def control_effects(name: str, args: Arguments) -> list[Event | Jump]:
    """Return the barriers, commits, waits or jumps that a call statement amounts to.

    A predicated commit or wait is ignored. That is safe, as its copies then count as in flight for
    longer.
    """
    is_ptx = name.startswith("tirx.ptx.cp_async")
    if is_ptx and (not _is_understood(name, args) or _predicate(name, args) is not None):
        return []
    match name:
        case "tirx.tvm_storage_sync" if args[0].value.startswith("shared"):
            return [model.Barrier()]
        case "tirx.cuda.cta_sync":
            return [model.Barrier()]
        case "tirx.ptx.cp_async_commit_group":
            return [model.Commit()]
        case "tirx.ptx.cp_async_wait_group" if isinstance(args[0], tirx.IntImm):
            return [model.Wait(args[0].value)]
        case "tirx.ptx.cp_async_wait_all":
            return [model.Commit(), model.Wait(0)]
    return [_JUMPS[name]] if name in _JUMPS else []


def jump_of(stmt: tirx.Stmt) -> Jump | None:
    """Return the jump that a statement makes, whether it is a node of its own or a call."""
    if isinstance(stmt, tirx.Evaluate) and isinstance(stmt.value, ir.Call):
        return _JUMPS.get(name_of(stmt.value))
    return _JUMP_NODES.get(type(stmt))
