"""Compiles CUDA source for sm_80 with TVM's flags, and parses the machine code."""

import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tvm_smem_merge.report import ptxas

from ..errors import SetupError

ARCH = "sm_80"
_SECTION = "//--------------------- "


@dataclass(frozen=True)
class Instruction:
    """``@guard name.modifiers operands``. A branch's label has become an address."""

    address: int
    guard: str
    name: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]

    @property
    def opcode(self) -> str:
        return ".".join((self.name, *self.modifiers))


@dataclass(frozen=True)
class Kernel:
    """A kernel's instructions by their addresses, and the resources that ptxas gave it.

    ``literals`` are the constants that ptxas keeps in bank 2.
    """

    code: dict[int, Instruction]
    registers: int
    spilled_bytes: int
    static_bytes: int
    literals: bytes = b""


def find_nvdisasm() -> str | None:
    """Return the path of nvdisasm, from the PATH or else from NVIDIA's Python package."""
    packaged = (shutil.which("nvdisasm", path=Path(each, "nvidia/cu13/bin")) for each in sys.path)
    return shutil.which("nvdisasm") or next(filter(None, packaged), None)


def require_tools() -> tuple[str, str]:
    """Return the paths of nvcc and nvdisasm, or raise an error that says which is missing."""
    if not (nvcc := shutil.which("nvcc")):
        raise SetupError("nvcc, from the CUDA toolkit, is not on the PATH")
    if not (nvdisasm := find_nvdisasm()):
        raise SetupError("nvdisasm is not on the PATH: pip install nvidia-cuda-nvdisasm")
    return nvcc, nvdisasm


def compile_kernel(source: str) -> Kernel:
    """Return the machine code of the only kernel in some CUDA source."""
    require_tools()
    cubin, log = ptxas.compiled(source, ARCH)
    (usage,) = ptxas.usages_in(log).values()
    static = re.search(r"(\d+) bytes smem", log)
    static_bytes = int(static[1]) if static else 0
    listing, literals = _disassembled(cubin)
    return Kernel(parse(listing), usage.registers, usage.spilled_bytes, static_bytes, literals)


def load_kernel(cubin: bytes) -> Kernel:
    """Return the machine code of a cubin's only kernel, whose shared memory is all dynamic."""
    listing, literals = _disassembled(cubin)
    code = parse(listing)
    (registers,) = re.findall(r"SHI_REGISTERS=(\d+)", listing)
    spills = (each.modifiers for each in code.values() if each.name == "STL")
    spilled_bytes = sum(16 if "128" in each else 8 if "64" in each else 4 for each in spills)
    return Kernel(code, int(registers), spilled_bytes, static_bytes=0, literals=literals)


def _disassembled(cubin: bytes) -> tuple[str, bytes]:
    """Return the listing of a cubin's only kernel, and its literals."""
    _, nvdisasm = require_tools()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        done = subprocess.run([nvdisasm, path], capture_output=True, text=True)
    if done.returncode:
        raise SetupError(f"nvdisasm failed: {done.stderr.strip()}")
    sections = done.stdout.split(_SECTION)
    (listing,) = (each for each in sections if each.startswith(".text."))
    bank = "".join(each for each in sections if each.startswith(".nv.constant2."))
    return listing, bytes.fromhex("".join(re.findall(r"0x(\w\w)\b", bank)))


def parse(listing: str) -> dict[int, Instruction]:
    """Return the instructions that nvdisasm printed for one kernel, by their addresses."""
    labels = dict(re.findall(r"(\.L_\w+):(?=[^/]*/\*([0-9a-f]+)\*/)", listing))
    listing = re.sub(r"`\((\.L_\w+)\)", lambda label: "0x" + labels[label[1]], listing)
    listing = re.sub(r"\(\*.*?\*\)|\.reuse", "", listing)
    code = {}
    for at, guard, opcode, rest in re.findall(r"/\*(\w+)\*/\s+(?:@(\S+) )?([\w.]+)(.*);", listing):
        name, *modifiers = opcode.split(".")
        operands = tuple(each.strip() for each in rest.split(",") if each.strip())
        code[int(at, 16)] = Instruction(int(at, 16), guard, name, tuple(modifiers), operands)
    return code
