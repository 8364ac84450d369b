"""Holds the registers and memory of the blocks that one SM would get: every 108th of the grid."""

import math
import re
import struct
from typing import Any, Literal, NamedTuple

import numpy as np

from ..errors import TraceError
from .sass import Kernel

Array = Any
Space = Literal["global", "shared", "local"]

SMS, WARP = 108, 32
GLOBAL_BASE = 0x4000_0000
"""The address of global memory's first byte. Accel-Sim can warm only 32-bit addresses."""
_PARAMETERS_AT, _STACK_BYTES, _RESERVED_BYTES = 0x160, 4096, 1024
_REGISTER = re.compile(r"(U?R)(\d+)")


class Launch(NamedTuple):
    """Extents are for the axes x, y and z. ``parameters`` are packed as the kernel reads them."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_bytes: int
    parameters: bytes


class Access(NamedTuple):
    """Each thread of ``lanes`` reads or writes ``width`` bytes at its element of ``addresses``."""

    space: Space
    addresses: Array
    width: int
    lanes: Array


class Machine:
    """Each register is an array with an element for every thread that runs.

    ``lanes`` are the threads that execute the current instruction. ``read``, ``written`` and
    ``accesses`` are the numbers of the registers, and the memory, that it has touched.
    """

    def __init__(self, kernel: Kernel, launch: Launch, memory: Array) -> None:
        self.kernel = kernel
        self.blocks = -(-math.prod(launch.grid) // SMS)
        self.block_size = -(-math.prod(launch.block) // WARP) * WARP
        self.size = self.blocks * self.block_size
        block, thread = np.divmod(np.arange(self.size), self.block_size)
        self.lane = thread % WARP
        self.alive = thread < math.prod(launch.block)
        self.special = {
            "SR_LANEID": self.lane,
            **_indices("SR_TID", thread, launch.block),
            **_indices("SR_CTAID", block * SMS, launch.grid),
        }
        self.shared_bytes = kernel.static_bytes + launch.dynamic_bytes
        stride = -(-(self.shared_bytes + _RESERVED_BYTES) // 16) * 16
        self.spaces: dict[Space, Array] = {
            "global": memory,
            "shared": np.full(self.blocks * stride, 0xFF, np.uint8),
            "local": np.zeros(self.size * _STACK_BYTES, np.uint8),
        }
        # For each space: where each thread's part of it starts, and that part's size.
        self._windows: dict[Space, tuple[Array, int]] = {
            "global": (0, len(memory)),
            "shared": (block * stride, stride),
            "local": (np.arange(self.size) * _STACK_BYTES, _STACK_BYTES),
        }
        header = struct.pack("6I16xI", *launch.block, *launch.grid, _STACK_BYTES)
        parameters = header.ljust(_PARAMETERS_AT, b"\0") + launch.parameters + bytes(8)
        self._banks = {"0": parameters, "2": kernel.literals}
        self._values: dict[str, Array] = {}
        self.begin(self.alive)

    def begin(self, lanes: Array) -> None:
        """Start an instruction that ``lanes`` execute."""
        self.lanes, self._is_everyone = lanes, bool(lanes.all())
        self.read: list[int] = []
        self.written: list[int] = []
        self.accesses: list[Access] = []

    def bits(self, operand: str, offset: int = 0) -> Array:
        """Return 32 bits of a register, constant or immediate, ``offset`` words into it."""
        if register := _REGISTER.fullmatch(operand):
            number = int(register[2]) + offset
            if register[1] == "R":
                self.read.append(number)
            return self._values.get(f"{register[1]}{number}", np.zeros(self.size, np.uint32))
        if constant := re.fullmatch(r"c\[0x([02])\]\[(0x\w+)\]", operand):
            bank, at = self._banks[constant[1]], int(constant[2], 16) + 4 * offset
            if at + 4 > len(bank):
                raise TraceError(f"{operand} is past the end of its bank")
            (value,) = struct.unpack_from("I", bank, at)
        elif operand in ("RZ", "URZ", "SRZ"):
            value = 0
        elif re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", operand):
            value = int(operand, 0) >> 32 * offset
        else:
            raise TraceError(f"the tracer does not know the operand {operand}")
        return np.full(self.size, value % 2**32, np.uint32)

    def predicate(self, operand: str) -> Array:
        """Return the truth of a predicate, which may be negated."""
        if operand.startswith("!"):
            return ~self.predicate(operand[1:])
        return self._values.get(operand, np.full(self.size, operand.endswith("PT")))

    def write(self, operand: str, value: Array, offset: int = 0) -> None:
        """Set a predicate, or the register ``offset`` after ``operand``, in the current lanes."""
        if operand.endswith(("RZ", "PT")):
            return
        if register := _REGISTER.fullmatch(operand):
            number = int(register[2]) + offset
            if register[1] == "R":
                self.written.append(number)
            operand = f"{register[1]}{number}"
            value = value.view(np.uint32) if value.dtype == np.float32 else value.astype(np.uint32)
        old = self._values.get(operand, np.zeros(1, value.dtype))
        self._values[operand] = value if self._is_everyone else np.where(self.lanes, value, old)

    def access(self, space: Space, operand: str, width: int, lanes: Array = None) -> Array:
        """Record an access, and return each thread's byte offset into ``spaces[space]``."""
        lanes = self.lanes if lanes is None else lanes
        addresses = self._addresses(operand)
        self.accesses.append(Access(space, addresses, width, lanes))
        offsets = addresses - GLOBAL_BASE if space == "global" else addresses
        start, size = self._windows[space]
        if (lanes & ((offsets < 0) | (offsets + width > size) | (offsets % width > 0))).any():
            raise TraceError(f"an access to {space} memory is misaligned or out of bounds")
        return np.where(lanes, start + offsets, 0)

    def _addresses(self, operand: str) -> Array:
        """Evaluate an operand such as ``[R2.64+0x10]`` or ``[R3.X4+UR4]``."""
        addresses = np.zeros(self.size, np.int64)
        for term in operand[1:-1].split("+"):
            name, _, suffix = term.partition(".")
            if suffix == "64":
                addresses += self.bits(name) + (self.bits(name, 1).astype(np.int64) << 32)
            else:
                scale = int(suffix[1:]) if suffix.startswith("X") else 1
                addresses += self.bits(name).view(np.int32) * scale
        return addresses


def _indices(name: str, numbers: Array, extents: tuple[int, ...]) -> dict[str, Array]:
    """Return the special registers that hold the x, y and z of some threads or blocks."""
    parts = np.unravel_index(numbers % math.prod(extents), extents, "F")
    return {f"{name}.{axis}": part for axis, part in zip("XYZ", parts, strict=True)}
