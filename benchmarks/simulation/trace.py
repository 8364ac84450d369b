"""Writes what a launch issued in the format of Accel-Sim's traces."""

from pathlib import Path

import numpy as np

from . import banks
from .tracer.control import Issue, run
from .tracer.machine import WARP, Access, Array, Machine

_LANE_BITS = 1 << np.arange(WARP, dtype=np.int64)
_MAX_SOURCES, _PAGE_BYTES = 4, 512
_IN_ONE_BANK = "4 1 0x1000 128 0"
"""Accesses of 4 bytes, given as a base and a stride of 128 bytes."""


class Trace:
    """Runs a launch, and keeps a line for each instruction of each warp.

    A line has the address, the mask of lanes, the results, the opcode, the sources, any accesses
    and an immediate. Accel-Sim knows one result an instruction, so a wide result goes by its
    first register.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.instructions = self.wavefronts = 0
        self._lines: list[list[str]] = [[] for _ in range(machine.size // WARP)]
        self._first_register: dict[int, int] = {}
        self._written_at: dict[int, int] = {}
        self._pages: set[int] = set()
        for issue in run(machine):
            self._add(issue)

    def write(self, folder: Path, cold: bool) -> Path:
        """Write the trace and the list of commands that runs it, and return that list's path.

        Unless ``cold``, the commands first bring the pages that the launch touches into L2.
        """
        machine, warps = self.machine, self.machine.block_size // WARP
        header = {
            "kernel name": "k",
            "kernel id": 1,
            "binary version": 80,
            "cuda stream id": 0,
            "grid dim": f"({machine.blocks},1,1)",
            "block dim": f"({machine.block_size},1,1)",
            "shmem": machine.shared_bytes,
            "nregs": machine.kernel.registers,
            "accelsim tracer version": 4,
        }
        with (folder / "kernel-1.traceg").open("w") as file:
            file.writelines([*(f"-{key} = {value}\n" for key, value in header.items()), "#\n"])
            for block in range(machine.blocks):
                file.write(f"#BEGIN_TB\nthread block = {block},0,0\n")
                for warp, lines in enumerate(self._lines[block * warps : (block + 1) * warps]):
                    file.writelines([f"warp = {warp}\ninsts = {len(lines)}\n", *lines])
                file.write("#END_TB\n")
        pages = [] if cold else sorted(self._pages)
        warming = "".join(f"MemcpyHtoD,{page * _PAGE_BYTES:#x},{_PAGE_BYTES}\n" for page in pages)
        commands = folder / "kernelslist.g"
        commands.write_text(f"{warming}kernel-1.traceg\n")
        return commands

    def _add(self, issue: Issue) -> None:
        warps = np.flatnonzero(issue.warps).tolist()
        self.instructions += len(warps)
        results, sources = self._registers(issue)

        def emit(opcode: str, masks: list[int], ends: list[str]) -> None:
            """Add a line to each issuing warp. ``masks`` and ``ends`` are indexed by warp."""
            at, middle = f"{issue.instruction.address:x}", f"{results} {opcode} {sources}"
            for warp in warps:
                self._lines[warp].append(f"{at} {masks[warp]:x} {middle} {ends[warp]}\n")

        name, count = issue.instruction.name, len(self._lines)
        if name == "SHFL" and issue.lanes.any():  # it takes the way of a shared load
            emit("LDS", [1] * count, [_IN_ONE_BANK] * count)
        elif not issue.accesses:
            opcode, immediate = _opcode(issue)
            emit(opcode, _masks(issue.lanes), [f"0 {immediate}"] * count)
        for access in issue.accesses:
            if access.space == "shared":
                # n wavefronts become n lanes in one bank. An async copy's write is a store.
                counts = banks.wavefronts(access).tolist()
                self.wavefronts += sum(counts)
                opcode = "LDS" if name in ("LDS", "LDSM") else "STS"
                emit(opcode, [2**each - 1 for each in counts], [_IN_ONE_BANK] * count)
            else:
                emit(f"{name}.{8 * access.width}", _masks(access.lanes), _listed(access))
            if access.space == "global":
                pages = np.unique(access.addresses[access.lanes] // _PAGE_BYTES)
                self._pages.update(pages.tolist())

    def _registers(self, issue: Issue) -> tuple[str, str]:
        """Return the texts of the results and of the sources, keeping those written last."""
        read = {self._first_register.get(register, register) for register in issue.read}
        sources = sorted(read, key=lambda register: -self._written_at.get(register, 0))
        results = issue.written[:1]
        for result in results:
            kept = {r: f for r, f in self._first_register.items() if f not in issue.written}
            self._first_register = kept | dict.fromkeys(issue.written, result)
            self._written_at[result] = self.instructions
        return _counted(results), _counted(sources[:_MAX_SOURCES])


def _opcode(issue: Issue) -> tuple[str, int]:
    """Return the opcode and the immediate by which Accel-Sim times a non-memory instruction."""
    instruction = issue.instruction
    if not issue.lanes.any():
        return "NOP", 0
    if instruction.name == "DEPBAR":  # only the first scoreboard counts groups of async copies
        scoreboard, groups = instruction.operands[:2]
        return ("DEPBAR", int(groups, 16)) if scoreboard == "SB0" else ("NOP", 0)
    if instruction.name in ("I2F", "F2I", "F2F"):  # these run on the special function unit
        return "MUFU", 0
    return instruction.opcode, 0


def _masks(lanes: Array) -> list[int]:
    return (lanes.reshape(-1, WARP) @ _LANE_BITS).tolist()


def _listed(access: Access) -> list[str]:
    """Return the end of each warp's line: the width, and the address of every active lane."""
    rows = zip(access.addresses.reshape(-1, WARP), access.lanes.reshape(-1, WARP), strict=True)
    texts = (" ".join(map(hex, addresses[lanes].tolist())) for addresses, lanes in rows)
    return [f"{access.width} 0 {text} 0" for text in texts]


def _counted(registers: list[int]) -> str:
    return " ".join([str(len(registers)), *(f"R{register}" for register in registers)])
