"""What check tells an author: the element at fault, a stuck loop, and TVM's own failures."""

import itertools

import numpy as np
import pytest
import tvm

from tvm_smem_merge import CheckError, check
from tvm_smem_merge.simulate import watchdog
from tvm_smem_merge.simulate.host.lowering import plain_reason

from ..helpers import kit, tirx_pipeline
from ..helpers.kit import ON

A = np.arange(1024, dtype="float32").reshape(8, 128)
TILE = 'tile = T.alloc_buffer((4, 32), "float32", scope="shared")'
BY_HAND = """
pool = T.SMEMPool()
first = pool.alloc((100,), "float32")
tile = pool.alloc((4, 32), "float32")
pool.commit()
"""
FIRST = 'first = T.alloc_buffer((256,), "float32", scope="shared")\n'
RACE = """
first[tx % 100] = T.float32(1)
tile[tx // 32, tx % 32] = A[0, tx]
X[0, tx] = tile[2, 5] + first[tx % 100]
"""


@pytest.mark.parametrize("config", [ON, {}], ids=["merged", "unmerged"])
@pytest.mark.parametrize("buffers", [FIRST + TILE, BY_HAND], ids=["allocated", "by hand"])
def test_a_finding_names_the_element_in_the_buffers_shape(buffers, config):
    findings = check(tirx_pipeline.kernel(buffers + RACE), "sm_80", [A, A * 0], config).findings
    (finding,) = (each for each in findings if "tile" in each.buffers)
    assert finding.elements == ("tile[2, 5]", "tile[2, 5]")
    assert "\n  tile[2, 5]; block 0; threads 69, 0\n" in str(finding)


def test_a_finding_gives_the_axes_of_the_block_and_the_thread():
    func = tvm.script.from_source("""
@T.prim_func(s_tir=True)
def main(X: T.Buffer((8, 128), "float32")):
    bx = T.launch_thread("blockIdx.x", 2)
    by = T.launch_thread("blockIdx.y", 3)
    tx = T.launch_thread("threadIdx.x", 8)
    ty = T.launch_thread("threadIdx.y", 4)
    if bx == 1 and by == 2 and tx == 5:
        X[ty + 5, tx] = T.float32(1)
""")
    (finding,) = check(func, "sm_80", [A], ON).findings
    assert "X[8, 5]; block (1, 2); thread (5, 3)" in str(finding)
    assert (finding.block, finding.threads) == ((1, 2), (29,))


def test_an_undefined_output_names_the_block_that_read_it():
    func = tvm.script.from_source("""
@T.prim_func(s_tir=True)
def main(X: T.Buffer((8, 128), "float32")):
    bx = T.launch_thread("blockIdx.x", 8)
    tile = T.alloc_buffer((4, 32), "float32", scope="shared")
    tx = T.launch_thread("threadIdx.x", 128)
    if bx != 3 or tx != 70:
        tile[tx // 32, tx % 32] = T.float32(1)
    X[bx, tx] = tile[tx // 32, tx % 32]
""")
    (finding,) = check(func, "sm_80", [A], ON).findings
    assert "tile[2, 6]; block 3; thread 70" in str(finding)


def run_slowly(body, monkeypatch):
    """Check a kernel on a clock that gains a second each time it is read."""
    monkeypatch.setattr(watchdog, "monotonic", itertools.count().__next__)
    return check(kit.kernel(body, threads=128), "sm_80", [A, A * 0, 1 << 30], ON)


@pytest.mark.parametrize(
    ("header", "quoted"), [("while n > 0:", "while .*n"), ("for i in range(n):", "for up to n")]
)
def test_a_stuck_loop_is_named(header, quoted, monkeypatch):
    body = f"{header}\n    for j in range(8):\n        X[j, tx] += A[j, tx]"
    with pytest.raises(CheckError, match=rf"seems stuck.*: {quoted}.*--inputs"):
        run_slowly(body, monkeypatch)


@pytest.mark.parametrize(
    "element", ["A[k[0] // 128, k[0] % 128]", "A[0, k[0]] * T.float32(tx > 0)"]
)
def test_a_long_loop_that_reads_new_data_is_not_stopped(element, monkeypatch):
    body = f"""
    k = T.alloc_buffer((1,), "int32", scope="local")
    k[0] = 0
    while k[0] < 100:
        if tx >= {int("tx" in element)}:
            X[0, tx] += {element}
        k[0] += 1
    """
    assert run_slowly(body, monkeypatch).outputs[1][0, 1] == sum(range(100))


def test_a_kernel_that_tvm_cannot_lower_is_blamed_on_tvm():
    body = """
    a: float32[128]
    if A[0, tx] > 0:
        a[tx] = A[0, tx]
        X[0, tx] = a[flip]
    """
    with pytest.raises(CheckError, match=r"TVM itself cannot lower.*ThreadSync") as raised:
        check(kit.kernel(body, threads=128), "sm_80", [A, A * 0, 0], {})
    assert "Check failed" not in str(raised.value) and "inside condition" in str(raised.value)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Check failed: (a::b(x)) is false: No good: x\nError in pass: ...", "No good: x"),
        ("Check failed: n == 0 (1 vs. 0) : Too many", "Too many"),
        ("Check failed: (p) is false: ", "an internal assertion that gives no reason, on (p)"),
        ("Unknown scope", "Unknown scope"),
    ],
)
def test_tvms_messages_lose_their_cpp(message, expected):
    assert plain_reason(RuntimeError(message)) == expected
