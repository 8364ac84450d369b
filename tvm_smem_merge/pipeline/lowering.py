"""Lowers a module exactly as a build would, and on request generates code."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import tirx

from ..config import OPTIONS
from ..ir.tree import find_all


def as_target(target: Any) -> Any:
    """Take whatever TVM takes, and also a bare architecture, such as "sm_80" or "gfx90a"."""
    if isinstance(target, str) and re.fullmatch(r"sm_([5-9]|1[0-2])\d[af]?", target):
        target = {"kind": "cuda", "arch": target}
    elif isinstance(target, str) and re.fullmatch(r"gfx[0-9a-f]{3,4}", target):
        target = {"kind": "rocm", "mcpu": target}
    return tvm.target.Target(target)


def as_module(mod: Any) -> Any:
    """Take a PrimFunc, a Schedule or an IRModule."""
    if isinstance(mod, tvm.s_tir.Schedule):
        return mod.mod
    if isinstance(mod, tirx.PrimFunc):
        return tvm.IRModule.from_expr(mod)
    if not isinstance(mod, tvm.IRModule):
        raise TypeError(f"expected a PrimFunc, an IRModule or a Schedule, not {type(mod).__name__}")
    return mod


def entry_name(mod: Any) -> str:
    """Return the name of the function that a caller of the module means."""
    if is_model(mod):
        raise ValueError("check runs one PrimFunc, not a Relax model: give it a scheduled function")
    names = [var.name_hint for var, f in mod.functions.items() if isinstance(f, tirx.PrimFunc)]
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
    """Return the host functions and their kernels.

    ``config`` adds to the current context's, and ``options`` to the merge's options there.
    """
    mod, target = as_module(mod), as_target(target)
    host = target.host or tvm.target.Target("llvm" if tvm.runtime.enabled("llvm") else "c")
    with context(config, options, instruments):
        if is_model(mod):
            mod = prim_funcs_of_model(mod, target)
        pipeline, _, _ = tirx.get_tir_pipeline(_pipeline_for(mod))
        return pipeline(tirx.transform.BindTarget(target.with_host(host))(mod))


def build(mod: Any, target: Any, config: Mapping[str, Any]) -> Any:
    """Return the runtime module of some PrimFuncs. ``config`` adds to the current context's."""
    with context(config):
        return tirx.build(mod := as_module(mod), as_target(target), _pipeline_for(mod))


def context(
    config: Mapping[str, Any] | None,
    options: Mapping[str, Any] | None = None,
    instruments: Sequence[Any] = (),
) -> Any:
    """Return the current context with more configuration, and more of the merge's options."""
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

    # Memory is planned last, so a model that has these has been through a pipeline.
    calls = (call for func in mod.functions.values() for call in find_all(func, tvm.ir.Call))
    ops = (call.op.name for call in calls if isinstance(call.op, tvm.ir.Op))
    if not any(name.startswith(("relax.vm.", "relax.memory.")) for name in ops):
        with target:
            mod = relax.get_default_pipeline(target)(mod)
    functions = {var: f for var, f in mod.functions.items() if isinstance(f, tirx.PrimFunc)}
    return tvm.IRModule(functions, attrs=mod.attrs)


def functions_of(mod: Any, target: Any) -> dict[str, Any]:
    """Return the PrimFuncs of a function, a schedule, a module or a model, by their symbols."""
    mod = as_module(mod)
    mod = prim_funcs_of_model(mod, target) if is_model(mod) else mod
    named = {str(f.attrs.get("global_symbol", v.name_hint)): f for v, f in mod.functions.items()}
    if len(named) < len(mod.functions):  # as from one factory of kernels
        named = {str(var.name_hint): func for var, func in mod.functions.items()}
    return {name: named[name].with_attr("global_symbol", name) for name in sorted(named)}


def _pipeline_for(mod: Any) -> str:
    """A build is told its pipeline. Only "tirx" can lower TIRx's own statements."""
    bodies = [func.body for func in mod.functions.values()]
    keys = (each.attr_key for each in find_all(bodies, tirx.AttrStmt))
    names = (each.var.name for each in find_all(bodies, tirx.Bind))  # LowerTIRx leaves this one
    return "tirx" if "tirx.device_entry" in keys or "warp_id_in_cta" in names else "default"


def device_functions(lowered: Any) -> dict[str, Any]:
    """Return the kernels of a lowered module by name."""
    launch = tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH
    functions = sorted(lowered.functions.items(), key=lambda pair: pair[0].name_hint)
    return {var.name_hint: f for var, f in functions if f.attrs.get("calling_conv") == launch}


def source_of(kernels: Mapping[str, Any], target: Any) -> str:
    """Return the code that TVM generates for lowered kernels, given by their names."""
    _, _, finalize = tirx.get_tir_pipeline("default")
    generate = tvm.get_global_func(f"target.build.{target.kind.name}")
    return str(generate(finalize()(tvm.IRModule(kernels)), target).inspect_source())
