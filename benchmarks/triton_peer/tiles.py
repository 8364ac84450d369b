"""Chooses the tiles that Triton may use for a matmul. Its fastest counts."""

from typing import NamedTuple

from ..tilings import Tiling


class Tile(NamedTuple):
    """A block of ``warps`` computes ``m`` x ``n`` results, ``depth_bytes`` deep at a time."""

    m: int
    n: int
    depth_bytes: int
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.depth_bytes}B-w{self.warps}-s{self.stages}"


USUAL = (
    Tile(128, 128, 64, warps=4, stages=4),
    Tile(128, 128, 128, warps=4, stages=3),
    Tile(128, 128, 128, warps=8, stages=3),
    Tile(128, 256, 128, warps=8, stages=3),
)


class Peer(NamedTuple):
    """Describes a matmul for Triton, but for the sizes and types, which its arguments give.

    The weight is N by K, unless ``k_by_n``. If ``dynamic``, the rows are known only at launch.
    """

    tiles: tuple[Tile, ...] = USUAL
    k_by_n: bool = False
    dynamic: bool = False


def same_tile(draft: Tiling) -> Peer:
    """Return a draft's own tile and warps. Like ``optimize``, Triton may choose its stages."""
    shape = draft.m, draft.n, draft.k * draft.item, draft.threads // 32
    return Peer(tuple(Tile(*shape, stages) for stages in (3, 4)))
