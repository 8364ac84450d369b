"""Lowers a module in other ways for comparison: as stock TVM does, and under ``optimize``."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import tvm
from tvm.ir import Expr

from ..config import FLAG, OPTIONS, STOCK_FLAG
from ..devices import Backend
from ..errors import MergeWarning
from ..ir.sizes import declared_bytes
from ..pipeline.lowering import device_functions, lower
from ..pipeline.merge import Outcome
from ..pipeline.passes import collecting
from ..rewrite.retype import bools_as_words


def stock_bytes(
    mod: Any, target: Any, config: Mapping[str, Any], backend: Backend
) -> dict[str, int | Expr]:
    """Return each kernel's shared bytes in stock TVM with no flag, if TVM can lower it."""
    sizes = {}
    # Without common subexpressions, symbolic sizes keep the user's names.
    stock = {**config, FLAG: False, STOCK_FLAG: False, "tirx.disable_cse_tir": True}
    for lowered, _ in lowerings(mod, target, stock):
        for name, func in device_functions(lowered).items():
            body = bools_as_words(func.body) if backend.access == "elements" else func.body
            with suppress(ValueError):  # the size is not known at launch time
                sizes[name] = declared_bytes(body, backend.pads_triples)
    return sizes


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
        with collecting() as outcomes, warnings.catch_warnings():
            warnings.simplefilter("ignore", MergeWarning)  # the user did not ask for this build
            lowered = lower(mod, target, config)
    except (RuntimeError, ValueError):
        if len(mod.functions) > 1:
            for var, func in mod.functions.items():
                yield from lowerings(tvm.IRModule({var: func}), target, config)
    else:
        yield lowered, outcomes
