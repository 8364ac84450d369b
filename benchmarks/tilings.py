"""The parameters of a tensor-core GEMM schedule."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

CHUNK = 16
"""Bytes in one vector copy, and in one row of an ldmatrix."""


@dataclass(frozen=True)
class Tiling:
    """A block computes ``m`` x ``n`` results, ``k`` deep at a time, for ``tiles`` tiles in turn.

    ``stages`` of 0 copies operands through registers; 1 to 4 is a cp.async pipeline.
    ``epilogue`` stores results directly, or stages them through shared memory: the whole tile, or
    a strip of 16 rows for each warp. Only mma can read swizzled operands.
    """

    dtype: Literal["int8", "float16"] = "float16"
    instruction: Literal["wmma", "mma"] = "mma"
    m: int = 128
    n: int = 128
    k: int = 32
    warps_m: int = 2
    warps_n: int = 2
    stages: int = 0
    layout: Literal["plain", "padded", "swizzled"] = "padded"
    epilogue: Literal["direct", "strip", "tile"] = "strip"
    tiles: int = 1
    scope: Literal["shared", "shared.dyn"] = "shared"
    drains: bool = True
    """Whether a pipeline is followed by a wait for all of its copies."""

    def __post_init__(self) -> None:
        if self.layout == "swizzled" and self.instruction == "wmma":
            raise ValueError("wmma cannot read swizzled operands")
        if self.m % (16 * self.warps_m) or self.n % (16 * self.warps_n) or self.k * self.item % 32:
            raise ValueError(f"{self.name} does not divide into whole fragments")
        if any(rows * self.k * self.item % (CHUNK * self.threads) for rows in (self.m, self.n)):
            raise ValueError(f"{self.name} does not divide into whole copies")

    @property
    def item(self) -> int:
        return 1 if self.dtype == "int8" else 2

    @property
    def accumulator(self) -> str:
        return "int32" if self.dtype == "int8" else "float32"

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def name(self) -> str:
        shape = f"{self.m}x{self.n}x{self.k}-w{self.warps_m}x{self.warps_n}-s{self.stages}"
        parts = [self.dtype, self.instruction, shape, self.layout, self.epilogue]
        if self.tiles > 1:
            parts.append("persistent")
        return "-".join(parts)

    def small_problem(self) -> tuple[int, int, int]:
        """Return the least M, N and K that take every loop round more than once."""
        return self.m, self.n * self.tiles, self.k * (self.stages + 2)


# Tile, depth in bytes, warps, stages, epilogue, tiles for each block.
_SHAPES: list[Any] = [
    (128, 128, 64, 2, 2, 0, "strip", 1),
    (128, 128, 128, 2, 2, 0, "direct", 1),
    (128, 128, 128, 2, 2, 0, "strip", 1),
    (128, 64, 128, 2, 2, 0, "tile", 2),
    (128, 128, 128, 2, 2, 1, "tile", 1),
    (64, 128, 128, 2, 2, 2, "tile", 1),
    (128, 128, 64, 2, 2, 2, "strip", 1),
    (128, 256, 64, 2, 4, 2, "direct", 1),
    (128, 128, 64, 2, 2, 3, "direct", 1),
    (128, 128, 64, 2, 2, 3, "tile", 1),
    (128, 128, 128, 2, 2, 3, "strip", 2),
    (128, 256, 64, 2, 4, 3, "strip", 1),
    (256, 128, 128, 4, 2, 3, "tile", 1),
    (128, 128, 64, 2, 2, 4, "strip", 1),
]
_DTYPES: list[Any] = [("int8", 1), ("float16", 2)]
_FAMILIES: list[Any] = [("wmma", "padded"), ("mma", "swizzled")]

TILINGS = [
    Tiling(dtype, instruction, m, n, depth // item, down, across, stages, layout, epilogue, tiles)
    for dtype, item in _DTYPES
    for instruction, layout in _FAMILIES
    for m, n, depth, down, across, stages, epilogue, tiles in _SHAPES
]
# As a first draft would be written: the optimisations must tune these.
PLAIN_TILINGS = [
    Tiling(dtype, instruction, k=depth // item, layout="plain")
    for dtype, item in _DTYPES
    for instruction, _ in _FAMILIES
    for depth in (64, 128)
]
