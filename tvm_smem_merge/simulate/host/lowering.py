"""Lowers a function for ``check``, and keeps what the later passes destroy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tvm
from tvm import tirx

from ...config import FLAG, STOCK_FLAG
from ...errors import CheckError
from ...passes.failures import is_named, one_line
from ...passes.job import Outcome
from ...passes.lowering import context, device_functions, lower
from ...passes.module import collecting, deliver
from ...report.diagnostics import diagnose
from ..naming import Relayout

# The passes that follow the points at which ``Lowered`` has the functions, in its order.
_FOLLOWING = "MakePackedAPI", "InjectPermutedLayout", "VerifyMemory"


class Lowered(NamedTuple):
    """A lowered module's kernels, and its functions at three earlier points, all by name.

    ``hosts`` still have plain parameters. In ``compacted``, buffers have been shrunk to the part
    that is used, but still have their shapes. TIRx's pipeline leaves that empty. In ``legalized``,
    they have the types in which the device keeps them.
    """

    kernels: dict[str, Any]
    hosts: dict[str, Any]
    compacted: dict[str, Any]
    legalized: dict[str, Any]
    layouts: dict[str, dict[str, Relayout | None]]
    """For each kernel, the buffers whose elements the pass has moved."""


@tvm.ir.instrument.pass_instrument
class _Keeper:
    """Saves the functions as they are before some passes."""

    def __init__(self) -> None:
        self.before: dict[str, dict[str, Any]] = {name: {} for name in _FOLLOWING}

    def run_before_pass(self, mod: Any, info: Any) -> None:
        if (name := str(info.name).rpartition(".")[2]) in self.before:
            self.before[name] = {var.name_hint: func for var, func in mod.functions.items()}


def lowered(mod: Any, target: Any, config: Mapping[str, Any] | None) -> Lowered:
    """Lower a module as a build would. Raise CheckError if TVM fails with no merge at all."""
    keeper = _Keeper()
    try:
        with collecting() as outcomes:
            kernels = _kernels(mod, target, config, keeper)
    except Exception as error:  # TVM refuses a kernel with errors of any class
        is_merged = {**tvm.transform.PassContext.current().config, **(config or {})}.get(FLAG)
        if is_named(error) or not is_merged:
            _require_unmerged_lowering(mod, target, config)
        raise
    with context(config):  # a kernel that does not fit is lowered again, under fit
        deliver(outcomes, diagnose)
    layouts = {outcome.job.name: _layouts_of(outcome) for outcome in outcomes}
    hosts, compacted, legalized = keeper.before.values()
    return Lowered(kernels, hosts, compacted, legalized, layouts)


def _layouts_of(outcome: Outcome) -> dict[str, Relayout | None]:
    names, original = [b.name for b in outcome.given.kernel.buffers], outcome.version.unchanged
    layouts: dict[str, Relayout | None] = {}
    for position, layout in outcome.version.layouts.items():
        if original and position < len(original.kernel.positions):
            size = original.kernel.size(original.kernel.buffer_at(position))
            is_unique = names.count(names[position]) == 1
            layouts[names[position]] = Relayout(size, layout.inverse) if is_unique else None
    return layouts


def _kernels(
    mod: Any, target: Any, config: Mapping[str, Any] | None, keeper: _Keeper
) -> dict[str, Any]:
    """Return the kernels after all of a build's passes but the one that lowers intrinsics."""
    kernels = device_functions(lower(mod, target, config, instruments=[keeper]))
    passes = [tirx.transform.LowerWarpMemory(), tirx.transform.StmtSimplify()]
    with context({FLAG: False}):  # the key makes an error name its pass
        finish = tvm.transform.Sequential(passes)
        return {name: finish(tvm.IRModule({name: func}))[name] for name, func in kernels.items()}


def _require_unmerged_lowering(mod: Any, target: Any, config: Mapping[str, Any] | None) -> None:
    """Raise CheckError if one of TVM's passes stops on a module even with both merges off."""
    try:
        _kernels(mod, target, {**(config or {}), FLAG: False, STOCK_FLAG: False}, _Keeper())
    except Exception as error:
        if is_named(error):
            message = (
                f"TVM itself cannot lower this function, even with no merge. {one_line(error)}"
            )
            raise CheckError(message) from error
