"""Shows what each optimisation does to the IR of a tiny kernel.

Each file in ``ir/`` has a sentence, the step to run, a kernel's body, and the body after that step.
After a change that is meant, run ``pytest tests/optimize/test_ir.py --update-ir`` and read the
difference. Each change is forced by its own option, so none waits for the cost model's consent.
"""

import json
import logging
import re
import textwrap
from pathlib import Path

import pytest
import tvm

from tvm_smem_merge import MergeSharedMemory
from tvm_smem_merge.analysis.walk import outline_of
from tvm_smem_merge.optimize.early.unrolling import with_unrolling_deferred
from tvm_smem_merge.optimize.normalize import normalized
from tvm_smem_merge.passes.lowering import as_target

from ..helpers.kit import assert_is_as_stock

FOLDER = Path(__file__).with_name("ir")
HEADER = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((1024,), "float32"), X: T.Buffer((1024,), "float32"), n: T.int32):
    tx = T.launch_thread("threadIdx.x", 64)
"""


class Case:
    """The contents of one file in ``ir/``."""

    def __init__(self, name):
        self.path = FOLDER / f"{name}.txt"
        _, run, before, self.expected = re.split(r"(?m)^--- \w+\n", self.path.read_text())
        run = json.loads(run)
        self.step, self.options = run["step"], run.get("options", {})
        self.target = run.get("target", "sm_80")
        self.func = tvm.script.from_source(HEADER + textwrap.indent(before, "    "))

    def merged(self):
        """Run the pass alone, and return the kernel."""
        with as_target(self.target):
            return MergeSharedMemory(**self.options)(tvm.IRModule({"main": self.func}))["main"].body

    def update(self, after):
        """Write a new expectation to the file."""
        kept, heading, _ = self.path.read_text().partition("--- after\n")
        self.path.write_text(kept + heading + after)
        self.expected = after


CASES = [Case(path.stem) for path in sorted(FOLDER.glob("*.txt"))]
# These steps are called. Every other step is part of the merge, and its result is in the log.
CALLED = {
    "normalize": lambda case: normalized(case.func.body, outline_of(case.func.body)),
    "unrolling": lambda case: with_unrolling_deferred(case.func.body, only_copies=False),
    "merge": Case.merged,
}


def logged_steps(case, caplog, level=logging.DEBUG):
    """Merge a kernel, and return the name and the IR of each step that the log shows."""
    with caplog.at_level(level, logger="tvm_smem_merge"):
        case.merged()
    messages = (record.getMessage() for record in caplog.records if record.name == "tvm_smem_merge")
    found = (re.fullmatch(r"(?s)after (\w+):\n(.*)", message) for message in messages)
    return [match.groups() for match in found if match]


def body_of(printed):
    """Return a printed kernel without its launch and the declarations of its parameters."""
    lines = printed.splitlines()[1:]
    kept = (line for line in lines if not re.match(r" *([AX] = T\.Buffer|n = T\.int32)\(", line))
    return textwrap.dedent("\n".join(kept)) + "\n"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.path.stem)
def test_a_step_gives_the_expected_ir(case, caplog, pytestconfig):
    if case.step in CALLED:
        after = body_of(CALLED[case.step](case).script())
    else:
        after = body_of(dict(logged_steps(case, caplog))[case.step])
    assert after != body_of(case.func.body.script()), "the step changed nothing"
    if pytestconfig.getoption("--update-ir"):
        case.update(after)
    assert after == case.expected


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.options], ids=lambda case: case.path.stem
)
def test_each_of_these_kernels_keeps_its_meaning(case):
    assert_is_as_stock(case.func, case.target, **case.options)


@pytest.mark.parametrize(
    ("name", "options", "steps"),
    [
        ("coalescing", {}, []),
        ("widened_copy", {"direct_copies": True}, ["copies", "waits"]),
        ("swizzle", {"avoid_bank_conflicts": True}, ["layouts"]),
        (
            "swizzle",
            {"avoid_bank_conflicts": True, "direct_copies": True},
            ["copies", "layouts", "waits"],
        ),
        ("pipeline", {"pipeline_stages": 3}, ["copies", "pipelines"]),
    ],
)
def test_the_debug_log_shows_the_ir_after_each_change(name, options, steps, caplog):
    case = Case(name)
    case.options = options
    logged = logged_steps(case, caplog)
    assert [step for step, _ in logged] == steps
    versions = [case.func.body.script(), *(printed for _, printed in logged)]
    assert len(set(versions)) == len(versions)
    assert all("T.launch_thread" in printed for printed in versions)


def test_the_debug_log_ends_with_the_recipe(caplog):
    logged_steps(Case("pipeline"), caplog)
    recipe = next(text for text in caplog.messages if text.startswith("recipe:"))
    assert recipe.splitlines()[1:] == [
        "  copies(a) filled by cp.async, 16 bytes at a time",
        "  pipelines(a) prefetched through 3 stages",
    ]


def test_the_log_shows_no_ir_above_the_debug_level(caplog):
    assert logged_steps(Case("widened_copy"), caplog, logging.INFO) == []
