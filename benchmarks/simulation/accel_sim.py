"""Finds the user's Accel-Sim, and has it time a trace on one SM of an A100."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tvm_smem_merge import devices

from .errors import SetupError
from .trace import Trace
from .tracer.machine import Machine
from .tracer.sass import ARCH

SHIPPED_CONFIGS = (
    "gpgpu-sim/configs/tested-cfgs/SM86_RTX3070/gpgpusim.config",
    "configs/tested-cfgs/SM86_RTX3070/trace.config",
)
"""Accel-Sim's configuration of an Ampere card, within its folder gpu-simulator."""
DIFFERENCES = Path(__file__).with_name("a100_slice.config")


def resident_blocks(machine: Machine) -> int:
    """Return how many of a launch's blocks an SM can hold at once."""
    device = devices.device("cuda", {"arch": ARCH})
    assert device and device.multiprocessor
    registers = machine.kernel.registers
    return device.multiprocessor.blocks(machine.shared_bytes, machine.block_size, registers)


@dataclass(frozen=True)
class Simulator:
    """Accel-Sim's program, and the files of its settings. A later file overrides an earlier."""

    program: Path
    configs: tuple[Path, ...]

    @classmethod
    def find(cls, program: str | Path, source: str | Path | None = None) -> Simulator:
        """Locate the program and its configuration, which is in ``source`` or above the program."""
        if not (found := shutil.which(program)):
            raise SetupError(f"{program} is not a program: give the path of accel-sim.out")
        path = Path(found).resolve()
        for folder in [Path(source), Path(source, "gpu-simulator")] if source else path.parents:
            shipped = [folder.resolve() / name for name in SHIPPED_CONFIGS]
            if all(each.is_file() for each in shipped):
                return cls(path, (*shipped, DIFFERENCES))
        place = f"in {source}" if source else f"above {path}"
        raise SetupError(
            f"{' and '.join(SHIPPED_CONFIGS)} are not {place}: "
            "give Accel-Sim's folder as --simulator-source"
        )

    def cycles(self, trace: Trace, cold: bool) -> int:
        """Return the cycles that a trace takes. Unless ``cold``, its tensors start in L2."""
        with tempfile.TemporaryDirectory() as folder:
            commands = trace.write(Path(folder), cold)
            command = [str(self.program), "-trace", f"./{commands.name}"]
            for config in self.configs:
                command += ["-config", str(config)]
            command += _settings(trace.machine, cold)
            try:
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            except OSError as error:
                raise SetupError(f"{self.program} does not start: {error.strerror}") from error
        cycles = re.findall(r"gpu_tot_sim_cycle = (\d+)", done.stdout)
        blocks = re.findall(r"gpu_tot_issued_cta = (\d+)", done.stdout)
        is_complete = cycles and blocks[-1:] == [str(trace.machine.blocks)]
        if done.returncode or not is_complete or "deadlock detected" in done.stdout:
            last_words = f"{done.stdout[-400:]}\n{done.stderr[-400:]}".strip()
            raise SetupError(f"{self.program} did not finish the trace: {last_words}")
        return int(cycles[-1])


def _settings(machine: Machine, cold: bool) -> list[str]:
    """Return the options that depend on the launch."""
    settings = ["-gpgpu_shader_cta", str(resident_blocks(machine))]
    # A tile's rows would all fall in one slice of L2 unless hashed. Streams keep DRAM's rows whole.
    settings += ["-gpgpu_memory_partition_indexing", "0" if cold else "4"]
    if any(each.opcode.startswith("IMMA.16816") for each in machine.kernel.code.values()):
        # This product is half the work of the one that is configured.
        settings += ["-trace_opcode_latency_initiation_spec_op_3", "12,4"]
    return settings
