"""Decodes calls of ``T.ptx`` with TVM's table, and describes Hopper's asynchronous instructions.

It complements the table in ``effects.py``. The facts are from the PTX manual.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from tvm import ir, tirx
from tvm.backend.cuda.ptx import table as tvm_table
from tvm.ir import Expr, Var

from .tree import ZERO, find_all

MBARRIER_ALIGNMENT = 8
BULK_ALIGNMENT = 16
TENSOR_ALIGNMENT = 128
WIDEST_SWIZZLE = 1024
_PLAIN_FLAG = re.compile(r"|pred|keep|[ps]\d+")
_MAY_BE_A_STEP = re.compile("bulk|mbarrier|wgmma")
_ONE = tirx.const(1, "int32")


class Instruction(NamedTuple):
    """A decoded call of ``T.ptx``.

    ``positions`` maps each operand's name in TVM's table to the position of its first argument.
    """

    name: str
    args: Sequence[Any]
    modifiers: dict[str, str]
    positions: dict[str, int]
    predicate: Expr | None
    has_sinks: bool
    """Whether some results are discarded. They have no argument, so ``positions`` is invalid."""

    def get(self, operand: str, default: Any = None) -> Any:
        """Return an operand's first argument, or ``default`` if there is no such operand."""
        return self.args[self.positions[operand]] if operand in self.positions else default


class Operation(NamedTuple):
    """One step of an asynchronous protocol, such as a bulk copy, an arrival or a wait.

    - ``memory`` and ``mbarrier`` are the positions of the arguments that point at them.
    - ``number`` depends on the kind: the expected arrivals for "init", the arrivals for "arrive",
      the parity for "wait", and the groups left in flight for "wait_group".
    - ``bytes`` is how many are expected or copied. A tensor copy has them in its ``tensor_map``.
    - ``descriptors`` are the matrix descriptors that a "wgmma" reads or a "describe" writes.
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
    """Decode a call of ``T.ptx``, or return None for another call or one with unknown flags.

    Its arguments are the operands, an optional predicate, the modifiers, and one string of flags.
    """
    if not name.startswith("tirx.ptx."):
        return None
    entry = tvm_table.TABLE.get(name.removeprefix("tirx.ptx."))
    if entry is None:
        return None
    flags = args[-1].value.split(",")
    if not all(map(_PLAIN_FLAG.fullmatch, flags)):
        return None
    count = len(args) - len(entry.slots) - 1
    modifiers = tvm_table.mods(entry, [str(modifier.value) for modifier in args[count:-1]])
    positions = {
        slot.name: at for slot, at, lanes in tvm_table.operand_layout(entry, modifiers) if lanes
    }
    predicate = args[count - 1] if "pred" in flags else None
    has_sinks = any(flag.startswith("s") for flag in flags)
    return Instruction(entry.name, args, modifiers, positions, predicate, has_sinks)


def may_assign_operands(name: str) -> bool:
    """Return whether an instruction may write any of the registers that it is given."""
    entry = tvm_table.TABLE.get(name.removeprefix("tirx.ptx."))
    return entry is None or any(operand.rw != "r" for operand in entry.operands)


def is_tensor_copy(name: str) -> bool:
    """Return whether an instruction may go through a tensor map."""
    return "tensor" in name


def operation(name: str, args: Sequence[Any]) -> Operation | None:
    """Return the asynchronous operation that a call performs.

    Return None if it is not one, if it may reach another block, or if it is not understood.
    """
    if name == "tirx.cuda.mbarrier_wait":
        return Operation("wait", mbarrier=0, number=args[1])
    if name == "tirx.cuda.wgmma_encode_matrix_descriptor":
        return Operation("describe", memory=1, descriptors=(args[0],))
    instruction = decoded(name, args) if _MAY_BE_A_STEP.search(name) else None
    if instruction is None or instruction.has_sinks:
        return None
    known = _of_mbarrier(instruction) or _of_copy(instruction) or _of_group(instruction)
    return known and known._replace(predicate=instruction.predicate)


def _of_mbarrier(instruction: Instruction) -> Operation | None:
    at, size = instruction.positions.get("addr"), instruction.get("tx_count", ZERO)
    if instruction.name == "mbarrier_init":
        return Operation("init", mbarrier=at, number=instruction.get("count"))
    if instruction.name == "mbarrier_inval":
        return Operation("inval", mbarrier=at)
    if instruction.name == "mbarrier_expect_tx":
        return Operation("arrive", mbarrier=at, bytes=size)
    if re.fullmatch(r"mbarrier_arrive(_nocount|_count|_expect_tx)?(_state)?", instruction.name):
        return Operation("arrive", mbarrier=at, number=instruction.get("count", _ONE), bytes=size)
    return None


def _of_copy(instruction: Instruction) -> Operation | None:
    modifiers, at = instruction.modifiers, instruction.positions
    is_special = at.keys() & {"cta_mask", "byte_mask", "ignore_bytes_left"}
    if is_special or modifiers.get("load_mode", "") not in ("", "tile"):
        return None
    size, tensor_map = instruction.get("size", ZERO), tensor_map_of(instruction)
    if "tmap" in at and tensor_map is None:
        return None
    if re.fullmatch(r"cp_async_bulk(_tensor)?_g2s_(cta|cluster)", instruction.name):
        load = Operation("load", at["dst_mem"], at["mbar"], bytes=size, tensor_map=tensor_map)
        return None if modifiers.get("cta_group") == "cta_group::2" else load
    if re.fullmatch(
        r"cp(_reduce)?_async_bulk(_tensor)?_s2g|cp_reduce_async_bulk_tensor", instruction.name
    ):
        return Operation("store", at["src_mem"], bytes=size, tensor_map=tensor_map, group="bulk")
    return None


def _of_group(instruction: Instruction) -> Operation | None:
    """Return the operation for a wgmma, or for a commit or a wait of a bulk or wgmma group.

    A wait with ``.read`` counts as a full wait, since only a store's source matters here.
    """
    group: Any = "wgmma" if instruction.name.startswith("wgmma") else "bulk"
    if instruction.name.endswith("commit_group"):
        return Operation("commit", group=group)
    if instruction.name.endswith("wait_group"):
        return Operation("wait_group", number=instruction.get("group"), group=group)
    if "b_desc" in instruction.positions:
        descriptors = (
            instruction.get(operand)
            for operand in ("a_desc", "b_desc")
            if operand in instruction.positions
        )
        return Operation("wgmma", descriptors=tuple(descriptors), group=group)
    return None


def tensor_map_of(instruction: Instruction) -> Var | None:
    """Return the variable that holds an instruction's tensor map, or None if that is unclear."""
    if (address := instruction.get("tmap")) is None or find_all(address, ir.TensorLoad):
        return None
    variables = find_all(address, Var)
    return variables[0] if len(variables) == 1 else None


def swizzle_alignment(mode: Any) -> int:
    """Return the alignment that a swizzle mode needs.

    The swizzle is a function of the address, and repeats after 8 rows of 32, 64 or 128 bytes.
    """
    return {0: BULK_ALIGNMENT, 1: 256, 2: 512}.get(getattr(mode, "value", mode), WIDEST_SWIZZLE)


def alignment_at(position: int, name: str, args: Sequence[Any]) -> int | None:
    """Return the alignment that an instruction needs of a pointer, or None if it is unknown.

    A tensor map's swizzle may need more, which ``tensor_maps.py`` works out.
    """
    if name.endswith("encode_matrix_descriptor"):
        return swizzle_alignment(args[4])
    if name.startswith("tirx.cuda.mbarrier_wait"):
        return MBARRIER_ALIGNMENT
    if not (instruction := decoded(name, args)) or instruction.has_sinks:
        return None
    if instruction.name.startswith("mbarrier") or position == instruction.positions.get("mbar"):
        return MBARRIER_ALIGNMENT
    return TENSOR_ALIGNMENT if is_tensor_copy(instruction.name) else BULK_ALIGNMENT
