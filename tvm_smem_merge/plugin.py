"""Hooks the pass into TVM. No other file changes TVM.

The pass itself is imported only once the flag is used, which keeps ``import tvm`` fast.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .config import FLAG, OPTIONS, STOCK_FLAG, unsupported

_STOCK_MERGE = "s_tir.MergeSharedMemoryAllocations"
_installed = False
_inherited: ContextVar[Mapping[str, Any] | None] = ContextVar("inherited", default=None)


def install() -> None:
    """Add our keys to ``PassContext`` and our pass to TVM's pipelines. TVM calls this on import."""
    global _installed
    if _installed:
        return
    _installed = True
    import tvm

    _wrap(tvm.ir.transform.PassContext, "__init__", _make_context)
    # Under another TVM these may not exist. The flag then gets an error from _make_context.
    if not unsupported():
        _wrap(tvm.ir.transform.PassContext, "list_configs", _list_configs)
        _wrap(tvm.ir.transform.Pass, "__call__", _run_pass)
        _wrap(tvm.s_tir.transform, "ManifestSharedMemoryLocalStage", _local_stages)
        _wrap(tvm.s_tir.transform, "InjectSoftwarePipeline", _software_pipeline)
        _wrap(tvm.tirx.transform, "StorageRewrite", _storage_rewrite)
        _wrap(tvm.s_tir.transform, "ThreadSync", _thread_sync)
        _wrap(tvm.s_tir.transform, "MergeSharedMemoryAllocations", _merge)
        _wrap(tvm.tirx.transform, "SplitHostDevice", _split)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a TVM function with ``wrapper``, which gets the original as its first argument."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    is_static = isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)


def _require_supported_tvm() -> None:
    if problem := unsupported():
        raise RuntimeError(problem)


def MergeSharedMemory(**options: Any) -> Any:
    """Return the pass that packs each kernel's shared buffers into one pool.

    It takes flattened TIR, and goes just before ``SplitHostDevice``.
    """
    _require_supported_tvm()
    return _merge_pass(options)


def _merge_pass(options: Mapping[str, Any], stock: Any = None) -> Any:
    from .passes.module import merge_pass
    from .report.diagnostics import diagnose

    return merge_pass(options, diagnose, stock)


def _make_context(
    stock: Callable[..., None],
    self: Any,
    opt_level: int = 2,
    required_pass: Any = None,
    disabled_pass: Any = None,
    instruments: Any = None,
    config: Mapping[str, Any] | None = None,
) -> None:
    """Initialise a ``PassContext``, validating our keys here and leaving the others to TVM."""
    tvm_config = {**(_inherited.get() or {}), **(config or {})}
    our_config = {key: tvm_config.pop(key) for key in (FLAG, OPTIONS) if key in tvm_config}
    _refuse_misspelt(tvm_config)
    if our_config:
        _validate(our_config)
        if our_config.get(FLAG) and OPTIONS not in (disabled_pass or ()):
            # The stock flag would also stop StorageRewrite's reuse in every other scope.
            tvm_config.pop(STOCK_FLAG, None)
    if not our_config.get(FLAG) and unsupported():
        our_config = {}
    if not our_config:
        stock(self, opt_level, required_pass, disabled_pass, instruments, tvm_config)
        return
    import tvm

    # Python cannot register a config key, but make_node does not check keys.
    checked = tvm.ir.transform.PassContext.__new__(tvm.ir.transform.PassContext)
    stock(checked, opt_level, required_pass, disabled_pass, instruments, tvm_config)
    names = "opt_level", "required_pass", "disabled_pass", "instruments"
    fields = {name: getattr(checked, name) for name in names}
    made = tvm.ir.make_node(
        "transform.PassContext", config={**checked.config, **our_config}, **fields
    )
    self.__move_handle_from__(made)


def _validate(ours: Mapping[str, Any]) -> None:
    from .errors import warn
    from .options import Options

    if not isinstance(ours.get(FLAG, False), bool):
        raise TypeError(f"{FLAG} must be True or False, not {ours[FLAG]!r}")
    Options.parse(ours.get(OPTIONS, {}))
    if ours.get(FLAG):
        _require_supported_tvm()
    elif ours.get(OPTIONS) and FLAG not in ours:
        warn(f"the options under {OPTIONS} have no effect unless {FLAG} is set to True")


def _refuse_misspelt(config: Mapping[str, Any]) -> None:
    """Raise an error with a suggestion for a key that looks like a misspelling of ours.

    TVM's own error would list every valid key except ours.
    """
    import tvm

    for key in config:
        if "merge" in str(key).lower() and key != STOCK_FLAG:
            from .errors import nearest

            valid = [FLAG, OPTIONS, *tvm.ir.transform.PassContext.list_configs()]
            if key not in valid:
                hint = f"Did you mean {nearest(key, valid)!r}?"
                raise AttributeError(f"Invalid config option {key!r}. {hint}")


def _list_configs(stock: Callable[[], Any]) -> Any:
    import tvm_ffi

    return tvm_ffi.convert({**stock(), FLAG: {"type": "bool"}, OPTIONS: {"type": "ffi.Map"}})


def _run_pass(stock: Callable[[Any, Any], Any], self: Any, mod: Any) -> Any:
    """Run a pass. If the context has our flag, on or off, an error names the pass that stopped."""
    try:
        return stock(self, mod)
    except Exception as error:
        import tvm

        if FLAG in tvm.transform.PassContext.current().config and isinstance(mod, tvm.IRModule):
            from .passes.failures import named

            if clearer := named(error, stock, self, mod):
                raise clearer from None
        raise


@contextmanager
def inheriting(config: Mapping[str, Any]) -> Iterator[None]:
    """Make every ``PassContext`` that is created inside this context start from ``config``.

    Some of TVM's functions open a context of their own, which would drop the flag.
    """
    token = _inherited.set(config)
    try:
        yield
    finally:
        _inherited.reset(token)


def _options_in(context: Any) -> Mapping[str, Any] | None:
    """Return the options of a context, or None if the flag is off there or our pass disabled."""
    config = context.config
    is_on = config.get(FLAG, False) and OPTIONS not in context.disabled_pass
    return config.get(OPTIONS, {}) if is_on else None


def _in_place_of(stock: Any, run: Callable[[Any, Any], Any]) -> Any:
    """Return a pass that calls ``run``, with the name and the level of TVM's pass ``stock``.

    ``disabled_pass`` therefore still works on it. ``run`` reads the flag each time that it runs.
    """
    import tvm

    return tvm.transform.module_pass(run, stock.info.opt_level, stock.info.name)


def _local_stages(make_stock: Callable[[], Any]) -> Any:
    """Wrap ManifestSharedMemoryLocalStage to first decide on the schedule's pipelines.

    It is the first of TVM's passes that build a schedule's software pipeline.
    """
    stock = make_stock()

    def run(mod: Any, context: Any) -> Any:
        if (options := _options_in(context)) is None:
            return stock(mod)
        from .passes.scheduled_pipelines import with_pipelines_chosen

        return stock(with_pipelines_chosen(mod, options))

    return _in_place_of(stock, run)


def _software_pipeline(make_stock: Callable[[], Any]) -> Any:
    """Wrap InjectSoftwarePipeline so that it keeps enough versions of each shared buffer."""
    stock = make_stock()

    def run(mod: Any, context: Any) -> Any:
        if (options := _options_in(context)) is None:
            return stock(mod)
        from .passes.module import with_enough_versions

        return stock(with_enough_versions(mod, options))

    return _in_place_of(stock, run)


def _thread_sync(make_stock: Callable[[str], Any], storage_scope: str) -> Any:
    """Wrap ThreadSync so that where it aborts on shared memory, the merge places the barriers."""
    stock = make_stock(storage_scope)
    if not storage_scope.startswith("shared"):
        return stock

    def run(mod: Any, context: Any) -> Any:
        options = _options_in(context)
        if options is None or _STOCK_MERGE in context.disabled_pass:
            return stock(mod)
        from .passes.module import synchronized_by_tvm

        return synchronized_by_tvm(mod, options, stock)

    return _in_place_of(stock, run)


def _storage_rewrite(make_stock: Callable[[], Any]) -> Any:
    """Wrap StorageRewrite so that it does not reuse shared buffers under the flag.

    If the context at run time does not mention the flag, the context in which the pass was created
    decides. A custom pipeline may be created under the flag and run outside it.
    """
    import tvm

    stock, when_made = make_stock(), _options_in(tvm.transform.PassContext.current())

    def run(mod: Any, context: Any) -> Any:
        options = _options_in(context) if FLAG in context.config else when_made
        if options is None:
            return stock(mod)
        from .passes.module import without_shared_reuse

        return without_shared_reuse(mod, options, stock)

    return _in_place_of(stock, run)


def _merge(make_stock: Callable[[], Any]) -> Any:
    """Wrap MergeSharedMemoryAllocations so that our pass runs instead under the flag."""
    stock = make_stock()

    def run(mod: Any, context: Any) -> Any:
        options = _options_in(context)
        return stock(mod) if options is None else _merge_pass(options, stock)(mod)

    return _in_place_of(stock, run)


def _split(make_stock: Callable[[], Any]) -> Any:
    """Wrap SplitHostDevice to first merge any function that has not been merged yet.

    Some pipelines, such as TIRx's, have no merge pass for us to replace.
    """
    stock = make_stock()

    def run(mod: Any, context: Any) -> Any:
        options = _options_in(context)
        if options is not None and _STOCK_MERGE not in context.disabled_pass:
            from .passes.module import is_all_merged

            mod = mod if is_all_merged(mod) else _merge_pass(options)(mod)
        return stock(mod)

    return _in_place_of(stock, run)
