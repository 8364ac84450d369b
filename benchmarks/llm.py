"""TVM's own kernels at the sizes of an LLM of 8 billion parameters, with their arguments."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import te, topi
from tvm.relax.frontend.nn.llm import kv_cache
from tvm.s_tir import dlight

from .library import PAGE, TARGET, ints, linear, random

TOKENS, WIDTH, VOCABULARY = 2048, 4096, 32000
HEADS, KEY_HEADS, HEAD_WIDTH, BATCH = 32, 8, 128, 16
HALF = "float16"


class Case(NamedTuple):
    """Arguments are large, so they are made on demand."""

    func: Any
    arguments: Callable[[], list[Any]]


def _scheduled(rule: Any, define: Callable[..., Any], dtype: str, *shapes: tuple[int, ...]) -> Case:
    extents = ([tvm.tirx.const(extent, "int64") for extent in shape] for shape in shapes)
    tensors = [
        te.placeholder(each, dtype, name) for each, name in zip(extents, "ABC", strict=False)
    ]
    result = define(*tensors)
    with tvm.target.Target(TARGET) as target:
        func = rule.apply(te.create_prim_func([*tensors, result]), target, False).mod["main"]
    output = partial(np.zeros, [*map(int, result.shape)], dtype)
    return Case(func, lambda: [*(random(dtype, *shape) for shape in shapes), output()])


def _matmul(dtype: str) -> Case:
    return _scheduled(dlight.gpu.Matmul(), linear, dtype, (1, TOKENS, WIDTH), (WIDTH, WIDTH))


def _gemv() -> Case:
    return _scheduled(dlight.gpu.GEMV(), linear, HALF, (1, 1, WIDTH), (WIDTH, WIDTH))


def _softmax() -> Case:
    return _scheduled(dlight.gpu.GeneralReduction(), topi.nn.softmax, "float32", (256, VOCABULARY))


def _layer_norm() -> Case:
    shapes = (1, TOKENS, WIDTH), (WIDTH,), (WIDTH,)
    rule = dlight.gpu.GeneralReduction()
    return _scheduled(rule, lambda *tensors: topi.nn.layer_norm(*tensors, [2]), HALF, *shapes)


def _transpose() -> Case:
    return _scheduled(dlight.gpu.Transpose(), topi.transpose, HALF, (WIDTH, WIDTH))


def _pages(batch: int) -> list[Any]:
    """Return a page table that gives each sequence ``TOKENS`` keys, in scattered pages."""
    count = batch * TOKENS // PAGE
    order = np.random.default_rng(0).permutation(count).astype("int32")
    starts = ints(*range(0, count + 1, TOKENS // PAGE))
    pages = random(HALF, count, 2, KEY_HEADS, PAGE, HEAD_WIDTH)
    return [pages, starts, order, ints(*[PAGE] * batch), ints(*[0] * batch)]


def _attention(queries: int, inputs: Callable[[], list[Any]], *causal: int) -> list[Any]:
    q = random(HALF, queries, HEADS, HEAD_WIDTH)
    outputs = np.zeros_like(q), np.zeros((queries, HEADS), "float32")
    return [q, *inputs(), *outputs, *causal, 0, 1.0, 1e4, HEAD_WIDTH**-0.5]


def _prefill() -> Case:
    target = tvm.target.Target(TARGET)
    func = kv_cache._attention_prefill(KEY_HEADS, HEADS, HEAD_WIDTH, HALF, False, {}, target)

    def inputs() -> list[Any]:
        return [ints(0, TOKENS), *_pages(1), ints(*range(TOKENS))]

    return Case(func, partial(_attention, TOKENS, inputs, 1))


def _ragged_prefill() -> Case:
    sizes, target = (KEY_HEADS, HEADS, HEAD_WIDTH, HEAD_WIDTH), tvm.target.Target(TARGET)

    def inputs() -> list[Any]:
        span, keys_and_values = ints(0, TOKENS), random(HALF, 2, TOKENS, KEY_HEADS, HEAD_WIDTH)
        return [span, *keys_and_values, span, ints(*range(TOKENS)), ints(0)]

    func = kv_cache._attention_prefill_ragged(*sizes, HALF, {}, target)
    return Case(func, partial(_attention, TOKENS, inputs, 1))


def _decode() -> Case:
    target = tvm.target.Target(TARGET)
    func = kv_cache._attention_decode(KEY_HEADS, HEADS, HEAD_WIDTH, HALF, False, {}, target)
    return Case(func, partial(_attention, BATCH, lambda: [*_pages(BATCH), ints(*[0] * BATCH)]))


CASES: dict[str, Callable[[], Case]] = {
    "matmul, fp16": partial(_matmul, HALF),
    "matmul, fp32": partial(_matmul, "float32"),
    "gemv": _gemv,
    "softmax": _softmax,
    "layer norm": _layer_norm,
    "transpose": _transpose,
    "paged prefill": _prefill,
    "ragged prefill": _ragged_prefill,
    "paged decode": _decode,
}
