"""What a repair returns."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm.tirx import Stmt


class Repair(NamedTuple):
    """A change for the sake of the shared buffer at position ``buffer``, for the report."""

    buffer: int
    description: str
    location: str | None


class Repaired(NamedTuple):
    """A kernel, and the changes that were made to it."""

    stmt: Stmt
    repairs: Sequence[Repair]
