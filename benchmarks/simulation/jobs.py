"""Lists the kernels to simulate: real tiles and grids, with their loops cut short.

Most grids have 648 blocks. An SM then gets 6, which 1, 2 or 3 resident blocks divide.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .. import gemm, llm, movers
from ..comparison import by_hand
from ..library import random
from ..llm import HALF, Attention, Case
from ..tilings import Tiling
from . import kernels, references
from .figures import Job

_FLOAT = "float32"
_ROWS, _COLUMNS, _DEPTH = 2304, 4608, 512


def _gemm(tiling: Tiling, depth: int, blocks: tuple[int, int] = (18, 36)) -> Job:
    size = blocks[0] * tiling.m, blocks[1] * tiling.n, depth

    def arguments() -> list[Any]:
        operands = [llm.sample(tiling.dtype, rows, depth) for rows in size[:2]]
        return [*operands, np.zeros(size[:2], tiling.accumulator)]

    return Job(lambda: Case(gemm.gemm(tiling, size), arguments), references.matmul, -1, gemm.CONFIG)


def _on_floats(make: Callable[[], Any]) -> Case:
    """Return a function whose parameters are all arrays of floats, with random arguments."""
    func = make()
    return Case(func, lambda: [random(_FLOAT, *map(int, each.ty.shape)) for each in func.params])


def _scalar_gemm(tile: int, depth: int, total_depth: int) -> Job:
    make = partial(kernels.scalar_gemm, (18 * tile, 36 * tile, total_depth), tile, depth)
    return Job(partial(_on_floats, make), references.matmul)


def _gather(entries: int, lookups: int, width: int) -> Case:
    def arguments() -> list[Any]:
        rows = np.random.default_rng(0).integers(entries, size=lookups, dtype="int32")
        return [random(_FLOAT, entries, width), rows, np.zeros((lookups, width), _FLOAT)]

    return Case(movers.gather(entries, lookups, width), arguments)


def _matmul(make: Callable[..., Case], expected: Callable[..., Any], depth: int = _DEPTH) -> Job:
    return Job(partial(make, _ROWS, _COLUMNS, depth, dynamic=True), expected)


def _decode(sizes: Attention) -> Job:
    return Job(partial(llm.paged_decode, sizes), references.paged_decode, 7, cold=True)


LIBRARY = {
    "matmul_f16": _matmul(partial(llm.matmul, HALF), references.matmul),
    "matmul_kn": _matmul(llm.plain_linear, references.plain_linear, 384),
    "matmul_int4": _matmul(llm.int4_matmul, references.int4_matmul),
    "matmul_int8": _matmul(llm.int8_matmul, references.matmul),
    "matmul_f32": Job(partial(llm.matmul, _FLOAT, 1152, 2304, 192, True), references.matmul),
    "gemv_int4": Job(partial(llm.int4_gemv, 11008, 4096), references.int4_matmul, cold=True),
    "softmax": Job(partial(llm.softmax, 324, 16000, True), references.softmax, cold=True),
    "layer_norm": Job(partial(llm.layer_norm, 1296, 5120, True), references.layer_norm, cold=True),
    "transpose": Job(partial(llm.transpose, 1536, 2304), references.transpose, cold=True),
    # Prefill launches 16 blocks for each key head, and decode one for each key head of a query.
    "prefill": Job(partial(llm.paged_prefill, Attention(128, 160)), references.paged_prefill, 8),
    "ragged": Job(partial(llm.ragged_prefill, Attention(128, 160)), references.ragged_prefill, 7),
    "decode_sparse": _decode(Attention(queries=12, keys=768)),
    "decode_crowded": _decode(Attention(queries=81, keys=128)),
}
"""TVM's own kernels for LLMs."""

_DRAFT_TILINGS = {
    "f16_wmma": Tiling("float16", "wmma", layout="plain", epilogue="direct"),
    "f16_mma": Tiling("float16", "mma", layout="plain"),
    "f16_mma_k64": Tiling("float16", "mma", k=64, layout="plain", epilogue="direct"),
    "int8_wmma": Tiling("int8", "wmma", k=64, layout="plain", epilogue="direct"),
    "int8_mma_k128": Tiling("int8", "mma", k=128, layout="plain", epilogue="direct"),
}
DRAFTS = {f"draft_{name}": _gemm(t, 2 * _DEPTH // t.item) for name, t in _DRAFT_TILINGS.items()}
"""GEMMs as a first draft would be written."""
BY_HAND = {
    f"draft_{name}": _gemm(by_hand(t), 2 * _DEPTH // t.item) for name, t in _DRAFT_TILINGS.items()
}
"""The same tiles, padded and pipelined by hand, under the names of their drafts."""

_plain = partial(Tiling, layout="plain", epilogue="direct")
FITTING = {
    "one_warp": _gemm(_plain(m=32, n=32, warps_m=1, warps_n=1), 1024, (36, 36)),
    "small_tile": _gemm(_plain(m=64, n=64), 768, (36, 36)),
    "deep_tile": _gemm(_plain(instruction="wmma", m=64, n=64, k=128), 768),
    "wide_tile": _gemm(_plain(n=256, warps_n=4), 512, (18, 12)),
    "lone_block": _gemm(_plain(m=64, k=64), 2048, (9, 12)),
    "short_loop": _gemm(_plain(m=64, epilogue="strip"), 128),
    "padded_tile": _gemm(_plain(instruction="wmma", n=64, layout="padded"), 640),
    "int8_tile": _gemm(_plain("int8", m=64, k=64, warps_n=4, n=128), 1024),
    "scalar_64x16": _scalar_gemm(tile=64, depth=16, total_depth=128),
    "scalar_32x32": _scalar_gemm(tile=32, depth=32, total_depth=256),
    "convolution": Job(
        partial(_on_floats, partial(kernels.convolution, 108, 128, 32)), references.convolution
    ),
    "plain_transpose": Job(
        partial(_on_floats, partial(movers.transpose, 1728, 2048)), references.transpose, cold=True
    ),
    "gather": Job(partial(_gather, 8192, 10368, 512), references.gather, cold=True),
}
"""Further tiles, depths and numbers of threads, to fit the cost model to."""

JOBS = {
    **LIBRARY,
    **DRAFTS,
    **{name.replace("draft", "hand"): job for name, job in BY_HAND.items()},
    **FITTING,
}
"""Every job, by name."""
