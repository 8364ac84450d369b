"""Computes the jobs' results with numpy. Each function takes a kernel's own arguments."""

import numpy as np

from ..llm import GROUP, ZERO_POINT
from .tracer.machine import Array


def matmul(a: Array, b: Array, _: Array) -> Array:
    """Multiply by a weight that is N by K."""
    return a.astype("float32") @ b.astype("float32").T


def plain_linear(a: Array, b: Array, output: Array) -> Array:
    """Multiply by a weight that is K by N."""
    return matmul(a, b.T, output)


def int4_matmul(a: Array, words: Array, scales: Array, output: Array) -> Array:
    """Multiply by a weight that has eight values in a word, and a scale for each group."""
    octets = words.view("uint8")
    nibbles = np.stack([octets & 15, octets >> 4], 2).reshape(*scales.shape, GROUP)
    weight = (nibbles.astype("float32") - ZERO_POINT) * scales.astype("float32")[..., None]
    return matmul(a, weight.reshape(len(words), -1), output)


def softmax(x: Array, *_: Array) -> Array:
    """Normalise the exponentials along the last axis."""
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def layer_norm(x: Array, gain: Array, bias: Array, _: Array) -> Array:
    """Normalise the last axis."""
    x = x.astype("float32")
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * gain + bias


def transpose(x: Array, _: Array) -> Array:
    """Swap the two axes."""
    return x.T


def gather(table: Array, rows: Array, _: Array) -> Array:
    """Pick rows of a table."""
    return table[rows]


def convolution(image: Array, weight: Array, _: Array) -> Array:
    """Convolve an image with a 3 by 3 window, with channels last and no padding."""
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (0, 1))
    return np.tensordot(windows, weight, ((3, 4, 2), (0, 1, 2)))


def ragged_prefill(q: Array, _: Array, k: Array, v: Array, *rest: Array) -> Array:
    """Attend to all keys of one sequence."""
    return _attention(q, k, v)


def paged_prefill(q: Array, _: Array, pages: Array, __: Array, order: Array, *rest: Array) -> Array:
    """Attend to all keys of one sequence, which lie in pages."""
    return _attention(q, *_unpaged(pages[order]))


def paged_decode(q: Array, pages: Array, _: Array, order: Array, *rest: Array) -> Array:
    """Attend from each query to its own sequence. All sequences have as many pages."""
    sequences = zip(q, order.reshape(len(q), -1), strict=True)
    return np.stack([_attention(query[None], *_unpaged(pages[own])) for query, own in sequences])


def _unpaged(pages: Array) -> Array:
    """Return the keys and the values in some pages, each by position, head and feature."""
    _, _, heads, _, width = pages.shape
    return pages.transpose(1, 0, 3, 2, 4).reshape(2, -1, heads, width)


def _attention(q: Array, k: Array, v: Array) -> Array:
    """Attend with no mask. Neighbouring heads of ``q`` share a head of ``k`` and ``v``."""
    q, k, v = (each.astype("float32").transpose(1, 0, 2) for each in (q, k, v))
    grouped = q.reshape(len(k), -1, q.shape[2])
    weights = softmax(grouped @ k.transpose(0, 2, 1) / q.shape[2] ** 0.5)
    return (weights @ v).reshape(q.shape).transpose(1, 0, 2)
