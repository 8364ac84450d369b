"""Lowers a module exactly as a build would, and on request generates code."""

import json
import logging
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx

from ..config import LOGGER, OPTIONS
from ..devices import GUESSED_ARCH
from ..ir.effects import name_of
from ..ir.tree import find_all, is_kernel, parts

# By kind of target: the attribute that names its architecture, and TVM's default with no GPU.
_DEFAULT_ARCHS = {"cuda": ("arch", GUESSED_ARCH), "rocm": ("mcpu", "gfx900")}
# The attribute in which a function that is taken out of its module keeps its helpers.
_HELPERS = "tvm_smem_merge.helpers"
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
_environment_lock = threading.RLock()


def as_target(target: Any) -> Any:
    """Return a ``Target`` that does not depend on this machine's GPU.

    Accept anything that TVM accepts, and also a bare architecture such as "sm_80" or "gfx90a". A
    target with no architecture gets the one that TVM assumes when there is no GPU.
    """
    target = _expanded(target)
    if isinstance(target, Mapping) and target.get("kind") in _DEFAULT_ARCHS:
        key, default = _DEFAULT_ARCHS[target["kind"]]
        if key not in target and "from_device" not in target:
            logging.getLogger(LOGGER).warning("The target has no %s: assuming %s", key, default)
            target = {**target, key: default}
    return tvm.target.Target(target)


def as_local_target(target: Any) -> Any:
    """Return a ``Target`` as ``as_target`` does, but default to the local GPU's architecture."""
    return tvm.target.Target(_expanded(target))


def _expanded(target: Any) -> Any:
    """Return a GPU's kind, an architecture or JSON as a dict, and any other target unchanged."""
    if not isinstance(target, str):
        return target
    if re.fullmatch(r"sm_([5-9]|1[0-2])\d[af]?", target):
        return {"kind": "cuda", "arch": target}
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", target):
        return {"kind": "rocm", "mcpu": target}
    if target in _DEFAULT_ARCHS:
        return {"kind": target}
    return json.loads(target) if target.lstrip().startswith("{") else target


def as_module(mod: Any) -> Any:
    """Return a PrimFunc, a Schedule or an IRModule as an IRModule."""
    if isinstance(mod, tvm.s_tir.Schedule):
        return mod.mod
    if isinstance(mod, tirx.PrimFunc):
        if _HELPERS in mod.attrs:
            return tvm.IRModule.from_expr(mod.without_attr(_HELPERS), mod.attrs[_HELPERS].functions)
        return tvm.IRModule.from_expr(mod)
    if not isinstance(mod, tvm.IRModule):
        raise TypeError(f"expected a PrimFunc, an IRModule or a Schedule, not {type(mod).__name__}")
    return mod


def helpers_of(funcs: Iterable[Any], mod: Any) -> dict[Any, Any]:
    """Return the module's functions that ``funcs`` call, directly or not, by their GlobalVars."""
    helpers, callers = {}, list(funcs)
    defined = {var.name_hint: var for var in mod.functions}
    while callers:
        for call in find_all(callers.pop().body, tvm.ir.Call):
            var = defined.get(call.op.name_hint) if isinstance(call.op, tvm.ir.GlobalVar) else None
            if var is not None and var not in helpers:
                helpers[var] = mod[var]
                callers.append(mod[var])
    return helpers


def with_helpers(func: Any, mod: Any) -> Any:
    """Attach the functions that ``func`` calls to it, so it can be lowered without its module."""
    helpers = helpers_of([func], mod)
    return func.with_attr(_HELPERS, tvm.IRModule(helpers)) if helpers else func


def _entry_points(mod: Any) -> dict[Any, Any]:
    """Return a module's PrimFuncs, except the private ones that another calls."""
    helpers = helpers_of(mod.functions.values(), mod)
    return {
        var: func
        for var, func in mod.functions.items()
        if var not in helpers or "global_symbol" in func.attrs
    }


def entry_name(mod: Any) -> str:
    """Return the name of the module's entry point: "main", or else the only one."""
    if is_model(mod):
        raise ValueError("check runs one PrimFunc, not a Relax model: give it a scheduled function")
    names = [var.name_hint for var in _entry_points(mod)]
    if "main" not in names and len(names) != 1:
        raise ValueError(f"expected one PrimFunc, or one named main, but found {sorted(names)}")
    return "main" if "main" in names else names[0]


def is_model(mod: Any) -> bool:
    """Return whether the module holds Relax functions."""
    return any(not isinstance(func, tirx.PrimFunc) for func in mod.functions.values())


def lower(
    mod: Any,
    target: Any,
    config: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    instruments: Sequence[Any] = (),
) -> Any:
    """Lower a module as a build would, and return its host functions and kernels.

    ``config`` is added to the current context's configuration, and ``options`` to the merge's
    options in it.
    """
    mod, target = as_module(mod), as_target(target)
    host = target.host or tvm.target.Target("llvm" if tvm.runtime.enabled("llvm") else "c")
    with context(config, options, instruments):
        if is_model(mod):
            mod = prim_funcs_of_model(mod, target)
        pipeline, _, _ = tirx.get_tir_pipeline(_pipeline_for(mod))
        return pipeline(tirx.transform.BindTarget(target.with_host(host))(mod))


def build(mod: Any, target: Any, config: Mapping[str, Any]) -> Any:
    """Build PrimFuncs into a runtime module, with ``config`` added to the current context's."""
    with context(config):
        mod = as_module(mod)
        return tirx.build(mod, as_target(target), _pipeline_for(mod))


@contextmanager
def without_compiling() -> Iterator[None]:
    """Make TVM's builds stop at the device's source, as they do on a machine with no GPU.

    Otherwise TVM compiles for the local card whenever it finds CUDA's driver. The switch is an
    environment variable, so it also applies to what other threads build in the meantime.
    """
    with _environment_lock:
        previous = os.environ.get(_SOURCE_ONLY)
        os.environ[_SOURCE_ONLY] = "1"
        try:
            yield
        finally:
            if previous is None:
                del os.environ[_SOURCE_ONLY]
            else:
                os.environ[_SOURCE_ONLY] = previous


def build_source(mod: Any, target: Any, config: Mapping[str, Any]) -> str:
    """Return the device's source from a whole build, without compiling it."""
    with without_compiling():
        return str(build(mod, target, config).imports[0].inspect_source())


def context(
    config: Mapping[str, Any] | None,
    options: Mapping[str, Any] | None = None,
    instruments: Sequence[Any] = (),
) -> Any:
    """Return a copy of the current context with ``config`` and the merge's ``options`` added."""
    outer = tvm.transform.PassContext.current()
    config = {**outer.config, **(config or {})}
    if options:
        config[OPTIONS] = {**config.get(OPTIONS, {}), **options}
    # Entering a context sets up its instruments again, so the outer ones are left out.
    passes = outer.required_pass, outer.disabled_pass
    return tvm.transform.PassContext(outer.opt_level, *passes, instruments, config)


def prim_funcs_of_model(mod: Any, target: Any) -> Any:
    """Return the scheduled functions that a build of a Relax model would have."""
    from tvm import relax

    # These operators come from memory planning, so a model that has them is already lowered.
    calls = (call for func in mod.functions.values() for call in find_all(func, tvm.ir.Call))
    ops = (call.op.name for call in calls if isinstance(call.op, tvm.ir.Op))
    if not any(name.startswith(("relax.vm.", "relax.memory.")) for name in ops):
        with target:
            mod = relax.get_default_pipeline(target)(mod)
    functions = {var: f for var, f in mod.functions.items() if isinstance(f, tirx.PrimFunc)}
    return tvm.IRModule(functions, attrs=mod.attrs)


def functions_of(mod: Any, target: Any) -> dict[str, Any]:
    """Return the entry points of a function, a schedule, a module or a model, by their symbols.

    Each carries the helpers that it calls, so it can be lowered by itself.
    """
    mod = as_module(mod)
    mod = prim_funcs_of_model(mod, target) if is_model(mod) else mod
    functions = {var: with_helpers(func, mod) for var, func in _entry_points(mod).items()}
    named = {str(f.attrs.get("global_symbol", v.name_hint)): f for v, f in functions.items()}
    if len(named) < len(functions):  # functions from one factory have the same symbol
        named = {str(var.name_hint): func for var, func in functions.items()}
    return {name: named[name].with_attr("global_symbol", name) for name in sorted(named)}


def _pipeline_for(mod: Any) -> str:
    """Return the name of the pipeline to build with. Only "tirx" lowers TIRx's own statements."""
    keys = (a.attr_key for f in mod.functions.values() for a in find_all(f.body, tirx.AttrStmt))
    is_tirx = "tirx.device_entry" in keys or any(map(_is_lowered_tirx, mod.functions.values()))
    return "tirx" if is_tirx else "default"


def _is_lowered_tirx(func: Any) -> bool:
    """Return whether a function has been through LowerTIRx, which binds the warp's index first."""
    if func.attrs.get("s_tir", False):
        return False
    bodies = (attr.body for attr in find_all(func.body, tirx.AttrStmt) if is_kernel(attr))
    firsts = (first.value for body in bodies if isinstance(first := parts(body)[0], tirx.Bind))
    calls = (value for value in firsts if isinstance(value, tvm.ir.Call))
    return any(name_of(call) == "tirx.tvm_warp_shuffle" for call in calls)


def device_functions(lowered: Any) -> dict[str, Any]:
    """Return the kernels of a lowered module by name."""
    launch = tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH
    functions = sorted(lowered.functions.items(), key=lambda pair: pair[0].name_hint)
    return {var.name_hint: f for var, f in functions if f.attrs.get("calling_conv") == launch}


def source_of(lowered: Any, names: Iterable[str], target: Any) -> str:
    """Return the code that TVM generates for some kernels of a lowered module."""
    kernels = {lowered.get_global_var(name): lowered[name] for name in names}
    mod = tvm.IRModule(kernels | helpers_of(kernels.values(), lowered))
    _, _, finalize = tirx.get_tir_pipeline("default")
    generate = tvm.get_global_func(f"target.build.{target.kind.name}")
    with without_compiling():
        return str(generate(finalize()(mod), target).inspect_source())
