"""Two layers of a vision transformer in float16, with the sizes of ViT-Base."""

from typing import Any

from tvm.relax.frontend import nn

LAYERS, WIDTH, HEADS, PATCHES, CLASSES = 2, 768, 12, 196, 1000
HEAD_WIDTH = WIDTH // HEADS


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Any) -> Any:
        q, k, v = (
            nn.op.permute_dims(nn.op.reshape(part, [1, PATCHES, HEADS, HEAD_WIDTH]), [0, 2, 1, 3])
            for part in nn.op.split(self.qkv(self.first(x)), 3, axis=2)
        )
        scores = nn.op.matmul(q, nn.op.permute_dims(k, [0, 1, 3, 2])) * HEAD_WIDTH**-0.5
        mixed = nn.op.permute_dims(nn.op.matmul(nn.op.softmax(scores, -1), v), [0, 2, 1, 3])
        x += self.out(nn.op.reshape(mixed, x.shape))
        return x + self.down(nn.op.gelu(self.up(self.second(x))))


class ViT(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        self.layers = nn.ModuleList([Layer() for _ in range(LAYERS)])
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, patches: Any) -> Any:
        for layer in self.layers:
            patches = layer(patches)
        return self.head(nn.op.sum(self.norm(patches), axis=1) / PATCHES)


def exported() -> Any:
    """Return the model as a Relax module, which takes one image's embedded patches."""
    vit = ViT()
    vit.to("float16")
    patches = nn.spec.Tensor([1, PATCHES, WIDTH], "float16")
    return vit.export_tvm({"forward": {"patches": patches}})[0]
