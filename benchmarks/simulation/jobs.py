"""Lists the kernels to simulate: real tiles and grids, with their loops cut short.

Most grids have 648 blocks. An SM then gets 6, which 1, 2 or 3 resident blocks divide.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tvm_smem_merge import demo

from .. import gemm, llm, movers, scheduled
from ..comparison import by_hand
from ..custom import attention, experts, sparse
from ..library import random
from ..llm import HALF, Attention, Case
from ..tilings import Tiling
from ..triton_peer.tiles import Peer, same_tile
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


def _sampled(make: Callable[[], Any]) -> Case:
    """Return a function whose parameters are all arrays, with random arguments."""
    func = make()
    types = [each.ty for each in func.params]
    return Case(func, lambda: [llm.sample(str(t.dtype.dtype), *map(int, t.shape)) for t in types])


def _scalar_gemm(tile: int, depth: int, total_depth: int, dtype: str = _FLOAT) -> Job:
    make = partial(kernels.scalar_gemm, (18 * tile, 36 * tile, total_depth), tile, depth, dtype)
    return Job(partial(_sampled, make), references.matmul)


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

TRITON = {
    "matmul_f16": Peer(dynamic=True),
    "matmul_kn": Peer(k_by_n=True, dynamic=True),
    "matmul_int8": Peer(dynamic=True),
    **{f"draft_{name}": same_tile(t) for name, t in _DRAFT_TILINGS.items()},
}
"""The jobs that Triton also does."""

CUSTOM = {
    "flash_attention": Job(partial(attention.case, 108, 384), attention.expected, -1, gemm.CONFIG),
    "fused_moe": Job(partial(experts.case, 6, 54, 1536, 768), experts.expected, -1, gemm.CONFIG),
    "block_sparse": Job(partial(sparse.case, 2304, 2304, 1536), sparse.expected, -1, gemm.CONFIG),
}
"""First drafts of kernels that TVM does not ship."""

SCHEDULES = {
    # The demo's matrices are square. This size gives an SM 6 blocks.
    "demo_int8": Job(partial(_sampled, partial(demo.gemm, 3200)), references.matmul),
    "tensorized_f16": Job(
        partial(_sampled, partial(scheduled.gemm, _ROWS, _COLUMNS, _DEPTH)), references.matmul
    ),
}
"""The demo, and a GEMM from a schedule. Both stage their results as well as their operands."""

_plain = partial(Tiling, layout="plain", epilogue="direct")
FITTING = {
    "one_warp": _gemm(_plain(m=32, n=32, warps_m=1, warps_n=1), 1024, (36, 36)),
    "small_tile": _gemm(_plain(m=64, n=64), 768, (36, 36)),
    "deep_tile": _gemm(_plain(instruction="wmma", m=64, n=64, k=128), 768),
    "wide_tile": _gemm(_plain(n=256, warps_n=4), 512, (18, 12)),
    "lone_block": _gemm(_plain(m=64, k=64), 2048, (9, 12)),
    # nvcc unrolls the drafts' short loops completely, which it cannot do at a real depth.
    "long_loop": _gemm(_plain(), 2560, (18, 12)),
    "long_loop_k64": _gemm(_plain(k=64), 3072, (18, 12)),
    "long_loop_wmma": _gemm(_plain(instruction="wmma", k=64), 2560, (18, 12)),
    "long_loop_int8": _gemm(_plain("int8", k=64), 4096, (18, 12)),
    "short_loop": _gemm(_plain(m=64, epilogue="strip"), 128),
    "padded_tile": _gemm(_plain(instruction="wmma", n=64, layout="padded"), 640),
    "int8_tile": _gemm(_plain("int8", m=64, k=64, warps_n=4, n=128), 1024),
    "scalar_64x16": _scalar_gemm(tile=64, depth=16, total_depth=128),
    "scalar_32x32": _scalar_gemm(tile=32, depth=32, total_depth=256),
    "split_k": Job(
        partial(_sampled, partial(kernels.split_k_gemm, (16, 3456, 768), 4, 8, 64)),
        references.matmul,
    ),
    "convolution": Job(
        partial(_sampled, partial(kernels.convolution, 108, 128, 32)), references.convolution
    ),
    "plain_transpose": Job(
        partial(_sampled, partial(movers.transpose, 1728, 2048)), references.transpose, cold=True
    ),
    "gather": Job(partial(_gather, 8192, 10368, 512), references.gather, cold=True),
}
"""Further tiles, depths and numbers of threads, to fit the cost model to."""

REMEDIED = {
    "staged_wmma": _gemm(Tiling(instruction="wmma", epilogue="tile"), 512),
    "staged_mma": _gemm(Tiling(m=64, n=128, layout="swizzled", epilogue="tile"), 512),
    "widened_tiles": _scalar_gemm(tile=64, depth=64, total_depth=128, dtype=HALF),
    "busy_ring": _gemm(Tiling(layout="swizzled", stages=3, drains=False), 512),
}
"""Kernels whose peak is a staged result, a widened tile, or a ring with copies in flight."""

JOBS = {
    **LIBRARY,
    **DRAFTS,
    **{name.replace("draft", "hand"): job for name, job in BY_HAND.items()},
    **CUSTOM,
    **FITTING,
    **REMEDIED,
}
"""Every job but the schedules, by name."""
