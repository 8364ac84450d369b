"""The options of the pass, and their validation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any

from .config import OPTIONS
from .errors import nearest

CHOICES = {"policy": ("smallest", "occupancy"), "scope": ("auto", "static", "dynamic")}
SWITCHES = ("avoid_bank_conflicts", "coalesce_copies", "direct_copies")


@dataclass(frozen=True)
class Options:
    """See docs/options.md."""

    policy: str = "smallest"
    scope: str = "auto"
    limit_bytes: int | None = None
    pools: Mapping[str, str] = field(default_factory=dict)
    avoid_bank_conflicts: bool = False
    coalesce_copies: bool = False
    direct_copies: bool = False

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            _require(name, value, isinstance(value, str), "a string")
            if value not in choices:
                raise ValueError(
                    f"{OPTIONS}: {name} must be one of {', '.join(map(repr, choices))}, "
                    f"not {value!r}. Did you mean {nearest(value, choices)!r}?"
                )
        for name in SWITCHES:
            value = getattr(self, name)
            _require(name, value, isinstance(value, bool), "True or False")
        if (limit := self.limit_bytes) is not None:
            whole = isinstance(limit, Integral) and not isinstance(limit, bool)
            _require("limit_bytes", limit, whole, "an integer")
            if limit <= 0:
                raise ValueError(f"{OPTIONS}: limit_bytes must be positive, not {limit}")
        names = isinstance(self.pools, Mapping) and all(
            isinstance(name, str) for pair in self.pools.items() for name in pair
        )
        _require("pools", self.pools, names, "a dict from buffer names to group names")

    @property
    def switched_on(self) -> list[str]:
        return [name for name in SWITCHES if getattr(self, name)]

    @classmethod
    def parse(cls, given: Any) -> Options:
        """Return the options in a mapping, or raise an error that names the wrong one."""
        if not isinstance(given, Mapping):
            raise TypeError(f"{OPTIONS} must be a dict of options, not {given!r}")
        valid = [option.name for option in fields(cls)]
        for name in given:
            if name not in valid:
                raise ValueError(
                    f"{OPTIONS} has no option {name!r}. Did you mean {nearest(name, valid)!r}? "
                    f"The options are {', '.join(valid)}."
                )
        return cls(**given)


def _require(name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise TypeError(f"{OPTIONS}: {name} must be {expected}, not {value!r}")
