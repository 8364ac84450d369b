"""The options of the pass, and their validation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from .config import OPTIONS
from .errors import nearest

CHOICES = {"policy": ("smallest", "occupancy"), "scope": ("auto", "static", "dynamic")}
SWITCHES = ("avoid_bank_conflicts", "coalesce_copies", "direct_copies")
OPTIMIZATIONS = (*SWITCHES, "pipeline_stages")
MAX_STAGES = 16


@dataclass(frozen=True)
class Options:
    """See docs/options.md. An optimisation that is None was not given, and follows ``optimize``."""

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

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            _require(name, value, isinstance(value, str), "a string")
            if value not in choices:
                raise ValueError(
                    f"{OPTIONS}: {name} must be one of {', '.join(map(repr, choices))}, "
                    f"not {value!r}. Did you mean {nearest(value, choices)!r}?"
                )
        for name in ("merge", "optimize", *SWITCHES):
            value = getattr(self, name)
            is_absent = value is None and name in SWITCHES
            _require(name, value, isinstance(value, bool) or is_absent, "True or False")
        if (stages := self.pipeline_stages) not in (None, "auto"):
            _require("pipeline_stages", stages, _is_whole(stages), 'an integer or "auto"')
            if stages not in range(1, MAX_STAGES + 1):
                raise ValueError(
                    f"{OPTIONS}: pipeline_stages must be from 1 to {MAX_STAGES}, not {stages}"
                )
        if (limit := self.limit_bytes) is not None:
            _require("limit_bytes", limit, _is_whole(limit), "an integer")
            if limit <= 0:
                raise ValueError(f"{OPTIONS}: limit_bytes must be positive, not {limit}")
        names = isinstance(self.pools, Mapping) and all(
            isinstance(name, str) for pair in self.pools.items() for name in pair
        )
        _require("pools", self.pools, names, "a dict from buffer names to group names")
        globs = isinstance(self.kernels, Mapping) and all(isinstance(g, str) for g in self.kernels)
        _require("kernels", self.kernels, globs, "a dict from globs of kernel names to options")
        for glob, own in self.kernels.items():
            if Options.parse(own, f"{OPTIONS}: kernels[{glob!r}]").kernels:
                raise ValueError(f"{OPTIONS}: kernels[{glob!r}] cannot have kernels of its own")

    def demands(self, optimization: str) -> bool:
        """Return whether a change is to be made even if it is not expected to pay."""
        if optimization == "pipeline_stages":
            return self.pipeline_stages not in (None, 1)
        if optimization == "direct_copies" and self.direct_copies is None:
            return self.demands("pipeline_stages")
        return bool(getattr(self, optimization))

    def allows(self, optimization: str) -> bool:
        """Return whether a change is to be considered."""
        return self.demands(optimization) or (self.optimize and getattr(self, optimization) is None)

    def of_function(self, attributes: Mapping[str, Any]) -> Options:
        """Return the options with those of a function's attribute laid over them."""
        if (own := attributes.get(OPTIONS)) is None:
            return self
        kernels = {**Options.parse(own, f"the attribute {OPTIONS}").kernels, **self.kernels}
        return replace(self, **{**own, "kernels": kernels})

    def of_kernel(self, name: str) -> Options:
        """Later globs win over earlier ones, and the kernel's own name over any."""
        given: dict[str, Any] = {"kernels": {}}
        for glob in sorted(self.kernels, key=name.__eq__):
            given |= self.kernels[glob] if matches(name, glob) else {}
        return replace(self, **given) if self.kernels else self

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
    """Return whether a kernel's name is meant by a glob, as the shell would read it."""
    return name == glob or fnmatchcase(name, glob)


def plain(value: Any) -> Any:
    """Return an option's value with TVM's containers as Python's, fit for JSON."""
    return {str(k): plain(v) for k, v in value.items()} if isinstance(value, Mapping) else value


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _require(name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise TypeError(f"{OPTIONS}: {name} must be {expected}, not {value!r}")


_DEFAULTS = Options()
