"""Finds the package's refusals, records those that are reached, and switches one off.

A test names a refusal in a parameter or in its docstring. ``[needs x]`` says that the test fails
without refusal x, and ``[reaches x]`` only that it gets there.
"""

import ast
import logging
import re
import sys
from contextlib import contextmanager
from functools import cache, reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import CodeType

import pytest

NEEDED, ANY = r"\[needs ([a-z -]+)\]", r"\[(?:needs|reaches) ([a-z -]+)\]"
PACKAGE = "tvm_smem_merge"


def named_in(text, pattern):
    return {name for names in re.findall(pattern, text) for name in names.split()}


def named_by(item, pattern):
    parameters = getattr(getattr(item, "callspec", None), "params", {}).values()
    texts = [item.function.__doc__, *parameters]
    return named_in(" ".join(text for text in texts if isinstance(text, str)), pattern)


def identifier_of(node):
    """Return the identifier that a call gives to a refusal, if it does."""
    is_refusal = isinstance(node, ast.Call) and ast.unparse(node.func) in ("Unprovable", "refusal")
    last = node.args[-1] if is_refusal and len(node.args) == 2 else None
    return last.value if isinstance(last, ast.Constant) else None


@cache
def sources():
    """Return the syntax tree of each module that may refuse, by its name."""
    root = Path(find_spec(PACKAGE).origin).parent
    texts = {path.relative_to(root.parent): path.read_text() for path in root.rglob("*.py")}
    return {
        ".".join(path.with_suffix("").parts): ast.parse(text)
        for path, text in texts.items()
        if re.search(r"(Unprovable|refusal)\(", text)
    }


@cache
def all_refusals():
    """Return each identifier with the module that has it."""
    nodes = ((node, name) for name, tree in sources().items() for node in ast.walk(tree))
    return [(found, module) for node, module in nodes if (found := identifier_of(node))]


@contextmanager
def recorded():
    """Collect the identifiers of the refusals that are reached."""
    reached, log, handler = set(), logging.getLogger(f"{PACKAGE}.refusals"), logging.Handler()
    handler.emit = lambda record: reached.add(record.getMessage().rpartition("[")[2].rstrip("]"))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        yield reached
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


class _Remover(ast.NodeTransformer):
    def __init__(self, identifiers):
        self.identifiers = identifiers

    def visit(self, node):
        if isinstance(node, ast.Raise | ast.Return | ast.Assign) and any(
            identifier_of(inner) in self.identifiers for inner in ast.walk(node)
        ):
            return ast.copy_location(ast.Pass(), node)
        return self.generic_visit(node)


@contextmanager
def switched_off(identifiers):
    """Replace the statements that make some refusals with ``pass``."""
    with pytest.MonkeyPatch.context() as patch:
        for name in {module for found, module in all_refusals() if found in identifiers}:
            path = import_module(name).__file__
            trees = [ast.parse(Path(path).read_text()) for _ in range(2)]
            old = dict(_functions(compile(trees[0], path, "exec")))
            for names, code in _functions(
                compile(_Remover(identifiers).visit(trees[1]), path, "exec")
            ):
                if code != old[names]:
                    found = reduce(lambda owner, part: vars(owner)[part], names, sys.modules[name])
                    for wrapped in ("func", "fget", "__wrapped__"):
                        found = getattr(found, wrapped, found)
                    patch.setattr(found, "__code__", code)
        yield


def _functions(code, names=()):
    """Yield the code of each function and each method, with the names that lead to it."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner.co_name.isidentifier():
            if "__qualname__" in inner.co_names:  # it is the body of a class
                yield from _functions(inner, (*names, inner.co_name))
            else:
                yield (*names, inner.co_name), inner
