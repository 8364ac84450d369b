"""Builds one copy for each element type, width, mask and target, under several sets of options.

Whatever builds with the flag off must build with it. Each cell has a process of its own, so that a
crash is a failure like any other. A seed is a cell's number in a fixed shuffle.
"""

import os
import random
import warnings
from itertools import product

import tvm

from benchmarks import amd
from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.passes.lowering import as_target, device_functions, lower, source_of

from ..helpers.kit import config, script, under
from .copies import DTYPES, constant, masked_store
from .verdicts import CANNOT_LOWER, EXPECTED_WARNINGS

LANES = 1, 2, 3, 4, 6, 8
MASKS = [("none", ""), ("call", "i < n"), ("branch", "tx < n"), ("select", 'T.Cast("bool", n - i)')]
TARGETS = "sm_75", "sm_80", "sm_90a", "gfx90a", "gfx942", "opencl", "metal", "webgpu"
OPTIONS = [
    {},
    {"optimize": True},
    {"coalesce_copies": True, "avoid_bank_conflicts": True},
    {"optimize": True, "direct_copies": True, "pipeline_stages": 2},
]
CELLS = [*product(DTYPES, LANES, MASKS, TARGETS)]
random.Random(0).shuffle(CELLS)


def copy_of(dtype, lanes, mask):
    """Return a kernel whose copy is strided, and whose reads have bank conflicts."""
    step = 1 << (lanes - 1).bit_length()
    element = f"(tx * 2 + i) * {step} + v"
    store = masked_store(
        mask[0], f"a[{element}]", f"flat[k * 64 + {element}]", mask[1], constant(dtype, 0)
    )
    fill = under("for i in range(2):", under(f"for v in T.vectorized({lanes}):", store))
    body = [
        f"a: {dtype}[{128 * step}]",
        f"b: {dtype}[64]",
        f'flat = T.decl_buffer((2048,), "{dtype}", data=A.data)',
        under("for k in range(n):", f"{fill}\nX[k, tx] = a[flip * {2 * step} + {lanes - 1}]"),
        "b[tx] = A[0, tx]\nX[7, tx] = b[flip]",
    ]
    return script("\n".join(body), dtype=dtype).replace("(8, 64)", "(32, 64)")


class MatrixTrial:
    def __init__(self, seed):
        *kernel, self.target = CELLS[seed % len(CELLS)]
        self.script = f"# {self.target}\n{copy_of(*kernel)}"

    def fault(self, **options):
        """Return the last words of a process that builds the cell, or "" if it ends well."""
        output, child_output = os.pipe()
        if not (child := os.fork()):
            try:
                for status in self._builds(options):
                    os.write(child_output, f"\n{status}".encode())
            except Exception as error:
                os.write(child_output, f": {' '.join(str(error).split())[:300]}".encode())
            finally:
                os._exit(0)
        os.close(child_output)
        with open(output) as said:
            last = said.read().rpartition("\n")[2]
        os.waitpid(child, 0)
        return CANNOT_LOWER if last.startswith(CANNOT_LOWER) else last

    def _builds(self, options):
        """Build the kernel in each way, and first yield what it means if that does not return."""
        yield CANNOT_LOWER
        func = tvm.script.from_source(self.script)
        self._build(func, {})
        warnings.simplefilter("error", MergeWarning)
        warnings.filterwarnings("ignore", EXPECTED_WARNINGS, MergeWarning)
        for more in OPTIONS:
            yield f"it does not build with {options | more}"
            self._build(func, config(**options | more))
        yield ""

    def _build(self, func, given):
        if self.target.startswith("gfx"):
            return amd.assembly(func, given, self.target)
        lowered = lower(func, self.target, given)
        return source_of(lowered, device_functions(lowered), as_target(self.target))

    def shrunk(self, **options):
        return self
