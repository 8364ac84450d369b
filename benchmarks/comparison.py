"""Defines the builds that the tables of speed compare, and formats their rows."""

from dataclasses import replace
from typing import Any

from tvm_smem_merge.config import FLAG, OPTIONS

from .tilings import Tiling

ALONE: dict[str, Any] = {FLAG: True}
OPTIMIZE: dict[str, Any] = {FLAG: True, OPTIONS: {"optimize": True}}


def by_hand(draft: Tiling) -> Tiling:
    """Return the same tile as an expert would write it."""
    return replace(draft, layout="padded", stages=3)


def row(*cells: str) -> str:
    """Return a row of a Markdown table."""
    return f"| {' | '.join(cells)} |"


def head(*cells: str) -> str:
    """Return the start of a Markdown table."""
    return f"\n{row(*cells)}\n{row(*['---'] * len(cells))}"
