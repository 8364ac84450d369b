"""Carries what was decided about a function's schedule through TVM's passes, to the merge."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tvm.tirx import PrimFunc

_HISTORY, _SCHEDULE = "tvm_smem_merge.history", "tvm_smem_merge.schedule"


class Cut(NamedTuple):
    """A cut that ``fit`` makes in the stages of the shared buffer at position ``buffer``."""

    kernel: str
    buffer: int
    description: str


@dataclass(frozen=True)
class History:
    """What ``fit`` did to a function's schedule.

    ``nearest`` has, for each kernel that still does not fit, the fewest bytes that were reached.
    The ``cuts`` in such a kernel were tried, but not made.
    ``schedule`` is a module with the original function, so that it can be lowered again.
    """

    cuts: tuple[Cut, ...] = ()
    nearest: Mapping[str, int] = field(default_factory=dict)
    schedule: Any = None

    def put_on(self, func: PrimFunc) -> PrimFunc:
        """Return the function with this history in its attributes."""
        func = func.with_attr(_HISTORY, [[*map(list, self.cuts)], dict(self.nearest)])
        return func if self.schedule is None else func.with_attr(_SCHEDULE, self.schedule)

    @staticmethod
    def is_on(func: PrimFunc) -> bool:
        """Return whether a function's schedule has been decided on."""
        return _HISTORY in func.attrs

    @classmethod
    def taken_from(cls, func: PrimFunc) -> tuple[History, PrimFunc]:
        """Return a function's history, and the function without it."""
        if not cls.is_on(func):
            return cls(), func
        cuts, nearest = func.attrs[_HISTORY]
        history = cls(tuple(map(Cut._make, cuts)), dict(nearest), func.attrs.get(_SCHEDULE))
        return history, func.without_attr(_HISTORY).without_attr(_SCHEDULE)
