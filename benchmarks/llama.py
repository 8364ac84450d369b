"""Two layers of a Llama-shaped model with paged attention. docs/models.md works through it."""

from typing import Any

import tvm
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm import kv_cache

from .library import TARGET

LAYERS, WIDTH, HIDDEN, HEADS, KEY_HEADS, VOCABULARY = 2, 1024, 2816, 8, 2, 32000
HEAD_WIDTH = WIDTH // HEADS
LIMITS = "max_batch_size", "max_total_seq_len", "prefill_chunk_size", "page_size", "sliding"


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        self.first, self.second = (nn.RMSNorm(WIDTH, -1, bias=False) for _ in range(2))
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD_WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 2 * HIDDEN, False), nn.Linear(HIDDEN, WIDTH, False)

    def forward(self, x: Any, cache: Any, number: int) -> Any:
        qkv = nn.op.reshape(self.qkv(self.first(x)), (*x.shape[:2], -1, HEAD_WIDTH))
        mixed = cache.attention_with_fused_qkv(number, qkv, HEADS, HEAD_WIDTH**-0.5)
        x += self.out(nn.op.reshape(mixed, x.shape))
        gate, up = nn.op.split(self.up(self.second(x)), 2, axis=-1)
        return x + self.down(nn.op.silu(gate) * up)


class Llama(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        self.layers = nn.ModuleList([Layer() for _ in range(LAYERS)])
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def prefill(self, x: Any, cache: Any) -> Any:
        for number, layer in enumerate(self.layers):
            x = layer(x, cache, number)
        return nn.op.softmax(self.head(x).astype("float32"), -1)

    decode = prefill

    def create_cache(
        self,
        max_batch_size: Any,
        max_total_seq_len: Any,
        prefill_chunk_size: Any,
        page_size: Any,
        sliding: Any,
    ) -> Any:
        limits = max_batch_size, max_total_seq_len, prefill_chunk_size, page_size, sliding
        shape = LAYERS, HEADS, KEY_HEADS, HEAD_WIDTH, HEAD_WIDTH, 0, 0
        rotation: Any = (
            kv_cache.RopeMode.NORMAL,
            1,
            10000,
            {},
            tvm.tirx.const(0, "int64"),
            HEAD_WIDTH,
        )
        rest = False, "float16", tvm.target.Target(TARGET)
        return kv_cache.TIRPagedKVCache(
            "mha", *limits, relax.ShapeExpr([0, LAYERS]), *shape, *rotation, *rest
        )


def exported() -> Any:
    llama, cache = Llama(), nn.spec.Object(object_type=kv_cache.PagedKVCache)
    llama.to("float16")
    functions = {
        "prefill": {"x": nn.spec.Tensor([1, "seq_len", WIDTH], "float16"), "cache": cache},
        "decode": {"x": nn.spec.Tensor([1, 1, WIDTH], "float16"), "cache": cache},
        "create_cache": dict.fromkeys(LIMITS, int),
    }
    return llama.export_tvm(functions)[0]
