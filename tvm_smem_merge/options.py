"""The options of the pass, and their validation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from .config import OPTIONS
from .errors import nearest

CHOICES = {"policy": ("smallest", "occupancy"), "scope": ("auto", "static", "dynamic")}
BANKS, COALESCE, DIRECT = "avoid_bank_conflicts", "coalesce_copies", "direct_copies"
PIPELINE, FIT = "pipeline_stages", "fit"
SWITCHES = BANKS, COALESCE, DIRECT
OPTIMIZATIONS = (*SWITCHES, PIPELINE)
MAX_STAGES = 16


@dataclass(frozen=True)
class Options:
    """The options that docs/options.md describes.

    An optimisation whose value is None was not set by the user, and follows ``optimize``.
    """

    policy: str = "smallest"
    scope: str = "auto"
    limit_bytes: int | None = None
    pools: Mapping[str, str] = field(default_factory=dict)
    merge: bool = True
    optimize: bool = False
    avoid_bank_conflicts: bool | None = None
    coalesce_copies: bool | None = None
    direct_copies: bool | None = None
    pipeline_stages: int | str | None = None
    kernels: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    fit: bool | None = None
    noescape: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            _require(name, value, isinstance(value, str), "a string")
            if value not in choices:
                raise ValueError(
                    f"{OPTIONS}: {name} must be one of {', '.join(map(repr, choices))}, "
                    f"not {value!r}. Did you mean {nearest(value, choices)!r}?"
                )
        for name in ("merge", "optimize", FIT, *SWITCHES):
            value = getattr(self, name)
            is_absent = value is None and name in (FIT, *SWITCHES)
            _require(name, value, isinstance(value, bool) or is_absent, "True or False")
        if (stages := self.pipeline_stages) not in (None, "auto"):
            _require(PIPELINE, stages, _is_whole(stages), 'an integer or "auto"')
            if stages not in range(1, MAX_STAGES + 1):
                raise ValueError(
                    f"{OPTIONS}: pipeline_stages must be from 1 to {MAX_STAGES}, not {stages}"
                )
        if (limit := self.limit_bytes) is not None:
            _require("limit_bytes", limit, _is_whole(limit), "an integer")
            if limit <= 0:
                raise ValueError(f"{OPTIONS}: limit_bytes must be positive, not {limit}")
        are_names = isinstance(self.pools, Mapping) and all(
            isinstance(name, str) for pair in self.pools.items() for name in pair
        )
        _require("pools", self.pools, are_names, "a dict from buffer names to group names")
        is_list = isinstance(self.noescape, Sequence) and not isinstance(self.noescape, str)
        are_names = is_list and all(isinstance(name, str) and name for name in self.noescape)
        _require("noescape", self.noescape, are_names, "a list of the names of functions")
        are_globs = isinstance(self.kernels, Mapping) and all(
            isinstance(g, str) for g in self.kernels
        )
        _require("kernels", self.kernels, are_globs, "a dict from globs of kernel names to options")
        for glob, overrides in self.kernels.items():
            if Options.parse(overrides, f"{OPTIONS}: kernels[{glob!r}]").kernels:
                raise ValueError(f"{OPTIONS}: kernels[{glob!r}] cannot have kernels of its own")

    def demands(self, optimization: str) -> bool:
        """Return whether the user asked for an optimisation, so it is applied even with no gain."""
        if optimization == PIPELINE:
            return self.pipeline_stages not in (None, 1)
        if optimization == DIRECT and self.direct_copies is None:
            return self.demands(PIPELINE)
        return bool(getattr(self, optimization))

    def allows(self, optimization: str) -> bool:
        """Return whether an optimisation may be applied, by its own option or by ``optimize``."""
        return self.demands(optimization) or (self.optimize and getattr(self, optimization) is None)

    def of_function(self, attributes: Mapping[str, Any]) -> Options:
        """Return these options, overridden by those in a function's attribute."""
        if (overrides := attributes.get(OPTIONS)) is None:
            return self
        kernels = {**Options.parse(overrides, f"the attribute {OPTIONS}").kernels, **self.kernels}
        return replace(self, **{**overrides, "kernels": kernels})

    def of_kernel(self, name: str) -> Options:
        """Return the options for one kernel.

        Later globs override earlier ones, and the kernel's exact name overrides every glob.
        """
        if not self.kernels:
            return self
        overrides: dict[str, Any] = {"kernels": {}}
        for glob in sorted(self.kernels, key=lambda glob: glob == name):  # the exact name is last
            if matches(name, glob):
                overrides |= self.kernels[glob]
        return replace(self, **overrides)

    @classmethod
    def parse(cls, given: Any, where: str = OPTIONS) -> Options:
        """Return the options in a mapping, or raise an error that names the wrong one."""
        if not isinstance(given, Mapping):
            raise TypeError(f"{where} must be a dict of options, not {given!r}")
        if not given:
            return _DEFAULTS
        valid = [option.name for option in fields(cls)]
        for name in given:
            if name not in valid:
                raise ValueError(
                    f"{where} has no option {name!r}. Did you mean {nearest(name, valid)!r}? "
                    f"The options are {', '.join(valid)}."
                )
        return cls(**given)


def matches(name: str, glob: str) -> bool:
    """Return whether a kernel's name equals a shell-style glob or matches it."""
    return name == glob or fnmatchcase(name, glob)


def plain(value: Any) -> Any:
    """Convert TVM's maps and arrays in an option's value, so it can be written as JSON."""
    if isinstance(value, Mapping):
        return {str(k): plain(v) for k, v in value.items()}
    return (
        [*map(str, value)] if isinstance(value, Sequence) and not isinstance(value, str) else value
    )


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _require(name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise TypeError(f"{OPTIONS}: {name} must be {expected}, not {value!r}")


_DEFAULTS = Options()
