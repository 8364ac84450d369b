"""What ``optimize`` does to machine code, with no GPU: python -m benchmarks.registers."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

from tvm_smem_merge.pipeline.lowering import build_source
from tvm_smem_merge.report import ptxas

from . import gemm, llm, movers
from .library import TARGET
from .speed import ALONE, OPTIMIZE, SIZE, by_hand
from .tilings import PLAIN_TILINGS


def kernels() -> Iterator[tuple[str, Any, dict[str, Any], Any]]:
    """Yield each with its configuration, and with its version by hand, if there is one."""
    for tiling in PLAIN_TILINGS[::2]:
        name = f"draft {tiling.dtype} {tiling.instruction}"
        yield name, gemm.gemm(tiling, SIZE), gemm.CONFIG, gemm.gemm(by_hand(tiling), SIZE)
    for name, make in llm.CASES.items():
        yield name, make().func, {}, None
    yield "plain transpose", movers.transpose(8192, 8192), {}, None
    yield "row gather", movers.gather(65536, 65536, 1024), {}, None


def longest_loop(cubin: bytes) -> int:
    """Return the most instructions that a backward branch spans, fall-backs included."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output(["nvdisasm", "-c", file.name], text=True)
    labels, spans, count = dict[str, int](), [0], 0
    for label, instruction in re.findall(r"(?m)^(\.L\w+):|/\*[0-9a-f]{4,}\*/(.*)", listing):
        labels[label], count = count, count + bool(instruction)
        spans += (
            count - labels[to] for to in re.findall(r"BRA.*(\.L\w+)", instruction) if to in labels
        )
    return max(span for span in spans if span != 1)  # each kernel ends in a branch to itself


def figures(func: Any, config: dict[str, Any]) -> str:
    """Return registers, spilled bytes and the longest loop."""
    cubin, log = ptxas.compiled(build_source(func, TARGET, config), "sm_80")
    (usage,) = ptxas.usages_in(log).values()
    return f"{usage.registers} / {usage.spilled_bytes} / {longest_loop(cubin)}"


if __name__ == "__main__":
    print("| Kernel | The flag alone | `optimize` | By hand |\n| --- | --- | --- | --- |")
    for name, func, config, expert in kernels():
        cells = [figures(func, config | each) for each in (ALONE, OPTIMIZE)]
        cells.append(figures(expert, config | ALONE) if expert else "")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
