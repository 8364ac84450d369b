"""What TVM's effects do to the pointers that they are handed, and to synchronisation."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import ir, tirx
from tvm.backend.cuda.ptx.table import TABLE as PTX_TABLE

from ..analysis.outline import Kind, Statement
from ..planner import model
from .sizes import natural_alignment
from .tree import Expr, Path, found

# What a buffer had before it was pooled, which foreign code may rely on.
STOCK_ALIGNMENT = 64
# The helper through which TIRx's tile copies move a pointer.
POINTER_OFFSET = "tvm_builtin_pointer_offset"


@dataclass(frozen=True)
class Use:
    """What a call does through one pointer. ``skip`` and ``stride`` count elements, and are
    given as positions among the call's arguments.

    A call with a ``width`` touches that many bytes on each of ``rows`` rows, where ``guard`` holds.
    ``pins`` says why it may go on using the pointer after it returns.
    """

    kinds: tuple[Kind, ...]
    alignment: int = 1
    width: int = 0
    skip: int | None = None
    rows: int = 1
    stride: int | None = None
    pins: str = ""
    guard: Expr | None = None


_UPDATES: tuple[Kind, ...] = ("read", "write")
_Rule = Callable[[Sequence[Expr], int], Use]
"""Given the call's arguments and the bytes in an element, or 0 if they are not known."""


def _fragment(kind: Kind) -> _Rule:
    def rule(args: Sequence[Expr], element: int) -> Use:
        m, n, k = (size.value for size in args[1:4])
        shapes = {"wmma.matrix_a": (m, k), "wmma.matrix_b": (k, n)}
        rows, columns = shapes.get(args[0].ty.storage_scope, (m, n))
        if args[7].value == "col_major":
            rows, columns = columns, rows
        return Use((kind,), 32, columns * element, rows=rows, stride=6)

    return rule


def _ldmatrix(args: Sequence[Expr], element: int) -> Use:
    # To transpose elements of other sizes, TVM gathers them singly instead.
    return Use(("read",), 16, 16 if element == 2 or not args[0].value else 0, skip=6)


def _raw_copy(args: Sequence[Expr], element: int) -> Use:
    return Use(("copy",), args[4].value, args[4].value, skip=1)


def _ptx_copy(args: Sequence[Expr], element: int) -> Use:
    return Use(("copy",), args[2].value, args[2].value, guard=_predicate(args))


def _plain(kinds: tuple[Kind, ...], alignment: int = 1) -> _Rule:
    """An atomic or a masked access is as wide as its values, whatever its pointer's type."""

    def rule(args: Sequence[Expr], element: int) -> Use:
        values = (arg.ty.dtype for arg in args if isinstance(arg.ty, ir.PrimType))
        return Use(kinds, max([alignment, *map(natural_alignment, values)]))

    return rule


_RULES: dict[str, _Rule] = {
    "tirx.tvm_load_matrix_sync": _fragment("read"),
    "tirx.tvm_store_matrix_sync": _fragment("write"),
    "tirx.ptx_legacy.ldmatrix": _ldmatrix,
    "tirx.s_tir.cp_async_raw": _raw_copy,
    "tirx.ptx.cp_async_ca": _ptx_copy,
    "tirx.ptx.cp_async_cg": _ptx_copy,
    **{
        f"tirx.ptx.cp_async_{cache}_{form}": _plain(("copy",), 16)
        for cache in ("ca", "cg")
        for form in ("src_size", "ignore_src")
    },
    "tirx.ptx.ldmatrix": _plain(("read",), 16),
    "tirx.ptx.stmatrix": _plain(("write",), 16),
    "tirx.ptx.ld": _plain(("read",), 16),
    "tirx.ptx.st": _plain(("write",), 16),
    "tirx.ptx.ld_vec": _plain(("read",), 16),
    "tirx.ptx.st_vec": _plain(("write",), 16),
    "tirx.mma_store": _plain(("write",), 16),
    "tirx.mma_store_legacy": _plain(("write",), 16),
    "tirx.simdgroup_load": _plain(("read",), 16),
    "tirx.simdgroup_store": _plain(("write",), 16),
    "tirx.masked_load": _plain(("read",), 16),
    "tirx.masked_store": _plain(("write",), 16),
    "tirx.atomic_add": _plain(_UPDATES),
    "tirx.cuda.atomic_add": _plain(_UPDATES),
    "tirx.cuda.atomic_cas": _plain(_UPDATES),
}
_MOST_OPERANDS = {"tirx.s_tir.cp_async_raw": 6, "tirx.ptx_legacy.ldmatrix": 7}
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
_NEEDS_SWIZZLE_ALIGNMENT = re.compile("bulk|wgmma|tcgen05")
_SYNCS_PART_OF_A_BLOCK = re.compile(
    r"mbarrier|\bbar(rier)?[._](sync|arrive|red|cluster)|warpgroup_sync|cluster_sync|wait_until"
)
_PURE_EFFECTS = (0, 1)  # kExprAnnotation and kPure
_JUMPS = {
    "tirx.break_loop": "break",
    "tirx.continue_loop": "continue",
    "tirx.thread_return": "return",
}


def name_of(call: Expr) -> str:
    """Return the intrinsic's name, or nothing for a call of another function."""
    return call.op.name if isinstance(call.op, ir.Op) else ""


def is_pure(node: Expr) -> bool:
    """Return whether each call in ``node`` depends on its arguments alone, and does nothing."""
    return all(map(is_function, found(node, ir.Call)))


def is_function(call: Expr) -> bool:
    """TVM also calls pure a device's own effects, such as one that gives the thread's rank."""
    name = name_of(call)
    is_portable = name.count(".") == 1 and not re.search("extern|intrin|warp", name)
    return is_portable and call.op.get_attr("TCallEffectKind") in _PURE_EFFECTS


def use_of(name: str, args: Sequence[Expr], element: int, result_is_used: bool) -> Use:
    """What we do not know may keep the pointer, and use it at any time."""
    if _is_built_in_atomic(name, args):
        return _plain(_UPDATES)(args, element)
    if name in _FOREIGN:
        callee = next(iter(_texts(args)), "a function")
        return Use(_UPDATES, STOCK_ALIGNMENT, pins=f"its pointer escapes through {callee}")
    if name not in _RULES or not _is_understood(name, args):
        alignment = 1024 if _NEEDS_SWIZZLE_ALIGNMENT.search(name) else STOCK_ALIGNMENT
        return Use(_UPDATES, alignment, pins=f"its pointer is handed to {name}")
    use = _RULES[name](args, element)
    # Within an expression, the call may stand in an arm that is not evaluated.
    return replace(use, width=0) if result_is_used else use


def assigned_operands(name: str, args: Sequence[Expr]) -> list[Expr]:
    """Return the elements that the call may write, as C++ hands them over by reference."""
    if name.startswith("tirx.ptx."):
        entry = PTX_TABLE.get(name.removeprefix("tirx.ptx."))
        writes = entry is None or any(operand.rw != "r" for operand in entry.operands)
    else:
        writes = name in _FOREIGN and name != _PURE_FOREIGN and not _is_built_in_atomic(name, args)
    return [arg for arg in args if type(arg) is ir.TensorLoad] if writes else []


def syncs_part_of_a_block(name: str, args: Sequence[Expr], result_is_used: bool) -> bool:
    """A foreign function is judged by its source. With none, all but plain arithmetic may."""
    if name not in _FOREIGN:
        is_known = name not in _RULES or _is_understood(name, args)
        return not is_known or bool(_SYNCS_PART_OF_A_BLOCK.search(name))
    if name == "tirx.cuda.func_call":
        source = args[-1].value.replace(f"{args[0].value}(", "(")
        return bool(_SYNCS_PART_OF_A_BLOCK.search(source))
    if name == _PURE_FOREIGN or _is_built_in_atomic(name, args):
        return False
    return not result_is_used or any(isinstance(arg.ty, ir.PointerType) for arg in args)


def _is_built_in_atomic(name: str, args: Sequence[Expr]) -> bool:
    is_extern = name in ("tirx.call_extern", _PURE_FOREIGN)
    return is_extern and bool(_BUILT_IN_ATOMICS.fullmatch(args[0].value))


def _is_understood(name: str, args: Sequence[Expr]) -> bool:
    """T.ptx lays a call out as operands, maybe a predicate, modifiers, and one string of flags."""
    if not name.startswith("tirx.ptx."):
        return len(args) <= _MOST_OPERANDS.get(name, len(args))
    *modifiers, flags = _texts(args)
    return all(map(_PLAIN_MODIFIER.fullmatch, modifiers)) and all(
        map(_PLAIN_FLAG.fullmatch, flags.split(","))
    )


def _predicate(args: Sequence[Expr]) -> Expr | None:
    """Return the ``pred=`` of a call of T.ptx."""
    texts = _texts(args)
    return args[-len(texts) - 1] if "pred" in texts[-1].split(",") else None


def control_items(name: str, args: Sequence[Expr], path: Path) -> list[Statement]:
    """Return what a call that stands alone means for control and synchronisation, if anything.

    A commit or a wait that may not happen is not counted, which keeps copies in flight for longer.
    """
    if name.startswith("tirx.ptx.cp_async") and (
        not _is_understood(name, args) or _predicate(args) is not None
    ):
        return []
    match name:
        case "tirx.tvm_storage_sync" if args[0].value.startswith("shared"):
            return [Statement(path, event=model.Barrier())]
        case "tirx.cuda.cta_sync":
            return [Statement(path, event=model.Barrier())]
        case "tirx.ptx.cp_async_commit_group":
            return [Statement(path, event=model.Commit())]
        case "tirx.ptx.cp_async_wait_group" if isinstance(args[0], tirx.IntImm):
            return [Statement(path, event=model.Wait(args[0].value))]
        case "tirx.ptx.cp_async_wait_all":
            return [Statement(path, event=model.Commit()), Statement(path, event=model.Wait(0))]
    return [Statement(path, jump=_JUMPS[name])] if name in _JUMPS else []  # type: ignore[arg-type]


def _texts(args: Sequence[Expr]) -> list[str]:
    return [arg.value for arg in args if isinstance(arg, ir.StringImm)]
