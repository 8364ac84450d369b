"""Lowers a module in other ways for comparison: as stock TVM does, and under ``optimize``."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import tvm
from tvm.ir import Call, Expr
from tvm.tirx import Evaluate, Stmt

from ..config import FLAG, OPTIONS, STOCK_FLAG
from ..devices import Backend
from ..ir import tree
from ..ir.effects import control_effects, name_of
from ..ir.sizes import declared_bytes
from ..passes.job import Outcome
from ..passes.lowering import device_functions
from ..passes.trials import lowered_with_outcomes
from ..planner.model import Barrier
from ..rewrite.retype import bools_as_words


class StockKernel(NamedTuple):
    """A kernel in stock TVM. Its ``size`` is None if that is not known at launch time."""

    size: int | Expr | None = None
    barriers: int | None = None


def stock_kernels(
    mod: Any, target: Any, config: Mapping[str, Any], backend: Backend
) -> dict[str, StockKernel]:
    """Return each kernel's shared bytes and barriers with no flag, if TVM can lower it."""
    kernels = {}
    # Without common subexpressions, symbolic sizes keep the user's names.
    stock = {**config, FLAG: False, STOCK_FLAG: False, "tirx.disable_cse_tir": True}
    for lowered, _ in lowerings(mod, target, stock):
        for name, func in device_functions(lowered).items():
            body = bools_as_words(func.body) if backend.access == "elements" else func.body
            size = None
            with suppress(ValueError):
                size = declared_bytes(body, backend)
            kernels[name] = StockKernel(size, count_barriers(func.body))
    return kernels


def count_barriers(body: Stmt) -> int:
    """Return how many block-wide barriers a kernel's code has. One in a loop counts once."""
    values = (stmt.value for _, stmt in tree.walk(body) if isinstance(stmt, Evaluate))
    calls = (value for value in values if isinstance(value, Call))
    return sum(Barrier() in control_effects(name_of(call), list(call.args)) for call in calls)


def optimized(mod: Any, target: Any, config: Mapping[str, Any]) -> dict[str, Outcome]:
    """Return each kernel's outcome with ``optimize`` on."""
    config = {**config, OPTIONS: {**config.get(OPTIONS, {}), "optimize": True}}
    return {
        outcome.given.kernel.name: outcome
        for _, outcomes in lowerings(mod, target, config)
        for outcome in outcomes
    }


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
