"""Reads and assigns an instruction's operands, by their names in TVM's table of PTX."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...errors import CheckError
from .. import elements
from ..block import Block
from ..intrinsics import bytewise
from ..memory import Pointer
from ..values import Array, Element, Value, element, marked, marks_of, rearranged

Code = Callable[[Block], Any]
_TYPES = {"b": "uint", "u": "uint", "s": "int", "f": "float", "bf": "bfloat"}
_NAMED_TYPES = {"tf32": "float32", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


class Register(NamedTuple):
    """One or more registers: code for their value and, if they have one, their address and type."""

    value: Code
    place: Code | None
    kind: Element | None


SINK = Register(lambda _: None, None, None)
"""A result that is discarded, which PTX writes as an underscore."""


def type_of(token: str) -> Element:
    """Return the element of a PTX type such as "f16"."""
    family = token.rstrip("0123456789")
    if token not in _NAMED_TYPES and (
        family not in _TYPES or int(token[len(family) :]) not in (8, 16, 32, 64)
    ):
        raise CheckError(f"check does not model the PTX type {token}")
    return element(_NAMED_TYPES.get(token) or _TYPES[family] + token[len(family) :])


def resized(value: Value, kind: Element) -> Value:
    """Return a register's bits in a narrower or a wider type, extending a signed integer."""
    old = value.data.dtype
    bits = value.data if old.kind == "i" else value.data.view(f"u{old.itemsize}")
    data = bits.astype(f"u{kind.dtype.itemsize}").view(kind.dtype)
    return Value(data) if value.taint is None else bytewise.resize(data, value)


def pointer_at(block: Block, address: Pointer | Value) -> Pointer:
    """Return the pointer that an address stands for.

    An integer is looked up among the shared buffers and arguments whose address was taken. If
    several contain it, the one that last wrote there is chosen, or else the one whose address was
    taken last.
    """
    if isinstance(address, Pointer):
        return address
    numbers = block.defined(address).astype(np.int64)
    first = block.rows(numbers)[0, 0]
    candidates = []
    for pointer in reversed(block.addressed.values()):
        hazards, offset = pointer.memory.hazards, first - pointer.memory.address
        if pointer.low <= offset < pointer.high:
            candidate = replace(pointer, offset=numbers - pointer.memory.address)
            if not hazards or hazards.owner[offset] == hazards.names.get(pointer.buffer):
                return candidate
            candidates.append(candidate)
    if not candidates:
        raise CheckError(f"check cannot tell what an address points at: {block.site.text}")
    return candidates[0]


@dataclass(frozen=True)
class Operands:
    """The operands and modifiers of one execution of an instruction.

    ``name`` is the instruction's in TVM's table, and ``types`` has the PTX type of each operand.
    ``spaces`` has the state space that each address must lie in, or "" for any.
    ``sources`` and ``results`` name, in order, the operands that are read and that are assigned.
    """

    block: Block
    name: str
    modifiers: Mapping[str, str]
    registers: Mapping[str, Sequence[Register]]
    types: Mapping[str, str]
    spaces: Mapping[str, str]
    sources: Sequence[str]
    results: Sequence[str]

    def has(self, name: str) -> bool:
        return bool(self.registers.get(name))

    def raw(self, name: str) -> Any:
        """Evaluate an operand's first register, without selecting the active threads' rows."""
        return self.registers[name][0].value(self.block)

    def pointer(self, name: str) -> Pointer:
        """Return an address operand, and report it if it lies in the wrong state space."""
        pointer, space = pointer_at(self.block, self.raw(name)), self.spaces.get(name)
        if space and space != pointer.memory.scope:
            reason = f"it needs {space} memory, but {pointer.buffer} is in {pointer.memory.scope}"
            self.block.report_operand(reason, self.block.threads[0])
        return pointer

    def values(self, name: str) -> Value:
        """Return an operand with a row for each active thread and a column for each register."""
        parts = [
            rearranged(register.value(self.block), self.block.rows)
            for register in self.registers[name]
        ]
        if len(parts) == 1:
            return parts[0]
        data = np.hstack([part.data.astype(parts[0].data.dtype) for part in parts])
        if all(part.taint is None for part in parts):
            return Value(data)
        return marked(data, np.hstack([*map(marks_of, parts)]))

    def numbers(self, name: str) -> Array:
        """Return an operand's integers for each active thread, and report any undefined one."""
        columns = (
            self.block.defined(register.value(self.block)) for register in self.registers[name]
        )
        return np.hstack([self.block.rows(column).astype(np.int64) for column in columns])

    def number(self, name: str) -> int:
        """Return an integer operand that must be the same for all active threads."""
        return self.block.uniform(self.raw(name), f"the operand {name}")

    def kind(self, name: str) -> Element:
        """Return the type of the registers that an operand assigns."""
        return next(register.kind for register in self.registers[name] if register.kind)

    def assign(self, name: str, value: Value) -> None:
        """Store a result in an operand's registers. ``value`` has a column for each register."""
        first = 0
        for _, place, kind in self.registers[name]:
            if place is None or kind is None:  # a sink
                first += 1
                continue
            base, bits = place(self.block)
            columns = np.s_[:, first : first + bits.shape[1]]
            first += bits.shape[1]
            part = resized(rearranged(value, lambda rows, at=columns: rows[at]), kind)
            elements.store(self.block, base, self.block.threads, bits, kind, part)

    def each_thread(self) -> Iterator[int]:
        """Yield each active thread in turn, with only that thread active."""
        for thread in self.block.threads:
            with self.block.only(self.block.everyone[:, None] == thread):
                yield int(thread)


Run = Callable[[Operands], None]
"""A function that runs an instruction for the active threads."""
