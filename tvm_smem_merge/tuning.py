"""Makes MetaSchedule count merged sizes and build under the flag. See docs/targets.md."""

import logging
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.builder.local_builder import default_build

from .config import FLAG, LOGGER, OPTIONS
from .passes.lowering import as_local_target
from .passes.trials import lowered_with_outcomes
from .plugin import inheriting, install

install()

__all__ = ["builder", "compile_relax", "postprocs"]


def postprocs(target: Any, config: Mapping[str, Any] | None = None, **options: Any) -> list[Any]:
    """Return the target's usual postprocessors, keeping the candidates that fit once merged."""
    target, config = as_local_target(target), _with_flag(config, options)
    usual = ms.TuneContext(tvm.IRModule({}), target=target, space_generator="post-order-apply")
    kept = [
        _AllButSharedMemory() if isinstance(postproc, ms.postproc.VerifyGPUCode) else postproc
        for postproc in usual.space_generator.postprocs
    ]
    # Last, as the steps before it may still tensorize the kernel.
    return [*kept, _FitsWhenMerged(target, config)]


def builder(
    config: Mapping[str, Any] | None = None,
    max_workers: int | None = None,
    timeout_sec: float = 30.0,
    **options: Any,
) -> Any:
    """Return a ``LocalBuilder`` whose workers build under the flag."""
    return ms.builder.LocalBuilder(
        max_workers=max_workers,
        timeout_sec=timeout_sec,
        f_build=partial(_build, _with_flag(config, options)),
        # TVM's build imports this, which alone can take as long as the timeout.
        initializer=partial(import_module, "tvm.s_tir.tensor_intrin"),
    )


def compile_relax(
    database: Any,
    mod: Any,
    target: Any,
    params: Mapping[str, Any] | None,
    config: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Call MetaSchedule's ``compile_relax`` under the flag, which it would otherwise drop.

    ``config`` is added to the current context's configuration.
    """
    given = {**tvm.transform.PassContext.current().config, **(config or {})}
    with inheriting(_with_flag(given, options)):
        return ms.relax_integration.compile_relax(database, mod, as_local_target(target), params)


def _with_flag(config: Mapping[str, Any] | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``config`` with the flag on and ``options`` added, after validating it."""
    given = dict(config or {})
    merged = {**given, FLAG: True, OPTIONS: {**given.get(OPTIONS, {}), **options}}
    tvm.transform.PassContext(config=merged)  # refuses a wrong option now, not in each candidate
    return merged


def _build(config: dict[str, Any], mod: Any, target: Any, params: Any) -> Any:
    logging.getLogger(LOGGER).setLevel(logging.WARNING)  # TVM's workers print all at INFO
    with tvm.transform.PassContext(config=config):
        return default_build(mod, target, params)


@derived_object
class _AllButSharedMemory(ms.postproc.PyPostproc):  # type: ignore[misc]
    """Runs TVM's checks of threads and vectors, but not its check of shared memory."""

    def __init__(self, stock: Any = None) -> None:
        self.stock = stock or ms.postproc.VerifyGPUCode()

    def _initialize_with_tune_context(self, context: Any) -> None:
        limits = {**context.target.export(), "max_shared_memory_per_block": 1 << 30}
        unlimited = tvm.target.Target(limits)
        self.stock._initialize_with_tune_context(ms.TuneContext(target=unlimited))

    def apply(self, sch: Any) -> bool:
        return self.stock.apply(sch)

    def clone(self) -> Any:
        return _AllButSharedMemory(self.stock.clone())


@derived_object
class _FitsWhenMerged(ms.postproc.PyPostproc):  # type: ignore[misc]
    """Accepts a schedule if each kernel's merged pool is within the limit."""

    def __init__(self, target: Any, config: dict[str, Any]) -> None:
        self.target, self.config = target, config

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, sch: Any) -> bool:
        try:
            _, outcomes = lowered_with_outcomes(sch, self.target, self.config)
        except (RuntimeError, ValueError):  # it would not build either
            return False
        return all(outcome.fits for outcome in outcomes)

    def clone(self) -> Any:
        return _FitsWhenMerged(self.target, self.config)
