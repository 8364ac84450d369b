"""The ways to build one kernel that the benchmarks compare."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import tvm

from tvm_smem_merge import check, devices, plan
from tvm_smem_merge.analysis.walk import outline_of
from tvm_smem_merge.config import FLAG, OPTIONS, STOCK_FLAG
from tvm_smem_merge.ir.sizes import declared_bytes
from tvm_smem_merge.passes.lowering import build_source, device_functions, lower

from . import gemm
from .tilings import Tiling

# So that a kernel that is too large still has figures.
_UNLIMITED = {"limit_bytes": 1 << 20}


@dataclass(frozen=True)
class Variant:
    name: str
    tiling: Tiling
    config: dict[str, Any]

    def func(self, size: tuple[int, int, int]) -> Any:
        return gemm.gemm(self.tiling, size)

    def is_right(self) -> bool:
        size = self.tiling.small_problem()
        func, (arguments, expected) = self.func(size), gemm.problem(self.tiling, size)
        try:
            build_source(func, "sm_80", self.config)
        except tvm.error.InternalError:  # StorageRewrite lays wmma tiles of two types together
            return False
        result = check(func, "sm_80", arguments, self.config)
        faults = [each for each in result.findings if each.kind != "invalid-launch"]  # see fits
        return not faults and bool((result.outputs[2] == expected).all())


def variants(tiling: Tiling) -> dict[str, Variant]:
    """Return the builds of a tiling to compare, by name.

    ``unmerged`` gives each buffer an array, or past the static limit its own part of a pool.
    """
    (ours,) = plan(gemm.gemm(tiling, tiling.small_problem()), "sm_80", gemm.CONFIG).kernels
    apart: dict[str, Any] = {"tirx.disable_storage_rewrite": True}
    if int(ours.unmerged_bytes) > _device("sm_80").static_limit:
        pools = {buffer.name: buffer.name for buffer in ours.buffers}
        apart = {FLAG: True, OPTIONS: {**_UNLIMITED, "pools": pools}}
    configs = {
        "unmerged": apart,
        "flag-off": {},
        "stock": {STOCK_FLAG: True},
        "stock-dynamic": {STOCK_FLAG: True},
        "ours": {FLAG: True, OPTIONS: _UNLIMITED},
    }
    dynamic = replace(tiling, scope="shared.dyn")
    return {
        name: Variant(name, dynamic if name == "stock-dynamic" else tiling, gemm.CONFIG | config)
        for name, config in configs.items()
    }


@dataclass(frozen=True)
class Launch:
    """A lowered kernel, and what a launch of it takes."""

    threads: int | None
    bytes: int
    dynamic: bool
    barriers: int

    def fits(self, arch: str) -> bool:
        device = _device(arch)
        return self.bytes <= (device.limit if self.dynamic else device.static_limit)

    def blocks_per_sm(self, arch: str) -> int:
        multiprocessor = _device(arch).multiprocessor
        assert multiprocessor
        return multiprocessor.blocks(self.bytes, self.threads) * self.fits(arch)


def _device(arch: str) -> devices.Device:
    device = devices.device("cuda", {"arch": arch})
    assert device
    return device


def launches(mod: Any, arch: str, config: dict[str, Any]) -> dict[str, Launch]:
    found = {}
    for name, func in device_functions(lower(mod, arch, config)).items():
        outline = outline_of(func.body)
        dynamic = any(a.buffer.ty.storage_scope == "shared.dyn" for a in outline.allocations)
        size, barriers = int(declared_bytes(func.body)), func.script().count("tvm_storage_sync")
        found[name] = Launch(outline.threads, size, dynamic, barriers)
    return found
