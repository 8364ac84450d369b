"""Lowers a function for ``check``, and keeps what the later passes destroy."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import tvm
from tvm import tirx

from ...config import FLAG, OPTIONS, STOCK_FLAG
from ...errors import CheckError, UnsafeKernelError
from ...passes.job import Outcome
from ...passes.lowering import context, device_functions, lower
from ...passes.module import collecting, deliver
from ...report.diagnostics import diagnose
from ..naming import Relayout


class Lowered(NamedTuple):
    """A lowered module's kernels, and its functions at two earlier points, all by name.

    ``hosts`` still have plain parameters, and ``unflattened`` still have their buffers' shapes.
    """

    kernels: dict[str, Any]
    hosts: dict[str, Any]
    unflattened: dict[str, Any]
    layouts: dict[str, dict[str, Relayout | None]]
    """For each kernel, the buffers whose elements the pass has moved."""


@tvm.ir.instrument.pass_instrument
class _Keeper:
    """Saves the functions as they are before two passes, and the names of the running passes."""

    def __init__(self) -> None:
        self.before: dict[str, dict[str, Any]] = {"MakePackedAPI": {}, "FlattenBuffer": {}}
        self.running: list[str] = []

    def run_before_pass(self, mod: Any, info: Any) -> None:
        self.running.append(name := str(info.name).rpartition(".")[2])
        if name in self.before:
            self.before[name] = {var.name_hint: func for var, func in mod.functions.items()}

    def run_after_pass(self, mod: Any, info: Any) -> None:
        self.running.pop()


def lowered(mod: Any, target: Any, config: Mapping[str, Any] | None) -> Lowered:
    """Lower a module as a build would. Raise CheckError if TVM fails with no merge at all."""
    keeper = _Keeper()
    try:
        with collecting() as outcomes:
            kernels = _kernels(mod, target, config, keeper)
    except UnsafeKernelError:
        raise
    except Exception as error:  # TVM refuses a kernel with errors of any class
        is_ours = not keeper.running or OPTIONS.endswith(f".{keeper.running[-1]}")
        if is_ours or _lowers_unmerged(mod, target, config):
            raise
        raise CheckError(
            "TVM itself cannot lower this function, even with no merge. "
            f"Its pass {keeper.running[-1]} stopped with: {plain_reason(error)}"
        ) from error
    with context(config):  # a kernel that does not fit is lowered again, under fit
        deliver(outcomes, diagnose)
    layouts = {outcome.job.name: _layouts_of(outcome) for outcome in outcomes}
    return Lowered(kernels, keeper.before["MakePackedAPI"], keeper.before["FlattenBuffer"], layouts)


def _layouts_of(outcome: Outcome) -> dict[str, Relayout | None]:
    names, original = [b.name for b in outcome.given.kernel.buffers], outcome.version.unchanged
    layouts: dict[str, Relayout | None] = {}
    for position, layout in outcome.version.layouts.items():
        if original and position < len(original.kernel.positions):
            size = original.kernel.size(original.kernel.buffer_at(position))
            is_unique = names.count(names[position]) == 1
            is_known = is_unique and layout.is_one_to_one
            layouts[names[position]] = Relayout(size, layout.inverse) if is_known else None
    return layouts


def _kernels(
    mod: Any, target: Any, config: Mapping[str, Any] | None, keeper: _Keeper
) -> dict[str, Any]:
    """Return the kernels after all of a build's passes but the one that lowers intrinsics."""
    kernels = device_functions(lower(mod, target, config, instruments=[keeper]))
    passes = [tirx.transform.LowerWarpMemory(), tirx.transform.StmtSimplify()]
    with context(None, instruments=[keeper]):
        finish = tvm.transform.Sequential(passes)
        return {name: finish(tvm.IRModule({name: func}))[name] for name, func in kernels.items()}


def _lowers_unmerged(mod: Any, target: Any, config: Mapping[str, Any] | None) -> bool:
    try:
        _kernels(mod, target, {**(config or {}), FLAG: False, STOCK_FLAG: False}, _Keeper())
    except Exception:
        return False
    return True


def plain_reason(error: Exception) -> str:
    """Return the message of one of TVM's errors, without the IR and the C++ that come with it."""
    message = " ".join(str(error).partition("Error in pass:")[0].split())
    failed = re.search(r"Check failed: (.*?)(?: is false)?(?: ?:(?!:)(?<!::) ?(.*))?$", message)
    if not failed:
        return message
    return failed[2] or f"an internal assertion that gives no reason, on {failed[1]}"
