"""What other builds of a module make of its kernels: stock TVM's, and that under ``optimize``."""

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
    """Return the bytes of each kernel that TVM can lower with no flag."""
    found = {}
    # Without common subexpressions, symbolic sizes keep the user's names.
    stock = {**config, FLAG: False, STOCK_FLAG: False, "tirx.disable_cse_tir": True}
    for lowered, _ in lowerings(mod, target, stock):
        for name, func in device_functions(lowered).items():
            body = bools_as_words(func.body) if backend.access == "elements" else func.body
            with suppress(ValueError):  # a size that no launch can know
                found[name] = declared_bytes(body, backend.pads_triples)
    return found


def optimized(mod: Any, target: Any, config: Mapping[str, Any]) -> dict[str, Outcome]:
    """Return each kernel's outcome with ``optimize`` on."""
    config = {**config, OPTIONS: {**config.get(OPTIONS, {}), "optimize": True}}
    outcomes = (each for _, some in lowerings(mod, target, config) for each in some)
    return {each.given.kernel.name: each for each in outcomes}


def lowerings(
    mod: Any, target: Any, config: Mapping[str, Any]
) -> Iterator[tuple[Any, list[Outcome]]]:
    """Yield lowered modules with their outcomes. A function that fails takes no other with it."""
    try:
        with collecting() as outcomes, warnings.catch_warnings():
            warnings.simplefilter("ignore", MergeWarning)  # they are of no real build
            lowered = lower(mod, target, config)
    except (RuntimeError, ValueError):
        for var, func in mod.functions.items() if len(mod.functions) > 1 else ():
            yield from lowerings(tvm.IRModule({var: func}), target, config)
    else:
        yield lowered, outcomes
