"""Lowers a module in other ways for comparison: as stock TVM does, and under ``optimize``."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import tvm
from tvm.ir import Call, Expr, Var
from tvm.tirx import Evaluate, IfThenElse, Stmt

from ..config import FLAG, OPTIONS, STOCK_FLAG
from ..devices import Backend
from ..ir import tree
from ..ir.effects import control_effects, name_of
from ..ir.sizes import declared_bytes
from ..optimize.copies.instructions.base import IS_ALIGNED
from ..passes.job import Outcome
from ..passes.lowering import device_functions
from ..passes.trials import lowered_with_outcomes
from ..planner.model import Barrier
from ..rewrite.retype import bools_as_words
from .ptxas import usages


class StockKernel(NamedTuple):
    """A kernel in stock TVM. Its ``size`` is None if that is not known at launch time."""

    size: int | Expr | None = None
    barriers: int | None = None
    registers: int | None = None


class OptimizedKernel(NamedTuple):
    """A kernel under ``optimize``."""

    outcome: Outcome
    registers: int | None = None


def stock_kernels(
    mod: Any, target: Any, config: Mapping[str, Any], backend: Backend, compiled: Collection[str]
) -> dict[str, StockKernel]:
    """Return each kernel's shared bytes and barriers with no flag, if TVM can lower it.

    Those that are named in ``compiled`` also get their registers, if they compile.
    """
    kernels = {}
    # Without common subexpressions, symbolic sizes keep the user's names.
    stock = {**config, FLAG: False, STOCK_FLAG: False, "tirx.disable_cse_tir": True}
    for lowered, _ in lowerings(mod, target, stock):
        for name, func in device_functions(lowered).items():
            body = bools_as_words(func.body) if backend.access == "elements" else func.body
            size = None
            with suppress(ValueError):
                size = declared_bytes(body, backend)
            registers = _registers(lowered, name, target) if name in compiled else None
            kernels[name] = StockKernel(size, count_barriers(func.body), registers)
    return kernels


def count_barriers(body: Stmt) -> int:
    """Return how many block-wide barriers a kernel's code has.

    One in a loop counts once, and so does one that the fall-back for misaligned tensors repeats.
    """
    match body:
        case Evaluate(value=Call() as call):
            return int(Barrier() in control_effects(name_of(call), list(call.args)))
        case IfThenElse() if IS_ALIGNED in (var.name for var in tree.find_all(body.condition, Var)):
            return count_barriers(body.then_case)
    return sum(map(count_barriers, tree.children(body)))


def optimized(
    mod: Any, target: Any, config: Mapping[str, Any], compiled: Collection[str]
) -> dict[str, OptimizedKernel]:
    """Return each kernel's outcome with ``optimize`` on, and the registers of the ``compiled``."""
    config, kernels = {**config, OPTIONS: {**config.get(OPTIONS, {}), "optimize": True}}, {}
    for lowered, outcomes in lowerings(mod, target, config):
        for outcome in outcomes:
            name = outcome.given.kernel.name
            registers = _registers(lowered, name, target) if name in compiled else None
            kernels[name] = OptimizedKernel(outcome, registers)
    return kernels


def _registers(lowered: Any, name: str, target: Any) -> int | None:
    """Return a kernel's registers, or None if ptxas refuses it, as it does one over the limit."""
    with suppress(RuntimeError):
        return usages(lowered, [name], target)[name].registers
    return None


def lowerings(
    mod: Any, target: Any, config: Mapping[str, Any]
) -> Iterator[tuple[Any, list[Outcome]]]:
    """Yield lowered modules, each with the outcomes of its kernels.

    If the whole module fails to lower, its functions are lowered one by one, and those that fail
    are left out.
    """
    try:
        result = lowered_with_outcomes(mod, target, config)
    except (RuntimeError, ValueError):
        if len(mod.functions) > 1:
            for var, func in mod.functions.items():
                yield from lowerings(tvm.IRModule({var: func}), target, config)
    else:
        yield result
