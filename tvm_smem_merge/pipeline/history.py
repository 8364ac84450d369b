"""Carries what was decided about a function's schedule through TVM's passes, to the merge."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tvm.tirx import PrimFunc

_NOTES, _SCHEDULE = "tvm_smem_merge.history", "tvm_smem_merge.schedule"


class EarlyNote(NamedTuple):
    """What ``fit`` did to a buffer's pipeline, or why it did nothing."""

    kernel: str
    buffer: str
    made: bool
    reason: str


@dataclass(frozen=True)
class History:
    """What ``fit`` did to a function's schedule.

    ``nearest`` has, for each kernel that still does not fit, the fewest bytes that were reached.
    ``schedule`` is a module with the original function, so that it can be lowered again.
    """

    notes: tuple[EarlyNote, ...] = ()
    nearest: Mapping[str, int] = field(default_factory=dict)
    schedule: Any = None

    def put_on(self, func: PrimFunc) -> PrimFunc:
        """Return the function with this history in its attributes."""
        func = func.with_attr(_NOTES, json.dumps([self.notes, self.nearest]))
        return func if self.schedule is None else func.with_attr(_SCHEDULE, self.schedule)

    @staticmethod
    def is_on(func: PrimFunc) -> bool:
        """Return whether a function's schedule has been decided on."""
        return _NOTES in func.attrs

    @classmethod
    def taken_from(cls, func: PrimFunc) -> tuple[History, PrimFunc]:
        """Return a function's history, and the function without it."""
        if not cls.is_on(func):
            return cls(), func
        notes, nearest = json.loads(func.attrs[_NOTES])
        history = cls(tuple(map(EarlyNote._make, notes)), nearest, func.attrs.get(_SCHEDULE))
        return history, func.without_attr(_NOTES).without_attr(_SCHEDULE)
