"""Steps all threads through a kernel's branches and barriers, and yields what the warps issue."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..errors import TraceError
from .machine import WARP, Access, Array, Machine
from .sass import Instruction
from .semantics import SEMANTICS

_INSTRUCTION_BYTES = 16


class Issue(NamedTuple):
    """One instruction, as issued by ``warps``. ``lanes`` are the threads whose guard held."""

    instruction: Instruction
    warps: Array
    lanes: Array
    read: list[int]
    written: list[int]
    accesses: list[Access]


def run(machine: Machine) -> Iterator[Issue]:
    """Run a launch to its end. The lowest address goes first, so diverged threads meet again."""
    control = _Control(machine)
    while control.ready:
        with np.errstate(all="ignore"):
            issue = control.step()
        yield issue
    if control.parked:
        raise TraceError(f"threads wait for ever at {', '.join(map(hex, control.parked))}")


class _Control:
    """Has masks of the threads that are ``ready`` to run, or ``parked``, at each address.

    ``regions`` has the threads that each convergence barrier waits for.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.ready: dict[int, Array] = {0: machine.alive}
        self.parked: dict[int, Array] = {}
        self.regions: dict[str, Array] = {}

    def step(self) -> Issue:
        """Execute the instruction at the lowest address where threads are ready."""
        machine, address = self.machine, min(self.ready)
        threads, instruction = self.ready.pop(address), machine.kernel.code[address]
        lanes = threads & machine.predicate(instruction.guard) if instruction.guard else threads
        name, operands, continuing = instruction.name, instruction.operands, threads
        machine.begin(lanes)
        if name in ("BRA", "CALL"):  # ptxas uses a call that never returns as a far branch
            lanes = lanes & self._is_taken(instruction, threads)
            continuing = threads & ~lanes
            _add(self.ready, int(operands[-1], 16), lanes)
        elif name == "EXIT":
            machine.alive, continuing = machine.alive & ~lanes, threads & ~lanes
        elif name == "BSSY":
            others = self.regions.get(operands[0], False)
            self.regions[operands[0]] = np.where(_anywhere(lanes, WARP), lanes, others)
        elif name == "BREAK":
            self.regions[operands[-1]] = self.regions[operands[-1]] & ~lanes
        elif name in ("BSYNC", "BAR"):
            continuing = threads & ~lanes
            _add(self.parked, address, lanes)
        elif name not in SEMANTICS:
            raise TraceError(f"the tracer does not know the instruction {instruction.opcode}")
        elif lanes.any():
            SEMANTICS[name](machine, instruction.modifiers, *operands)
        if name in ("BSYNC", "BAR", "EXIT", "BREAK"):
            self._release()
        _add(self.ready, address + _INSTRUCTION_BYTES, continuing)
        warps = threads.reshape(-1, WARP).any(1)
        return Issue(instruction, warps, lanes, machine.read, machine.written, machine.accesses)

    def _is_taken(self, branch: Instruction, threads: Array) -> Array:
        """Return where a branch's own condition holds, whatever its guard."""
        if "CONV" in branch.modifiers or "DIV" in branch.modifiers:
            has_diverged = _anywhere(self.machine.alive & ~threads, WARP)
            return has_diverged == ("DIV" in branch.modifiers)
        return self.machine.predicate(branch.operands[0] if len(branch.operands) > 1 else "PT")

    def _release(self) -> None:
        """Let threads past each barrier that has nobody left to wait for."""
        machine = self.machine
        for address, waiting in list(self.parked.items()):
            barrier, missing = machine.kernel.code[address], machine.alive & ~waiting
            if barrier.name == "BSYNC":
                held = _anywhere(missing & self.regions[barrier.operands[0]], WARP)
            else:
                held = _anywhere(missing, machine.block_size)
            del self.parked[address]
            _add(self.parked, address, waiting & held)
            _add(self.ready, address + _INSTRUCTION_BYTES, waiting & ~held)


def _add(masks: dict[int, Array], address: int, threads: Array) -> None:
    if threads.any():
        masks[address] = masks[address] | threads if address in masks else threads


def _anywhere(threads: Array, group: int) -> Array:
    """Return the mask of all threads that share a group with one of ``threads``."""
    return threads.reshape(-1, group).any(1).repeat(group)
