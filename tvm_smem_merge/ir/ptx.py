"""Reads a call of ``T.ptx`` by TVM's table, and knows the asynchronous instructions of Hopper.

These are rows of the table in ``effects.py``. The facts are from the PTX manual.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from tvm import ir, tirx
from tvm.backend.cuda.ptx import table as tvms
from tvm.ir import Expr, Var

from .tree import ZERO, find_all

MBARRIER_ALIGNMENT, BULK_ALIGNMENT, TENSOR_ALIGNMENT, WIDEST_SWIZZLE = 8, 16, 128, 1024
_PLAIN_FLAG = re.compile(r"|pred|keep|p\d+")
_MAY_BE_A_STEP = re.compile("bulk|mbarrier|wgmma")
_ONE = tirx.const(1, "int32")


class Instruction(NamedTuple):
    """``positions`` has each operand's first argument, by the name that TVM gives it."""

    name: str
    args: Sequence[Any]
    modifiers: dict[str, str]
    positions: dict[str, int]
    predicate: Expr | None

    def get(self, operand: str, default: Any = None) -> Any:
        return self.args[self.positions[operand]] if operand in self.positions else default


class Operation(NamedTuple):
    """A step of an asynchronous protocol. ``memory`` and ``mbarrier`` are arguments' positions.

    ``number`` is an mbarrier's threads, the arrivals, a wait's parity, or the groups that a wait
    leaves in flight. ``bytes`` are expected or copied, unless a ``tensor_map`` knows them.
    ``descriptors`` are read by a wgmma, or written by "describe".
    """

    kind: Literal[
        "init",
        "inval",
        "arrive",
        "wait",
        "load",
        "store",
        "describe",
        "wgmma",
        "commit",
        "wait_group",
    ]
    memory: int | None = None
    mbarrier: int | None = None
    number: Expr = ZERO
    bytes: Expr = ZERO
    tensor_map: Var | None = None
    descriptors: tuple[Expr, ...] = ()
    group: Literal["", "bulk", "wgmma"] = ""
    predicate: Expr | None = None


def decoded(name: str, args: Sequence[Any]) -> Instruction | None:
    """A call has operands, maybe a predicate, modifiers, and one string of flags."""
    entry = tvms.TABLE.get(name.removeprefix("tirx.ptx.")) if name.startswith("tirx.ptx.") else None
    if entry is None or not all(map(_PLAIN_FLAG.fullmatch, flags := args[-1].value.split(","))):
        return None
    count = len(args) - len(entry.slots) - 1
    modifiers = tvms.mods(entry, [str(each.value) for each in args[count:-1]])
    positions = {
        slot.name: at for slot, at, lanes in tvms.operand_layout(entry, modifiers) if lanes
    }
    predicate = args[count - 1] if "pred" in flags else None
    return Instruction(entry.name, args, modifiers, positions, predicate)


def operation(name: str, args: Sequence[Any]) -> Operation | None:
    """Return what a call is, unless it may reach another block or is not understood."""
    if name == "tirx.cuda.mbarrier_wait":
        return Operation("wait", mbarrier=0, number=args[1])
    if name == "tirx.cuda.wgmma_encode_matrix_descriptor":
        return Operation("describe", memory=1, descriptors=(args[0],))
    if not _MAY_BE_A_STEP.search(name) or not (given := decoded(name, args)):
        return None
    known = _of_mbarrier(given) or _of_copy(given) or _of_group(given)
    return known and known._replace(predicate=given.predicate)


def _of_mbarrier(given: Instruction) -> Operation | None:
    at, size = given.positions.get("addr"), given.get("tx_count", ZERO)
    if given.name == "mbarrier_init":
        return Operation("init", mbarrier=at, number=given.get("count"))
    if given.name == "mbarrier_inval":
        return Operation("inval", mbarrier=at)
    if given.name == "mbarrier_expect_tx":
        return Operation("arrive", mbarrier=at, bytes=size)
    if re.fullmatch(r"mbarrier_arrive(_nocount|_count|_expect_tx)?(_state)?", given.name):
        return Operation("arrive", mbarrier=at, number=given.get("count", _ONE), bytes=size)
    return None


def _of_copy(given: Instruction) -> Operation | None:
    modifiers, at = given.modifiers, given.positions
    is_special = at.keys() & {"cta_mask", "byte_mask", "ignore_bytes_left"}
    if is_special or modifiers.get("load_mode", "") not in ("", "tile"):
        return None
    size, tensor_map = given.get("size", ZERO), tensor_map_of(given)
    if "tmap" in at and tensor_map is None:
        return None
    if re.fullmatch(r"cp_async_bulk(_tensor)?_g2s_(cta|cluster)", given.name):
        load = Operation("load", at["dst_mem"], at["mbar"], bytes=size, tensor_map=tensor_map)
        return None if modifiers.get("cta_group") == "cta_group::2" else load
    if re.fullmatch(
        r"cp(_reduce)?_async_bulk(_tensor)?_s2g|cp_reduce_async_bulk_tensor", given.name
    ):
        return Operation("store", at["src_mem"], bytes=size, tensor_map=tensor_map, group="bulk")
    return None


def _of_group(given: Instruction) -> Operation | None:
    """A wait with ``.read`` is enough for a store's source."""
    group: Any = "wgmma" if given.name.startswith("wgmma") else "bulk"
    if given.name.endswith("commit_group"):
        return Operation("commit", group=group)
    if given.name.endswith("wait_group"):
        return Operation("wait_group", number=given.get("group"), group=group)
    if "b_desc" in given.positions:
        descriptors = (given.get(each) for each in ("a_desc", "b_desc") if each in given.positions)
        return Operation("wgmma", descriptors=tuple(descriptors), group=group)
    return None


def tensor_map_of(given: Instruction) -> Var | None:
    """Return the variable that holds an instruction's tensor map, if it is plainly one."""
    if (address := given.get("tmap")) is None or find_all(address, ir.TensorLoad):
        return None
    variables = find_all(address, Var)
    return variables[0] if len(variables) == 1 else None


def swizzle_alignment(mode: Any) -> int:
    """A swizzle goes by the address, and repeats after 8 rows of 32, 64 or 128 bytes."""
    return {0: BULK_ALIGNMENT, 1: 256, 2: 512}.get(getattr(mode, "value", mode), WIDEST_SWIZZLE)


def alignment_at(position: int, name: str, args: Sequence[Any]) -> int | None:
    """Return what an instruction needs of a pointer, short of a tensor map's swizzle."""
    if name.endswith("encode_matrix_descriptor"):
        return swizzle_alignment(args[4])
    if name.startswith("tirx.cuda.mbarrier_wait"):
        return MBARRIER_ALIGNMENT
    if not (given := decoded(name, args)):
        return None
    if given.name.startswith("mbarrier") or position == given.positions.get("mbar"):
        return MBARRIER_ALIGNMENT
    return TENSOR_ALIGNMENT if "tensor" in given.name else BULK_ALIGNMENT
