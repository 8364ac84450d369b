"""Executes a file of TVMScript, and selects the function, module or schedule to work on."""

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
from ..passes.lowering import with_helpers

MAX_BYTES = 16 << 20
# TVM prints a script's imports as comments, so they are uncommented before it is executed.
_COMMENTED_IMPORT = re.compile(r"(?m)^# (?=(from (tvm|typing)[\w.]* import |import tvm\b))")


def load(path: Path, name: str | None) -> Any:
    """Return the function, module or schedule that a file defines."""
    source, is_printed = _COMMENTED_IMPORT.subn("", _read(path))
    # Printed annotations use symbolic sizes in ways that only TVM's parser can evaluate.
    namespace = _execute(path, source, __future__.annotations.compiler_flag if is_printed else 0)
    containers = _of_type(tvm.IRModule | tvm.s_tir.Schedule, namespace)
    functions = _of_type(tvm.tirx.PrimFunc, namespace)
    if not containers and not functions:
        raise ValueError(f"{path} defines no PrimFunc, IRModule or Schedule")
    if name is not None:
        return _named(name, containers, functions, path)
    # Prefer the most complete object: a schedule is made from a module, and that from functions.
    candidates = _of_type(tvm.s_tir.Schedule, containers) or containers
    if not candidates:
        return _module_of(functions)
    if len(candidates) > 1:
        raise ValueError(f"{path} defines {', '.join(candidates)}: choose one with --name")
    return next(iter(candidates.values()))


def _module_of(functions: dict[str, Any]) -> Any:
    """Return a module of the distinct functions.

    Functions made by one factory have the same global symbol. If any symbols clash, every function
    is named after its variable in the file.
    """
    distinct = {id(func): (name, func) for name, func in reversed(functions.items())}.values()
    symbols = {func.attrs.get("global_symbol", name) for name, func in distinct}
    if len(symbols) < len(distinct):
        return tvm.IRModule(
            {name: func.with_attr("global_symbol", name) for name, func in distinct}
        )
    return tvm.IRModule(dict(distinct))


def _of_type(kind: Any, named: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in named.items() if isinstance(value, kind)}


def _named(name: str, containers: dict[str, Any], functions: dict[str, Any], path: Path) -> Any:
    """Return the object that ``--name`` selects: a variable, or a function inside a module."""
    modules = (getattr(container, "mod", container) for container in containers.values())
    inner = {
        var.name_hint: with_helpers(func, mod)
        for mod in modules
        for var, func in mod.functions.items()
        if isinstance(func, tvm.tirx.PrimFunc)
    }
    candidates = inner | functions | containers
    if name not in candidates:
        raise ValueError(
            f"{path} does not define {name!r}. Did you mean {nearest(name, candidates)!r}?"
        )
    return candidates[name]


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return a file's content, or raise a ValueError that names the file."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > max_bytes:
        raise ValueError(f"{path} is over the limit of {max_bytes >> 20} MiB")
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
    """Execute the source as a module, and return its variables.

    The module is registered in linecache and sys.modules, where TVMScript's parser looks for the
    source text.
    """
    module, file = ModuleType("tvm_smem_merge_script"), str(path)
    module.__file__ = file
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))  # so that it can import the files next to it
    try:
        with redirect_stdout(sys.stderr):  # what it prints must not mix with a report
            exec(compile(source, file, "exec", flags, dont_inherit=True), vars(module))
    except SyntaxError as error:
        raise ValueError(f"{path}, line {error.lineno}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        # TVM's parser puts the location in its message, after the cause.
        cause, _, place = str(error).removeprefix("error: ").partition(" --> ")
        line = (re.findall(r":(\d+):\d+\n", place) or lines)[-1]
        raise ValueError(f"{path}, line {line}: {type(error).__name__}: {cause}") from error
    return vars(module)
