"""Builds TVM's own kernels for LLMs, with their arguments, at any size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import te, topi
from tvm.relax.frontend.nn.llm import kv_cache
from tvm.s_tir import dlight
from tvm.s_tir.dlight.gpu.matmul import MatmulInt8Tensorization

from .library import PAGE, TARGET, ints, linear, random

TOKENS, WIDTH, VOCABULARY = 2048, 4096, 32000
HEADS, KEY_HEADS, HEAD_WIDTH, BATCH = 32, 8, 128, 16
HALF = "float16"
GROUP, ZERO_POINT = 32, 7
"""A 4-bit weight is its nibble less the zero point, times the scale of its group."""
_PIPELINE_ANNOTATIONS = (
    "software_pipeline_order",
    "software_pipeline_stage",
    "tirx.manifest_shared_memory_local_stage",
    "double_buffer_scope",
)

Inputs = Sequence[tuple[str, tuple[int, ...]]]
"""The type and the shape of each input."""


class Case(NamedTuple):
    """Arguments are large, so they are made on demand."""

    func: Any
    arguments: Callable[[], list[Any]]


class Attention(NamedTuple):
    """The sizes of an attention kernel. Each sequence has ``keys`` keys."""

    queries: int
    keys: int
    heads: int = HEADS
    key_heads: int = KEY_HEADS
    causal: bool = False


def sample(dtype: str, *shape: int) -> Any:
    """Return random values: normal floats, small bytes, or words with all their bits in use."""
    if "float" in dtype:
        return random(dtype, *shape)
    low, high = (-8, 8) if dtype == "int8" else (0, 2**32)
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def _scheduled(
    schedule: Callable[..., Any],
    define: Callable[..., Any],
    inputs: Inputs,
    dynamic: bool = False,
) -> Case:
    """Schedule a computation on inputs of some types and shapes, by a rule's ``apply``.

    If ``dynamic``, the rows of the first input are known only at run time, as a model's tokens are.
    """
    extents = [[tvm.tirx.const(each, "int64") for each in shape] for _, shape in inputs]
    rows = inputs[0][1][-2]
    if dynamic:
        extents[0][-2] = te.var("tokens", "int64")
    tensors = [te.placeholder(extents[i], dtype, "ABC"[i]) for i, (dtype, _) in enumerate(inputs)]
    result = define(*tensors)
    with tvm.target.Target(TARGET) as target:
        func = schedule(te.create_prim_func([*tensors, result]), target, False).mod["main"]
    shape = [each.value if isinstance(each, tvm.tirx.IntImm) else rows for each in result.shape]
    output = partial(np.zeros, shape, str(result.dtype))
    return Case(func, lambda: [*(sample(dtype, *each) for dtype, each in inputs), output()])


def matmul(dtype: str, m: int, n: int, k: int, dynamic: bool = False) -> Case:
    """Return a product with a weight that is N by K."""
    inputs = [(dtype, (1, m, k)), (dtype, (n, k))]
    return _scheduled(dlight.gpu.Matmul().apply, linear, inputs, dynamic)


def plain_linear(m: int, n: int, k: int, dynamic: bool = False) -> Case:
    """Return a product with a weight that is K by N, which is what ``nn.Linear`` lowers to."""

    def define(a: Any, b: Any) -> Any:
        r = te.reduce_axis((0, b.shape[0]), "r")
        shape = (*a.shape[:2], b.shape[1])
        return te.compute(shape, lambda s, i, j: te.sum(a[s, i, r] * b[r, j], r), "product")

    inputs = [(HALF, (1, m, k)), (HALF, (k, n))]
    return _scheduled(dlight.gpu.Matmul().apply, define, inputs, dynamic)


def _int4_linear(a: Any, words: Any, scales: Any) -> Any:
    def weight(j: Any, r: Any) -> Any:
        nibble = words[j, r // 8] >> (r % 8 * 4).astype("uint32") & tvm.tirx.const(15, "uint32")
        return (nibble.astype(HALF) - tvm.tirx.const(ZERO_POINT, HALF)) * scales[j, r // GROUP]

    return linear(a, te.compute((words.shape[0], a.shape[2]), weight, "weight"))


def _int4_inputs(m: int, n: int, k: int) -> Inputs:
    return [(HALF, (1, m, k)), ("uint32", (n, k // 8)), (HALF, (n, k // GROUP))]


def int4_matmul(m: int, n: int, k: int, dynamic: bool = False) -> Case:
    """Return a product with a weight of 4 bits, which it converts to halves."""
    return _scheduled(dlight.gpu.Matmul().apply, _int4_linear, _int4_inputs(m, n, k), dynamic)


def int4_gemv(n: int, k: int) -> Case:
    """Return the product of one token with a weight of 4 bits."""
    return _scheduled(dlight.gpu.GEMV().apply, _int4_linear, _int4_inputs(1, n, k))


def int8_matmul(m: int, n: int, k: int, dynamic: bool = False) -> Case:
    """Return a product of bytes, without dlight's software pipeline, which TVM cannot lower."""

    def define(a: Any, b: Any) -> Any:
        r = te.reduce_axis((0, b.shape[1]), "r")

        def product(s: Any, i: Any, j: Any) -> Any:
            return te.sum(a[s, i, r].astype("int32") * b[j, r].astype("int32"), r)

        return te.compute((*a.shape[:2], b.shape[0]), product, "product")

    def schedule(*arguments: Any) -> Any:
        scheduled = MatmulInt8Tensorization().apply(*arguments)
        for step in list(scheduled.trace.insts):
            if step.kind.name == "Annotate" and str(step.attrs[0]) in _PIPELINE_ANNOTATIONS:
                scheduled.unannotate(step.inputs[0], str(step.attrs[0]))
        return scheduled

    return _scheduled(schedule, define, [("int8", (1, m, k)), ("int8", (n, k))], dynamic)


def gemv(n: int, k: int) -> Case:
    """Return the product of one token with a weight of halves."""
    return _scheduled(dlight.gpu.GEMV().apply, linear, [(HALF, (1, 1, k)), (HALF, (n, k))])


def softmax(rows: int, width: int, dynamic: bool = False) -> Case:
    """Return a softmax over rows of floats."""
    rule = dlight.gpu.GeneralReduction()
    return _scheduled(rule.apply, topi.nn.softmax, [("float32", (rows, width))], dynamic)


def layer_norm(rows: int, width: int, dynamic: bool = False) -> Case:
    """Return a layer norm over rows of halves."""
    inputs = [(HALF, (1, rows, width)), (HALF, (width,)), (HALF, (width,))]
    rule = dlight.gpu.GeneralReduction()
    return _scheduled(rule.apply, partial(topi.nn.layer_norm, axis=[2]), inputs, dynamic)


def transpose(rows: int, columns: int) -> Case:
    """Return a transpose of halves."""
    return _scheduled(dlight.gpu.Transpose().apply, topi.transpose, [(HALF, (rows, columns))])


def _pages(sizes: Attention, batch: int) -> list[Any]:
    """Return a page table that scatters the keys of ``batch`` sequences."""
    count = batch * sizes.keys // PAGE
    order = np.random.default_rng(0).permutation(count).astype("int32")
    starts = ints(*range(0, count + 1, sizes.keys // PAGE))
    pages = random(HALF, count, 2, sizes.key_heads, PAGE, HEAD_WIDTH)
    return [pages, starts, order, ints(*[PAGE] * batch), ints(*[0] * batch)]


def _attention(sizes: Attention, inputs: Callable[[], list[Any]], *causal: int) -> list[Any]:
    q = random(HALF, sizes.queries, sizes.heads, HEAD_WIDTH)
    outputs = np.zeros_like(q), np.zeros((sizes.queries, sizes.heads), "float32")
    return [q, *inputs(), *outputs, *causal, 0, 1.0, 1e4, HEAD_WIDTH**-0.5]


def paged_prefill(sizes: Attention) -> Case:
    """Return attention from the queries of one sequence to keys in pages."""
    heads, target = (sizes.key_heads, sizes.heads, HEAD_WIDTH), tvm.target.Target(TARGET)

    def inputs() -> list[Any]:
        return [ints(0, sizes.queries), *_pages(sizes, 1), ints(*range(sizes.queries))]

    func = kv_cache._attention_prefill(*heads, HALF, False, {}, target)
    return Case(func, partial(_attention, sizes, inputs, int(sizes.causal)))


def ragged_prefill(sizes: Attention) -> Case:
    """Return attention from the queries of one sequence to keys that lie together."""
    heads, target = (sizes.key_heads, sizes.heads, HEAD_WIDTH), tvm.target.Target(TARGET)

    def inputs() -> list[Any]:
        k, v = random(HALF, 2, sizes.keys, sizes.key_heads, HEAD_WIDTH)
        positions = ints(*range(sizes.queries))
        return [ints(0, sizes.queries), k, v, ints(0, sizes.keys), positions, ints(0)]

    func = kv_cache._attention_prefill_ragged(*heads, HEAD_WIDTH, HALF, {}, target)
    return Case(func, partial(_attention, sizes, inputs, int(sizes.causal)))


def paged_decode(sizes: Attention) -> Case:
    """Return attention from each query to a sequence of its own, in pages."""
    heads, target = (sizes.key_heads, sizes.heads, HEAD_WIDTH), tvm.target.Target(TARGET)

    def inputs() -> list[Any]:
        return [*_pages(sizes, sizes.queries), ints(*[0] * sizes.queries)]

    func = kv_cache._attention_decode(*heads, HALF, False, {}, target)
    return Case(func, partial(_attention, sizes, inputs))


def _full_size(queries: int) -> Attention:
    return Attention(queries, TOKENS, HEADS, KEY_HEADS, causal=True)


CASES: dict[str, Callable[[], Case]] = {
    "matmul, fp16": lambda: matmul(HALF, TOKENS, WIDTH, WIDTH),
    "matmul, K by N": lambda: plain_linear(TOKENS, WIDTH, WIDTH),
    "matmul, int8": lambda: int8_matmul(TOKENS, WIDTH, WIDTH),
    "matmul, fp32": lambda: matmul("float32", TOKENS, WIDTH, WIDTH),
    "gemv": lambda: gemv(WIDTH, WIDTH),
    "softmax": lambda: softmax(256, VOCABULARY),
    "layer norm": lambda: layer_norm(TOKENS, WIDTH),
    "transpose": lambda: transpose(WIDTH, WIDTH),
    "paged prefill": lambda: paged_prefill(_full_size(TOKENS)),
    "ragged prefill": lambda: ragged_prefill(_full_size(TOKENS)),
    "paged decode": lambda: paged_decode(_full_size(BATCH)),
}
"""At the sizes of an LLM of 8 billion parameters."""
