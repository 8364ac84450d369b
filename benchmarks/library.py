"""Kernels that ship with TVM, at small sizes, each with arguments and numpy's result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import te, topi
from tvm.relax.backend import gpu_generic
from tvm.relax.frontend.nn.llm import kv_cache
from tvm.s_tir import dlight

TARGET = {
    "kind": "cuda",
    "arch": "sm_80",
    "max_threads_per_block": 1024,
    "max_shared_memory_per_block": 49152,
}
HEADS, HEAD_WIDTH, PAGE = 4, 64, 16


@dataclass(frozen=True)
class Example:
    """``arguments[output]`` should come out as ``expected``."""

    func: Any
    arguments: list[Any]
    output: int
    expected: Any
    lockstep: bool = False


def random(dtype: str, *shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def ints(*values: int) -> Any:
    return np.array(values, "int32")


def _scheduled(rule: Any, define: Callable[..., Any], inputs: list[Any], expected: Any) -> Example:
    def placeholder(array: Any, name: str) -> Any:
        shape = [tvm.tirx.const(extent, "int64") for extent in array.shape]
        return te.placeholder(shape, str(array.dtype), name)

    tensors = list(map(placeholder, inputs, "ABC"))
    result = define(*tensors)
    with tvm.target.Target(TARGET) as target:
        func = rule.apply(te.create_prim_func([*tensors, result]), target, False).mod["main"]
    output = np.zeros(expected.shape, str(result.dtype))
    return Example(func, [*inputs, output], len(inputs), expected)


def linear(a: Any, b: Any) -> Any:
    r = te.reduce_axis((0, b.shape[1]), "r")
    shape = (*a.shape[:2], b.shape[0])
    return te.compute(shape, lambda n, i, j: te.sum(a[n, i, r] * b[j, r], r), "product")


def matmul() -> Example:
    a, b = random("float32", 1, 32, 64), random("float32", 64, 64)
    return _scheduled(dlight.gpu.Matmul(), linear, [a, b], a @ b.T)


def gemv() -> Example:
    a, b = random("float32", 1, 1, 1024), random("float32", 32, 1024)
    return _scheduled(dlight.gpu.GEMV(), linear, [a, b], a @ b.T)


def softmax() -> Example:
    x = random("float32", 2, 2000)
    expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    return _scheduled(dlight.gpu.GeneralReduction(), topi.nn.softmax, [x], expected)


def layer_norm() -> Example:
    x, (gain, bias) = random("float32", 1, 3, 1024), random("float32", 2, 1024)
    expected = (x - x.mean(2, keepdims=True)) / x.std(2, keepdims=True) * gain + bias
    rule = dlight.gpu.GeneralReduction()
    return _scheduled(rule, lambda *t: topi.nn.layer_norm(*t, [2]), [x, gain, bias], expected)


def transpose() -> Example:
    x = random("float16", 64, 128)
    return _scheduled(dlight.gpu.Transpose(), topi.transpose, [x], x.T)


def _attention(queries: int, keys: int) -> tuple[Any, Any, Any, Any]:
    """Return q, k, v and causal attention over one key head, the queries being the last keys."""
    q = random("float16", queries, HEADS, HEAD_WIDTH)
    k, v = random("float16", 2, keys, 1, HEAD_WIDTH)
    weights = np.exp(q.astype("float64") @ k[:, 0].T / HEAD_WIDTH**0.5)
    weights *= np.tri(queries, keys, keys - queries)[:, None]
    return q, k, v, weights / weights.sum(2, keepdims=True) @ v[:, 0]


_NO_ROTATION = (0, 1.0, 1e4, HEAD_WIDTH**-0.5)


def attention_prefill() -> Example:
    q, k, v, expected = _attention(queries=5, keys=40)
    target = tvm.target.Target(TARGET)
    func = kv_cache._attention_prefill_ragged(
        1, HEADS, HEAD_WIDTH, HEAD_WIDTH, "float16", {}, target
    )
    inputs = [q, ints(0, 5), k, v, ints(0, 40), ints(*range(5)), ints(0)]
    outputs = [np.zeros_like(q), np.zeros((5, HEADS), "float32")]
    return Example(func, [*inputs, *outputs, 1, *_NO_ROTATION], len(inputs), expected)


def attention_decode() -> Example:
    q, k, v, expected = _attention(queries=1, keys=3 * PAGE)
    target = tvm.target.Target(TARGET)
    func = kv_cache._attention_decode(1, HEADS, HEAD_WIDTH, "float16", False, {}, target)
    pages = np.stack([each.reshape(3, 1, PAGE, HEAD_WIDTH) for each in (k, v)], axis=1)
    inputs = [q, pages, ints(0, 3), ints(0, 1, 2), ints(PAGE), ints(0), ints(0)]
    outputs = [np.zeros_like(q), np.zeros((1, HEADS), "float32")]
    return Example(func, [*inputs, *outputs, *_NO_ROTATION], len(inputs), expected)


def sampling() -> Example:
    odds = np.abs(random("float32", 1, 1500))
    odds /= odds.sum()
    arguments = [odds, np.array([[0.8]], "float32"), np.array([[0]]), np.array([[-1]])]
    expected = np.searchsorted(odds.cumsum(), [[0.8]])
    return Example(
        gpu_generic.gpu_multinomial_from_uniform(), arguments, 3, expected, lockstep=True
    )


EXAMPLES = {
    make.__name__: make
    for make in (
        matmul,
        gemv,
        softmax,
        layer_norm,
        transpose,
        attention_prefill,
        attention_decode,
        sampling,
    )
}
