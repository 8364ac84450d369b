"""The table of what each intrinsic does through each pointer operand, and to synchronisation.

No other file but ``ptx.py`` judges a call by its name. What is in neither is unknown, and
costs bytes.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, Literal

from tvm import ir, tirx
from tvm.backend.cuda.ptx.table import TABLE as PTX_TABLE
from tvm.ir import Expr

from ..planner import model
from . import ptx
from .dtypes import natural_alignment
from .tree import find_all

STOCK_ALIGNMENT = 64
"""What a buffer had before it was pooled, which foreign code may rely on."""

OWN_ATTRIBUTE = "tvm_smem_merge."
"""Starts the key of each attribute that an optimisation leaves for after all analysis."""
KILL = f"{OWN_ATTRIBUTE}kill"
"""An attribute by which an optimisation says that the buffer at some position is dead."""

Arguments = Sequence[Any]
Event = model.Barrier | model.Commit | model.Wait | model.Kill
Jump = Literal["break", "continue", "return"]
Completion = Literal["return", "group", "token", "unknown"]
"""What ends an access: the call's return, the wait for its commit group, a wait on a token such
as an mbarrier, or nothing that we know of."""


@dataclass(frozen=True)
class Operand:
    """What a call does through one pointer.

    With a ``width``, it accesses that many bytes on each of ``rows`` rows, where ``guard`` holds.
    ``skip`` and ``stride`` are the positions of the arguments that count elements to the first row
    and between rows. ``lanes``, if given, is how many threads of a warp supply an address.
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
    guard: Expr | None = None


_Rule = Callable[[Arguments, int], Operand]
"""Given the call's arguments and the bytes in an element, or 0 if they are not known."""
_READ, _WRITE, _UPDATE = Operand(reads=True), Operand(writes=True), Operand(True, True)
_ASYNC_READ, _ASYNC_WRITE = (replace(each, completion="group") for each in (_READ, _WRITE))
_ANY = -1
"""Stands for every position."""


def _fragment(effect: Operand) -> _Rule:
    def rule(args: Arguments, element: int) -> Operand:
        m, n, k = (size.value for size in args[1:4])
        shapes = {"wmma.matrix_a": (m, k), "wmma.matrix_b": (k, n)}
        rows, columns = shapes.get(args[0].ty.storage_scope, (m, n))
        if args[7].value == "col_major":
            rows, columns = columns, rows
        return replace(effect, alignment=32, width=columns * element, rows=rows, stride=6)

    return rule


def _ldmatrix(args: Arguments, element: int) -> Operand:
    # To transpose elements of other sizes, TVM gathers them singly instead.
    width = 16 if element == 2 or not args[0].value else 0
    return replace(_READ, alignment=16, width=width, skip=6, lanes=8 * args[1].value)


def _raw_copy(effect: Operand, skip: int) -> _Rule:
    """Where its predicate fails it reads nothing, and writes zeros."""

    def rule(args: Arguments, _: int) -> Operand:
        guard = args[5] if effect.reads and args[5:] else None
        return replace(effect, alignment=args[4].value, width=args[4].value, skip=skip, guard=guard)

    return rule


def _ptx_copy(effect: Operand) -> _Rule:
    return lambda args, _: replace(
        effect, alignment=args[2].value, width=args[2].value, guard=_predicate(args)
    )


def _ptx_access(name: str, effect: Operand) -> _Rule:
    """``ld`` and ``st`` move their type's vector, and ``ldmatrix`` and ``stmatrix`` rows of 16."""

    def rule(args: Arguments, _: int) -> Operand:
        if not (given := ptx.decoded(f"tirx.ptx.{name}", args)):
            return _somewhere(effect)(args, 0)
        modifiers, lanes = given.modifiers, None
        width = int(re.sub(r"\D", "", modifiers["type"])) // 8 * int(modifiers.get("vec", "v1")[1:])
        if "num" in modifiers:
            width, lanes = 16, 8 * int(modifiers["num"][1:])
        return replace(effect, alignment=width, width=width, lanes=lanes, guard=given.predicate)

    return rule


def _somewhere(effect: Operand, alignment: int = 16) -> _Rule:
    """An atomic or a masked access is as wide as its values, whatever its pointer's type."""

    def rule(args: Arguments, _: int) -> Operand:
        values = (arg.ty.dtype for arg in args if isinstance(arg.ty, ir.PrimType))
        return replace(effect, alignment=max([alignment, *map(natural_alignment, values)]))

    return rule


def _rows(names: str, rules: dict[int, _Rule]) -> dict[str, dict[int, _Rule]]:
    return {f"tirx.{name}": rules for name in names.split()}


_ATOMIC = _somewhere(_UPDATE, alignment=1)
_TABLE = {
    **_rows("tvm_load_matrix_sync", {5: _fragment(_READ)}),
    **_rows("tvm_store_matrix_sync", {5: _fragment(_WRITE)}),
    **_rows("ptx_legacy.ldmatrix", {5: _ldmatrix}),
    **_rows("s_tir.cp_async_raw", {0: _raw_copy(_ASYNC_WRITE, 1), 2: _raw_copy(_ASYNC_READ, 3)}),
    **_rows(
        "ptx.cp_async_ca ptx.cp_async_cg", {0: _ptx_copy(_ASYNC_WRITE), 1: _ptx_copy(_ASYNC_READ)}
    ),
    **_rows(
        "ptx.cp_async_ca_src_size ptx.cp_async_ca_ignore_src "
        "ptx.cp_async_cg_src_size ptx.cp_async_cg_ignore_src",
        {0: _somewhere(_ASYNC_WRITE)},
    ),
    **{f"tirx.ptx.{n}": {_ANY: _ptx_access(n, _READ)} for n in ("ld", "ld_vec", "ldmatrix")},
    **{f"tirx.ptx.{n}": {_ANY: _ptx_access(n, _WRITE)} for n in ("st", "st_vec", "stmatrix")},
    **_rows("simdgroup_load masked_load", {_ANY: _somewhere(_READ)}),
    **_rows("mma_store mma_store_legacy simdgroup_store masked_store", {_ANY: _somewhere(_WRITE)}),
    **_rows("atomic_add cuda.atomic_add cuda.atomic_cas cuda.cta_reduce", {_ANY: _ATOMIC}),
}
_MAX_OPERANDS = {"tirx.s_tir.cp_async_raw": 6, "tirx.ptx_legacy.ldmatrix": 7}
_PURE_FOREIGN = "tirx.call_pure_extern"
_FOREIGN = {"tirx.call_extern", _PURE_FOREIGN, "tirx.cuda.func_call", ""}
_BUILT_IN_ATOMICS = re.compile(
    r"atomic(Add|Sub|Exch|Min|Max|Inc|Dec|CAS|And|Or|Xor)(_block|_system)?"  # CUDA
    r"|atom(ic)?_(add|sub|xchg|min|max|inc|dec|cmpxchg|and|or|xor)"  # OpenCL
)
# The modifiers and flags of T.ptx that change nothing about which bytes are used, or when.
_PLAIN_MODIFIER = re.compile(
    r"|async|commit_group|wait_group|wait_all|sync|aligned|m8n8|x[124]|trans|weak|volatile|nc"
    r"|global|local|shared(::cta)?|c[agsv]|lu|w[bt]|L[12]::\w+|v[24]|[busf]\d+"
)
_PLAIN_FLAG = re.compile(r"|pred|keep|[ps]\d+")
_SYNCS_PART_OF_A_BLOCK = re.compile(
    r"mbarrier|\bbar(rier)?[._](sync|arrive|red|cluster)|warpgroup_sync|cluster_sync|wait_until"
    r"|setmaxnreg"
)
_PURE_EFFECTS = (0, 1)  # kExprAnnotation and kPure
_JUMPS: dict[str, Jump] = {
    "tirx.break_loop": "break",
    "tirx.continue_loop": "continue",
    "tirx.thread_return": "return",
}


def name_of(call: ir.Call) -> str:
    """Return the intrinsic's name, or nothing for a call of another function."""
    return _name(op) if type(op := call.op) is ir.Op else ""


@cache
def _name(op: ir.Op) -> str:
    return "".join(op.name)  # TVM's own strings are slow to make, to hash and to compare


def is_pure(node: ir.Node) -> bool:
    """Return whether each call in ``node`` depends on its arguments alone, and does nothing."""
    return all(map(is_function, find_all(node, ir.Call)))


def is_function(call: ir.Call) -> bool:
    """TVM also calls pure a device's own effects, such as one that gives the thread's rank."""
    name = name_of(call)
    if moves_pointer(name, call.args):
        return True
    is_portable = name.count(".") == 1 and not re.search("extern|intrin|warp", name)
    return is_portable and call.op.get_attr("TCallEffectKind") in _PURE_EFFECTS


def moves_pointer(name: str, args: Arguments) -> bool:
    """Return whether a call is the helper through which TIRx's tile copies move a pointer."""
    return name == "tirx.cuda.func_call" and args[0].value == "tvm_builtin_pointer_offset"


def operand_at(position: int, name: str, args: Arguments, element: int) -> Operand:
    """Return what a call does through one pointer. What we do not know may use it at any time."""
    if _is_built_in_atomic(name, args):
        return _ATOMIC(args, element)
    rules = _TABLE.get(name, {})
    if (rule := rules.get(position, rules.get(_ANY))) and _is_understood(name, args):
        return rule(args, element)
    alignment = ptx.alignment_at(position, name, args) or STOCK_ALIGNMENT
    return replace(_UPDATE, completion="unknown", alignment=alignment)


def operand_of(step: ptx.Operation, position: int, name: str, args: Arguments) -> Operand:
    """Return what a step of an asynchronous protocol starts to do through one pointer."""
    alignment = ptx.alignment_at(position, name, args) or 1
    if position == step.mbarrier:
        return Operand(step.kind != "init", True, alignment=alignment)
    if position != step.memory:
        return operand_at(position, name, args, 0)
    width = step.bytes.value if isinstance(step.bytes, tirx.IntImm) else 0
    effect = Operand(step.kind == "store", step.kind == "load", "token", alignment, width)
    return replace(effect, guard=step.predicate)


def why_unknown(name: str, args: Arguments) -> str:
    """Return, for users, what a call does with a pointer that we then lose track of."""
    if name in _FOREIGN:
        return f"its pointer escapes through {next(iter(_texts(args)), 'a function')}"
    return f"its pointer is handed to {script_name(name)}"


def script_name(name: str) -> str:
    """Return an intrinsic's name about as TVMScript has it."""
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


def assigned_operands(name: str, args: Arguments) -> list[ir.TensorLoad]:
    """Return the elements that the call may write, as C++ hands them over by reference."""
    if name.startswith("tirx.ptx."):
        entry = PTX_TABLE.get(name.removeprefix("tirx.ptx."))
        writes = entry is None or any(operand.rw != "r" for operand in entry.operands)
    else:
        is_known = _is_built_in_atomic(name, args) or moves_pointer(name, args)
        writes = name in _FOREIGN and name != _PURE_FOREIGN and not is_known
    return [arg for arg in args if type(arg) is ir.TensorLoad] if writes else []


def syncs_part_of_a_block(name: str, args: Arguments, result_is_used: bool) -> bool:
    """A foreign function is judged by its source. With none, all but plain arithmetic may."""
    if name not in _FOREIGN:
        is_known = name not in _TABLE or _is_understood(name, args)
        return not is_known or _mentions_partial_sync(name)
    if name == "tirx.cuda.func_call":
        source = args[-1].value.replace(f"{args[0].value}(", "(")
        return _mentions_partial_sync(source)
    if name == _PURE_FOREIGN or _is_built_in_atomic(name, args):
        return False
    return not result_is_used or any(isinstance(arg.ty, ir.PointerType) for arg in args)


@lru_cache(1024)
def _mentions_partial_sync(text: str) -> bool:
    return bool(_SYNCS_PART_OF_A_BLOCK.search(text))


def _is_built_in_atomic(name: str, args: Arguments) -> bool:
    is_extern = name in ("tirx.call_extern", _PURE_FOREIGN)
    return is_extern and bool(_BUILT_IN_ATOMICS.fullmatch(args[0].value))


def _is_understood(name: str, args: Arguments) -> bool:
    """T.ptx lays a call out as operands, maybe a predicate, modifiers, and one string of flags."""
    if not name.startswith("tirx.ptx."):
        return len(args) <= _MAX_OPERANDS.get(name, len(args))
    *modifiers, flags = _texts(args)
    are_plain = map(_PLAIN_FLAG.fullmatch, flags.split(","))
    return all(map(_PLAIN_MODIFIER.fullmatch, modifiers)) and all(are_plain)


def _predicate(args: Arguments) -> Expr | None:
    """Return the ``pred=`` of a call of T.ptx."""
    texts = _texts(args)
    return args[-len(texts) - 1] if "pred" in texts[-1].split(",") else None


def control_effects(name: str, args: Arguments) -> list[Event | Jump]:
    """Return what a call that stands alone means for control and synchronisation, if anything.

    A commit or a wait that may not happen is not counted, which keeps copies in flight for longer.
    """
    is_ptx = name.startswith("tirx.ptx.cp_async")
    if is_ptx and (not _is_understood(name, args) or _predicate(args) is not None):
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


def _texts(args: Arguments) -> list[str]:
    return [arg.value for arg in args if type(arg) is ir.StringImm]
