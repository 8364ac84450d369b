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
from .remedies.draining import DRAINING
from .remedies.narrowing import NARROWING
from .remedies.sinking import SINKING
from .remedies.strips import STRIPS
from .rotation import ROTATION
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
    "REMEDIES_FOR_SPEED",
    "WAITS",
]

REMEDIES_FOR_SPEED: Sequence[Step[Any]] = NARROWING, STRIPS, DRAINING
"""These remedies cost so little that ``optimize`` may take them for one more block on an SM."""

REMEDIES: Sequence[Step[Any]] = SINKING, UNPADDING_TO_FIT, *REMEDIES_FOR_SPEED
"""These save bytes, for ``fit``."""

PREPARATIONS: Sequence[Step[Any]] = TRANSPOSING, UNPADDING, STAGING, BATCHING
"""These pay only through the optimisations that follow. ``FORWARDING`` comes before any of them."""

OPTIMIZATIONS: Sequence[Step[Any]] = COPIES, LAYOUTS, PIPELINES
"""These state their own costs. Stages follow layouts, so no swizzle depends on the iteration."""

FINISHES: Sequence[Step[Any]] = UNROLLING, WAITS, WIDE_STORES, ROTATION
"""These are chosen like the optimisations, but only for the best version, as no step needs them."""
