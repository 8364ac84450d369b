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
from .sinking import SINKING
from .transposing import TRANSPOSING
from .unpadding import UNPADDING, UNPADDING_TO_FIT

__all__ = ["FORWARDING", "OPTIMIZATIONS", "PIPELINES", "PREPARATIONS", "REMEDIES", "WAITS"]

REMEDIES: Sequence[Step[Any]] = SINKING, UNPADDING_TO_FIT
"""These save bytes, and are taken only for ``fit``. All propose changes to the original kernel."""

PREPARATIONS: Sequence[Step[Any]] = TRANSPOSING, UNPADDING, STAGING, BATCHING
"""These pay only through the optimisations that follow. ``FORWARDING`` comes before any of them."""

OPTIMIZATIONS: Sequence[Step[Any]] = COPIES, LAYOUTS, PIPELINES
"""These state their own costs. Stages follow layouts, so that no swizzle depends on the iteration.

``WAITS`` comes last, for the async copies that no pipeline waits for.
"""
