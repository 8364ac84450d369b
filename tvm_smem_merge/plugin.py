"""The only file that changes anything in TVM. It loads the pass only once the flag is used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

FLAG = "tir.merge_static_smem"
OPTIONS = "tir.MergeSharedMemory"
STOCK_FLAG = "tirx.merge_static_smem"

# For each distribution, the releases that work: from the first, up to the second.
SUPPORTED = {"apache-tvm": ((0, 27), (0, 28)), "apache-tvm-ffi": ((0, 1, 14), (0, 1, 15))}

_installed = False


def install() -> None:
    """Teach ``PassContext`` our keys, and TVM's pipelines our pass. TVM calls this on import."""
    global _installed
    if _installed:
        return
    _installed = True
    import tvm

    _wrap(tvm.ir.transform.PassContext, "__init__", _make_context)
    # Under another TVM these may not exist. The flag then gets an error from _make_context.
    if not _unsupported():
        _wrap(tvm.ir.transform.PassContext, "list_configs", _list_configs)
        _wrap(tvm.tirx.transform, "StorageRewrite", _storage_rewrite)
        _wrap(tvm.s_tir.transform, "MergeSharedMemoryAllocations", _merge)
        _wrap(tvm.tirx.transform, "SplitHostDevice", _split)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    is_static = isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)


def _unsupported() -> str:
    """Return which installed version cannot be used, if any."""
    import tvm
    import tvm_ffi

    return _first_unsupported(tvm.__version__, tvm_ffi.__version__)


@functools.cache
def _first_unsupported(*versions: str) -> str:
    import re

    for name, version in zip(SUPPORTED, versions, strict=True):
        first, past = SUPPORTED[name]
        if not first <= tuple(map(int, re.findall(r"\d+", version)[:3])) < past:
            wanted = ".".join(map(str, first))
            return (
                f"tvm_smem_merge needs {name} {wanted}, but {version} is installed. "
                f"Run: pip install '{name}=={wanted}.*'"
            )
    return ""


def require_supported_tvm() -> None:
    if problem := _unsupported():
        raise RuntimeError(problem)


def _make_context(
    stock: Callable[..., None],
    self: Any,
    opt_level: int = 2,
    required_pass: Any = None,
    disabled_pass: Any = None,
    instruments: Any = None,
    config: Mapping[str, Any] | None = None,
) -> None:
    theirs = dict(config or {})
    ours = {key: theirs.pop(key) for key in (FLAG, OPTIONS) if key in theirs}
    _refuse_misspelt(theirs)
    if ours:
        _validate(ours)
        if ours.get(FLAG):
            # The stock flag would also stop StorageRewrite's reuse in every other scope.
            theirs.pop(STOCK_FLAG, None)
    if not ours.get(FLAG) and _unsupported():
        ours = {}
    if not ours:
        stock(self, opt_level, required_pass, disabled_pass, instruments, theirs)
        return
    import tvm

    # Python cannot register a config key, but make_node does not check keys.
    checked = tvm.ir.transform.PassContext(
        opt_level, required_pass, disabled_pass, instruments, theirs
    )
    self.__move_handle_from__(
        tvm.ir.make_node(
            "transform.PassContext",
            opt_level=checked.opt_level,
            required_pass=checked.required_pass,
            disabled_pass=checked.disabled_pass,
            instruments=checked.instruments,
            config={**checked.config, **ours},
        )
    )


def _validate(ours: Mapping[str, Any]) -> None:
    from .options import Options

    if not isinstance(ours.get(FLAG, False), bool):
        raise TypeError(f"{FLAG} must be True or False, not {ours[FLAG]!r}")
    Options.parse(ours.get(OPTIONS, {}))
    if ours.get(FLAG):
        require_supported_tvm()


def _refuse_misspelt(config: Mapping[str, Any]) -> None:
    """TVM's own error would list every key but ours."""
    import tvm

    for key in config:
        if "merge" in str(key).lower() and key != STOCK_FLAG:
            from .errors import nearest

            valid = [FLAG, OPTIONS, *tvm.ir.transform.PassContext.list_configs()]
            if key not in valid:
                raise AttributeError(
                    f"Invalid config option {key!r}. Did you mean {nearest(key, valid)!r}?"
                )


def _list_configs(stock: Callable[[], Any]) -> Any:
    import tvm_ffi

    return tvm_ffi.convert({**stock(), FLAG: {"type": "bool"}, OPTIONS: {"type": "ffi.Map"}})


def _current_options() -> Mapping[str, Any] | None:
    """Return the options of this thread's context, or None if the flag is off there."""
    import tvm

    config = tvm.ir.transform.PassContext.current().config
    return config.get(OPTIONS, {}) if config.get(FLAG, False) else None


def _storage_rewrite(stock: Callable[[], Any]) -> Any:
    if (options := _current_options()) is None:
        return stock()
    from .transform import without_shared_reuse

    return without_shared_reuse(options, stock())


def _merge(stock: Callable[[], Any]) -> Any:
    if (options := _current_options()) is None:
        return stock()
    from .transform import merge_pass

    return merge_pass(options, stock())


def _split(stock: Callable[[], Any]) -> Any:
    """Some pipelines, TIRx's among them, have no merge to replace. No function is merged twice."""
    if (options := _current_options()) is None:
        return stock()
    import tvm

    from .transform import merge_pass

    return tvm.transform.Sequential([merge_pass(options), stock()])
