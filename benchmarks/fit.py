"""Counts the kernels that fit each device: in stock TVM, with the flag, and with ``fit``.

python -m benchmarks.fit [--simulate PATH/accel-sim.out]

With the simulator, it also prints what each remedy of ``fit`` costs.
"""

import argparse
import sys
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import tvm
from tvm.relax.frontend.nn.llm import kv_cache

from tvm_smem_merge import check
from tvm_smem_merge.config import FLAG, OPTIONS
from tvm_smem_merge.passes import lowering
from tvm_smem_merge.passes.job import Outcome
from tvm_smem_merge.passes.module import collecting
from tvm_smem_merge.passes.trials import lowered_with_outcomes
from tvm_smem_merge.report.other_builds import stock_kernels

from . import gemm, llama, vit
from .comparison import ALONE, head, row
from .simulation import JOBS, SetupError, Simulator, measure
from .tilings import TILINGS, Tiling

KIB = 1024
HEAD_WIDTHS = 64, 128, 256, 512
T4_LIMIT = 64 * KIB
SIMULATED = [
    *((name, T4_LIMIT) for name in ("matmul_f16", "matmul_kn", "matmul_int4")),
    ("prefill", 21 * KIB),
    ("padded_tile", 12 * KIB),
    ("staged_wmma", 40 * KIB),
    ("staged_wmma", 20 * KIB),
    ("staged_mma", 20 * KIB),
    ("widened_tiles", 16 * KIB),
    ("busy_ring", 48 * KIB),
]
"""The jobs to simulate, each with a limit. Between them they need every remedy."""


class Device(NamedTuple):
    """A target, and a limit that replaces its own."""

    target: str
    limit: int | None = None

    def __str__(self) -> str:
        return f"{self.target} at {self.limit // KIB} KiB" if self.limit else self.target


DEVICES = [
    *map(Device, ("sm_75", "sm_86", "metal")),
    *(Device("webgpu", kib * KIB) for kib in (16, 32)),
]


def llm_kernels(target: Any) -> Any:
    """Return the Llama's kernels, with attention as TVM tiles it for a target and each head."""
    mod = lowering.prim_funcs_of_model(llama.exported(), target)
    others = ((var.name_hint, f) for var, f in mod.functions.items())
    functions = {name: f for name, f in others if not name.startswith(("batch_", "tree_attn"))}
    rest: tuple[Any, ...] = {}, target
    for width in HEAD_WIDTHS:
        heads = llama.KEY_HEADS, llama.HEADS, width
        functions |= {
            f"prefill_{width}": kv_cache._attention_prefill(*heads, "float16", False, *rest),
            f"decode_{width}": kv_cache._attention_decode(*heads, "float16", False, *rest),
            f"tree_{width}": kv_cache.tree_attn(*heads, "float16", *rest),
            f"ragged_{width}": kv_cache._attention_prefill_ragged(
                *heads, width, "float16", {}, target
            ),
        }
    return tvm.IRModule({name: f.with_attr("global_symbol", name) for name, f in functions.items()})


def vit_kernels(target: Any) -> Any:
    """Return the ViT's kernels, as TVM schedules them for a target."""
    return lowering.prim_funcs_of_model(vit.exported(), target)


def _outcomes(mod: Any, target: Any, **options: Any) -> list[Outcome]:
    with collecting() as outcomes:
        lowering.lower(mod, target, {FLAG: True, OPTIONS: options})
    return [outcome for outcome in outcomes if outcome.given.kernel.buffers]


def counts(mod: Any, target: Any, limit: int | None) -> tuple[int, int, int, int]:
    """Return how many kernels have shared memory, and how many fit in each of the three builds."""
    merged, fitted = (_outcomes(mod, target, limit_bytes=limit, fit=fit) for fit in (False, True))
    stock = stock_kernels(mod, target, {}, merged[0].budget.device.backend, compiled=())

    def fits_in_stock(outcome: Outcome) -> bool:
        kernel, budget = stock.get(outcome.job.name), outcome.budget
        most = budget.limit if budget.has_dynamic else min(budget.limit, budget.device.static_limit)
        return kernel is not None and isinstance(kernel.size, int) and kernel.size <= most

    with_flag, with_fit = (sum(outcome.fits for outcome in each) for each in (merged, fitted))
    return len(merged), sum(map(fits_in_stock, merged)), with_flag, with_fit


def table() -> Iterator[str]:
    """Yield the lines of the table of kernels that fit."""
    yield head("Model", "Device", "Kernels", "Fit in stock TVM", "With the flag", "With `fit`")
    for name, kernels in ("LLM", llm_kernels), ("ViT", vit_kernels):
        for device in DEVICES:
            target = lowering.as_target(device.target)
            yield row(name, str(device), *map(str, counts(kernels(target), target, device.limit)))


def tilings_table() -> Iterator[str]:
    """Yield the lines of the table of GEMM tilings that are usable: they fit, and are right."""
    yield head("Device", "Tilings", "Usable with the flag", "With `fit`")
    # Turing has neither cp.async nor the shapes of mma that the other tilings use.
    on_turing = [each for each in TILINGS if each.instruction == "wmma" and not each.stages]
    for device in Device("sm_75"), Device("sm_80", T4_LIMIT), Device("sm_86"):
        own = on_turing if device.target == "sm_75" else TILINGS
        usable = (sum(_is_usable(each, device, fit) for each in own) for fit in (False, True))
        yield row(str(device), str(len(own)), *map(str, usable))


def _is_usable(tiling: Tiling, device: Device, fit: bool) -> bool:
    arch, options = device.target, {"fit": fit, "limit_bytes": device.limit}
    size, config = tiling.small_problem(), {**gemm.CONFIG, FLAG: True, OPTIONS: options}
    func, (arguments, expected) = gemm.gemm(tiling, size), gemm.problem(tiling, size)
    if not all(outcome.fits for outcome in lowered_with_outcomes(func, arch, config)[1]):
        return False
    result = check(func, arch, arguments, config)
    return not result.findings and bool((result.outputs[2] == expected).all())


def prices(simulator: Simulator) -> Iterator[str]:
    """Yield the lines of the table of simulated cycles, with ``fit`` over those without."""
    yield head("Kernel", "Limit", "Bytes", "With `fit`", "Simulated cycles over the flag alone")
    for name, limit in SIMULATED:
        tight = {FLAG: True, OPTIONS: {"fit": True, "limit_bytes": limit}}
        before, after = (measure(JOBS[name], config, simulator) for config in (ALONE, tight))
        sizes = (f"{figures.shared_bytes:,}" for figures in (before, after))
        yield row(name, f"{limit:,}", *sizes, f"{after.cycles / before.cycles:.2f}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("--simulate", metavar="ACCEL_SIM", help="the path of accel-sim.out")
    parser.add_argument("--simulator-source", metavar="FOLDER", help="Accel-Sim's folder")
    given = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    for line in chain(table(), [""], tilings_table(), [""]):
        print(line, flush=True)
    if given.simulate:
        try:
            print(*prices(Simulator.find(given.simulate, given.simulator_source)), sep="\n")
        except SetupError as error:
            print(f"Cannot simulate: {error}", file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
