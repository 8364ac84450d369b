"""Rewrites that gain little by themselves, but let a copy become direct or a loop be pipelined.

Each follows ``protocol.py``. The driver optimises the kernel with and without it, and keeps the
version that the cost model finds faster.
"""

from collections.abc import Sequence
from typing import Any

from ..protocol import Optimization
from .batching import BATCHING
from .flattening import FLATTENING
from .operands import STAGING
from .transposing import TRANSPOSING
from .unpadding import UNPADDING

RESTRUCTURINGS: Sequence[Optimization[Any]] = FLATTENING, TRANSPOSING, UNPADDING, STAGING, BATCHING
