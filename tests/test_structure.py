"""The package's layers, its public names, and the stubs of TVM's IR."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from importlib.metadata import version
from importlib.util import resolve_name
from pathlib import Path

import pytest
import tvm

import tvm_smem_merge

from .helpers import ROOT, refusals
from .helpers.kit import python

LAYERS = [
    "config errors devices options recursion",
    "planner ir",
    "analysis",
    "optimize repair rewrite verify validate",
    "passes",
    "report simulate",
    "plugin tuning autotuner inputs demo cli __main__",
]
LAYER = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
PACKAGE = Path(tvm_smem_merge.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imports(module):
    """Those inside functions count too."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            found |= {base, *(f"{base}.{alias.name}" for alias in node.names)}
    return found & FILES.keys()


def folder(module):
    return module.split(".")[1]


FOLDERS = {
    name: {folder(i) for m in FILES if folder(m) == name for i in imports(m)} - {name}
    for name in map(folder, FILES)
}


def test_imports_go_one_way():
    assert [(a, b) for a, used in FOLDERS.items() for b in used if LAYER[b] > LAYER[a]] == []


@pytest.mark.parametrize("graph", [FOLDERS, {module: imports(module) for module in FILES}])
def test_there_is_no_cycle(graph):
    assert any(graph.values()) and set(TopologicalSorter(graph).static_order()) == graph.keys()


def test_the_executor_shares_no_analysis_with_the_pass():
    used = {each for module in FILES if folder(module) == "simulate" for each in imports(module)}
    deep = {each for each in used if LAYER[folder(each)] in (1, 2, 3)}
    assert deep == {"tvm_smem_merge.ir.tree"}


def test_the_verifier_shares_no_reasoning_with_the_pass():
    used = {each for module in FILES if folder(module) == "verify" for each in imports(module)}
    others = {each for each in used if folder(each) not in ("verify", "ir")}
    assert others == {"tvm_smem_merge.planner.model"}


def test_the_validator_shares_no_analysis_with_the_rewrites():
    used = {each for module in FILES if folder(module) == "validate" for each in imports(module)}
    others = {each for each in used if folder(each) not in ("validate", "ir", "devices", "errors")}
    assert others == {"tvm_smem_merge.verify.values"}


def test_each_refusal_has_an_identifier_and_a_test_that_reaches_it():
    """A fixture in conftest.py fails any test that does not reach a refusal that it names."""
    nodes = (node for tree in refusals.sources().values() for node in ast.walk(tree))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    raised = (call for call in calls if ast.unparse(call.func) == "Unprovable")
    worded = (call for call in raised if isinstance(call.args[0], ast.Constant | ast.JoinedStr))
    nameless = [ast.unparse(call) for call in worded if not refusals.identifier_of(call)]
    assert [text for text in nameless if "{reason}" not in text] == []
    tests = " ".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert refusals.named_in(tests, refusals.ANY) == {name for name, _ in refusals.all_refusals()}


def test_no_folder_is_crowded():
    assert max(Counter(path.parent for path in FILES.values()).values()) <= 16


def test_the_public_names():
    assert all(getattr(tvm_smem_merge, name).__doc__ for name in tvm_smem_merge.__all__)
    assert issubclass(tvm_smem_merge.MergeWarning, Warning)
    assert tvm_smem_merge.__version__ == version("tvm_smem_merge")


def test_a_new_process_imports_the_package_that_is_being_tested():
    found = python("import tvm_smem_merge; print(tvm_smem_merge.__file__)")
    assert Path(found).parent.samefile(PACKAGE)


def test_no_test_file_imports_another():
    tests = (ROOT / "tests").rglob("*.py")
    nodes = (node for path in tests for node in ast.walk(ast.parse(path.read_text())))
    modules = {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
    assert modules and [name for name in modules if name.split(".")[-1].startswith("test_")] == []


def fields(kind):
    infos = (vars(each).get("__tvm_ffi_type_info__") for each in kind.__mro__)
    return {field.name for info in infos if info for field in info.fields} | set(dir(kind))


@pytest.mark.parametrize(("stub", "module"), [("ir/__init__.pyi", tvm.ir), ("tirx.pyi", tvm.tirx)])
def test_the_stubs_fields_are_tvms(stub, module):
    classes = ast.parse((ROOT / "stubs/tvm" / stub).read_text()).body
    declared = [
        (each.name, field.target.id)
        for each in classes
        if isinstance(each, ast.ClassDef) and each.name not in ("_Binary", "Node")
        for field in each.body
        if isinstance(field, ast.AnnAssign)
    ]
    assert declared
    assert [pair for pair in declared if pair[1] not in fields(getattr(module, pair[0]))] == []
