"""The report on a module, and ``plan``, which makes one."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..config import FLAG
from ..pipeline.lowering import as_module, as_target, device_functions, is_model, lower
from ..pipeline.passes import collecting
from ..recursion import deep_recursion
from . import svg, text
from .describe import describe
from .own_pools import own_pools
from .ptxas import require_nvcc, usages
from .records import BarrierReport, BufferReport, Change, KernelReport, OwnPool, Separation, Traffic

FORMAT = "tvm-smem-merge-report"
VERSION = 2
"""Each version adds fields with defaults, so that earlier ones open as they are."""
NO_KERNELS = "no kernel to merge: no loop is bound to threads, or the target is not supported"


@deep_recursion()
def plan(
    mod: Any,
    target: Any,
    config: Mapping[str, Any] | None = None,
    *,
    ptxas: bool = False,
    **options: Any,
) -> Report:
    """Return what a build under the flag would do to each kernel, without generating code.

    ``mod`` is a PrimFunc, an IRModule or a Schedule. ``config`` is the rest of the pass
    configuration. ``ptxas`` also compiles the kernels, for their registers. A pool over the limit
    is reported, not raised. See docs/report.md.
    """
    mod, config = as_module(mod), dict(config or {})
    if ptxas:
        require_nvcc(as_target(target))
    with collecting() as outcomes:
        kernels = device_functions(lower(mod, target, {**config, FLAG: True}, options=options))
    names = {each.given.kernel.name for each in outcomes if ptxas and each.builds}
    used = usages({name: kernels[name] for name in sorted(names)}, as_target(target))
    if is_model(mod):
        outcomes.sort(key=lambda outcome: -outcome.plan.size)
    own = own_pools(mod, target, config)
    described = (describe(each, usage=used.get(each.given.kernel.name)) for each in outcomes)
    return Report(tuple(replace(each, own_pool=own.get(each.name)) for each in described))


@dataclass(frozen=True, repr=False)
class Report:
    """It prints as a table for each kernel, and shows as a map in a notebook."""

    kernels: tuple[KernelReport, ...]

    def __repr__(self) -> str:
        return "\n\n".join(map(text.kernel_text, self.kernels)) or NO_KERNELS

    def to_svg(self) -> str:
        return svg.draw(self.kernels)

    _repr_svg_ = to_svg

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, stored: str | bytes) -> Report:
        document = json.loads(stored)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'not a report: it lacks "format": "{FORMAT}"')
        if (version := document.get("version")) not in range(1, VERSION + 1):
            raise ValueError(f"the report has version {version}; this release reads 1 to {VERSION}")
        try:
            return cls(tuple(_record(KernelReport, kernel) for kernel in document["kernels"]))
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"the report is damaged: {error}") from error


_PARTS = {
    "buffers": BufferReport,
    "apart": Separation,
    "added_barriers": BarrierReport,
    "traffic": Traffic,
    "changes": Change,
    "own_pool": OwnPool,
}


def _record(kind: Any, fields: Mapping[str, Any]) -> Any:
    def restored(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(restored(name, each) for each in value)
        return _record(_PARTS[name], value) if isinstance(value, dict) else value

    return kind(**{name: restored(name, value) for name, value in fields.items()})
