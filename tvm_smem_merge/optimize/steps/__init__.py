"""Lists the steps that the search may take, in their order. ``step.py`` says what a step is."""

from collections.abc import Sequence
from typing import Any

from ..copies.planner import COPIES
from ..copies.waits import WAITS
from ..step import Step
from .bank_conflicts import LAYOUTS
from .batching import BATCHING
from .forwarding import FORWARDING
from .operand_staging import STAGING
from .pipelining import PIPELINES
from .rotation import ROTATION
from .sinking import SINKING
from .transposing import TRANSPOSING
from .unpadding import UNPADDING, UNPADDING_TO_FIT
from .unrolling import UNROLLING
from .wide_stores import WIDE_STORES

__all__ = [
    "FINISHES",
    "FORWARDING",
    "OPTIMIZATIONS",
    "PIPELINES",
    "PREPARATIONS",
    "REMEDIES",
    "WAITS",
]

REMEDIES: Sequence[Step[Any]] = SINKING, UNPADDING_TO_FIT
"""These save bytes, and are taken only for ``fit``. All propose changes to the original kernel."""

PREPARATIONS: Sequence[Step[Any]] = TRANSPOSING, UNPADDING, STAGING, BATCHING
"""These pay only through the optimisations that follow. ``FORWARDING`` comes before any of them."""

OPTIMIZATIONS: Sequence[Step[Any]] = COPIES, LAYOUTS, PIPELINES
"""These state their own costs. Stages follow layouts, so no swizzle depends on the iteration."""

FINISHES: Sequence[Step[Any]] = UNROLLING, WAITS, WIDE_STORES, ROTATION
"""These are chosen like the optimisations, but only for the best version, as no step needs them."""
