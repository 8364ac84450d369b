"""``fit`` shortens pipelines that are annotated by hand, and keeps their meaning."""

import re
from textwrap import indent

import numpy as np
import pytest
import tvm

from tvm_smem_merge import check, plan

from ..helpers.kit import ASYNC_COPY, config, under

FILL, USE = "tile[tx] = A[i, tx]", "X[i, tx] = X[i, tx] + tile[63 - tx]"
FUNCTION = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((8, 64), "float32"), X: T.Buffer((8, 64), "float32"), n: T.int32):
    for bx in T.thread_binding(1, "blockIdx.x"):
        for tx in T.thread_binding(64, "threadIdx.x"):
"""


def block(*statements):
    return under("with T.sblock():", "\n".join(statements))


def shared(name):
    return f'{name} = T.sblock_alloc_buffer((64,), "float32", scope="shared")'


def loop(statements, count=7, **annotations):
    """Return a pipelined loop with two shared buffers, ``tile`` and ``other``, of 256 bytes."""
    annotations.setdefault("order", [*range(len(statements))])
    annotations = {f"software_pipeline_{key}": value for key, value in annotations.items()}
    body = block(shared("tile"), shared("other"), *map(block, statements))
    return under(f"for i in T.serial({count}, annotations={annotations}):", body)


def fitted(body, limit, **options):
    """Assert that a kernel comes to fit and keeps its output, and return the changes.

    The reference is stock TVM's build of the loops with no pipeline, which it cannot get wrong.
    """
    func = tvm.script.from_source(FUNCTION + indent(body, " " * 12))
    given = config(fit=True, limit_bytes=limit, **options)
    a, x = np.random.default_rng(0).integers(1, 100, (2, 8, 64)).astype("float32")
    plain = tvm.script.from_source(
        FUNCTION + indent(re.sub(", annotations={.*}", "", body), " " * 12)
    )
    stock = check(plain, "sm_80", [a, x, 0], {})
    ours = check(func, "sm_80", [a, x, 0], given | ASYNC_COPY)
    assert stock.findings == ours.findings == []
    assert np.array_equal(ours.outputs[1], stock.outputs[1])
    (planned,) = plan(func, "sm_80", given | ASYNC_COPY).kernels
    made = (change for change in planned.changes if change.made and change.option == "fit")
    return [(change.buffer, change.reason.split("from ")[1].split(",")[0]) for change in made]


SUMMED = "X[i, tx] = tile[63 - tx]", "X[7, tx] = X[7, tx] + X[i, tx] + tile[tx]"
HAZARDS = {
    "a write must stay after a read": (
        loop(
            [FILL, "X[i, tx] = X[7, tx] + tile[63 - tx]", "X[7, tx] = tile[tx]"],
            stage=[0, 1, 2],
            order=[0, 2, 1],
        ),
        512,
    ),
    "a read must stay after a write": (
        loop([FILL, *SUMMED], stage=[0, 2, 3], order=[0, 2, 1]),
        512,
    ),
    "a use would join the copy": (
        loop([FILL, *SUMMED], stage=[0, 1, 2], order=[0, 2, 1], async_stages=[0]),
        512,
    ),
    "the copies come after their use": (
        loop(
            [FILL, "other[tx] = A[i + 1, tx]", f"{USE} + other[63 - tx]"],
            count=3,
            stage=[0, 0, 4],
            order=[1, 2, 0],
            async_stages=[0],
        ),
        1536,
    ),
    "a buffer of one version carries a value": (
        loop(
            [
                FILL,
                "other[tx] = T.if_then_else(i == 0, 0.0, other[tx]) + tile[63 - tx]",
                "X[i, tx] = other[tx]",
            ],
            stage=[0, 3, 3],
        ),
        1024,
    ),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_a_shorter_pipeline_keeps_the_loops_meaning(name):
    assert fitted(*HAZARDS[name])


def test_only_the_buffers_that_lose_versions_are_reported():
    statements = [FILL, "other[tx] = tile[63 - tx]", "X[i, tx] = other[63 - tx]"]
    assert fitted(loop(statements, stage=[0, 3, 3]), 1024) == [(0, "4 stages to 3")]


@pytest.mark.parametrize(
    ("first", "second", "cuts"),
    [
        (4, 4, [(0, "4 stages to 2"), (1, "4 stages to 2")]),
        (3, 4, [(0, "3 stages to 2"), (1, "4 stages to 2")]),
        (4, 2, [(0, "4 stages to 2")]),
    ],
)
def test_pipelines_that_share_their_bytes_are_shortened_together(first, second, cuts):
    loops = (loop([FILL, USE], stage=[0, stages - 1]) for stages in (first, second))
    assert fitted("\n".join(loops), 512) == cuts


def test_a_pipeline_of_single_versions_goes_if_it_keeps_them_live_together():
    statements = [FILL, USE, "other[tx] = A[i + 1, tx]", "X[i, tx] = X[i, tx] + other[63 - tx]"]
    cuts = fitted(loop(statements, stage=[0, 1, 0, 1], order=[1, 0, 3, 2]), 256)
    assert cuts == [(0, "2 stages to 1"), (1, "2 stages to 1")]


def test_one_pipeline_is_shortened_although_another_is_replaced():
    loops = loop([FILL, USE], stage=[0, 3]), loop([FILL, USE], stage=[0, 3], async_stages=[0])
    assert fitted("\n".join(loops), 512, optimize=True)


def test_bytes_that_tvm_adds_later_are_foreseen():
    statements = ["tile[tx] = A[(v + i) % 8, tx]", "X[v, tx] = X[v, tx] + tile[63 - tx]"]
    body = under('for v in T.thread_binding(8, "vthread.x"):', loop(statements, stage=[0, 3]))
    assert fitted(body, 4096) == [(0, "4 stages to 2")]
