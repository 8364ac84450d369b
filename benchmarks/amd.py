"""What LLVM makes of TVM's own kernels for gfx942, merged and not: python -m benchmarks.amd."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tvm.support.rocm  # noqa: F401  (registers the callbacks that are replaced here)
import tvm_ffi

from tvm_smem_merge.config import FLAG
from tvm_smem_merge.passes.lowering import as_target, build

from . import library

ARCH = "gfx942"


@contextmanager
def _without_rocm() -> Iterator[None]:
    """Link no library, and keep the code object as LLVM wrote it."""
    hooks = {"tvm_callback_rocm_link": bytearray, "tvm_callback_rocm_bitcode_path": list}
    stock = {name: tvm_ffi.get_global_func(name) for name in hooks}
    try:
        for name, hook in hooks.items():
            tvm_ffi.register_global_func(name, lambda *a, hook=hook: hook(*a), override=True)
        yield
    finally:
        for name, hook in stock.items():
            tvm_ffi.register_global_func(name, hook, override=True)


def assembly(func: Any, config: Mapping[str, Any], arch: str = ARCH) -> str:
    with _without_rocm():
        return str(build(func, arch, config).imports[0].inspect_source("asm"))


def instructions(code: str) -> list[str]:
    return re.findall(r"(?m)^\s+([a-z]+_\w+.*)$", code.partition(".amdhsa_kernel")[0])


def figures(code: str) -> list[int]:
    """Return a kernel's instructions, barriers, waits, vector registers and LDS bytes."""
    lines = instructions(code)
    notes = (
        re.findall(rf"\.{name}:\s+(\d+)", code)[0]
        for name in ("vgpr_count", "group_segment_fixed_size")
    )
    counts = (sum(line.startswith(word) for line in lines) for word in ("s_barrier", "s_waitcnt"))
    return [len(lines), *counts, *map(int, notes)]


def main() -> None:
    library.TARGET = as_target(ARCH)
    print("| Kernel | Instructions | Barriers | Waits | Registers | LDS bytes |\n|" + " --- |" * 6)
    for name, make in library.EXAMPLES.items():
        func = make().func
        off, on = (figures(assembly(func, config)) for config in ({}, {FLAG: True}))
        print(
            "|", " | ".join([name, *(f"{a:,} / {b:,}" for a, b in zip(off, on, strict=True))]), "|"
        )


if __name__ == "__main__":
    main()
