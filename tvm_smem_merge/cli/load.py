"""Executes a file of TVMScript, and picks what it defines."""

import __future__

import linecache
import re
import sys
import traceback
from contextlib import redirect_stdout
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

import tvm

from ..errors import nearest
from ..pipeline.lowering import with_helpers

MAX_BYTES = 16 << 20
# TVM prints a script's imports as comments.
_COMMENTED_IMPORT = re.compile(r"(?m)^# (?=(from (tvm|typing)[\w.]* import |import tvm\b))")


def load(path: Path, name: str | None) -> Any:
    """Return the function, module or schedule that a file defines."""
    source, is_printed = _COMMENTED_IMPORT.subn("", _read(path))
    # Printed annotations use symbolic sizes in ways that only TVM's parser can evaluate.
    namespace = _execute(path, source, __future__.annotations.compiler_flag if is_printed else 0)
    wholes = _of_type(tvm.IRModule | tvm.s_tir.Schedule, namespace)
    functions = _of_type(tvm.tirx.PrimFunc, namespace)
    if not wholes and not functions:
        raise ValueError(f"{path} defines no PrimFunc, IRModule or Schedule")
    if name is not None:
        return _named(name, wholes, functions, path)
    # A schedule is made from a module, and a module from functions.
    schedules = _of_type(tvm.s_tir.Schedule, wholes)
    first, *others = candidates = schedules or wholes or {"": _module_of(functions)}
    if others:
        raise ValueError(f"{path} defines {', '.join(candidates)}: choose one with --name")
    return candidates[first]


def _module_of(functions: dict[str, Any]) -> Any:
    """Functions from one factory have one symbol, so they then go by their names in the file."""
    distinct = {id(func): (name, func) for name, func in reversed(functions.items())}.values()
    symbols = {func.attrs.get("global_symbol", name) for name, func in distinct}
    if len(symbols) < len(distinct):
        return tvm.IRModule(
            {name: func.with_attr("global_symbol", name) for name, func in distinct}
        )
    return tvm.IRModule(dict(distinct))


def _of_type(kind: Any, named: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in named.items() if isinstance(value, kind)}


def _named(name: str, wholes: dict[str, Any], functions: dict[str, Any], path: Path) -> Any:
    modules = (getattr(whole, "mod", whole) for whole in wholes.values())
    inner = {
        var.name_hint: with_helpers(func, mod)
        for mod in modules
        for var, func in mod.functions.items()
        if isinstance(func, tvm.tirx.PrimFunc)
    }
    found = inner | functions | wholes
    if name not in found:
        raise ValueError(f"{path} does not define {name!r}. Did you mean {nearest(name, found)!r}?")
    return found[name]


def read_bytes(path: Path, most: int) -> bytes:
    """Return a file's content, or raise a ValueError that names the file."""
    try:
        with path.open("rb") as file:
            content = file.read(most + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > most:
        raise ValueError(f"{path} is over the limit of {most >> 20} MiB")
    return content


def _read(path: Path) -> str:
    try:
        source = decode_source(read_bytes(path, MAX_BYTES))
    except (SyntaxError, UnicodeError) as error:
        raise ValueError(f"{path} is not UTF-8 text") from error
    if "\0" in source:
        raise ValueError(f"{path} is not UTF-8 text")
    if not source.strip():
        raise ValueError(f"{path} is empty")
    return source


def _execute(path: Path, source: str, flags: int) -> dict[str, Any]:
    """TVMScript is parsed from its source, which it finds through linecache and sys.modules."""
    module, file = ModuleType("tvm_smem_merge_script"), str(path)
    module.__file__ = file
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))  # as when Python runs it, it may import its neighbours
    try:
        with redirect_stdout(sys.stderr):  # what it prints must not mix with a report
            exec(compile(source, file, "exec", flags, dont_inherit=True), vars(module))
    except SyntaxError as error:
        raise ValueError(f"{path}, line {error.lineno}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        # TVM's parser puts the place in its message, after the cause.
        cause, _, place = str(error).removeprefix("error: ").partition(" --> ")
        line = (re.findall(r":(\d+):\d+\n", place) or lines)[-1]
        raise ValueError(f"{path}, line {line}: {type(error).__name__}: {cause}") from error
    return vars(module)
