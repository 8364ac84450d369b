"""Kernels aimed at the pass's assumptions. Their right values are worked out in numpy."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import tirx

from tvm_smem_merge import check, plan
from tvm_smem_merge.analysis import walk
from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.simulate import arguments

from ..helpers.kit import ON, TWO_PHASES, config, kernel, needs, nvcc, pool_bytes, source

A = np.random.default_rng(0).integers(1, 100, (8, 64)).astype("float32")
TX = np.arange(64)
ASYNC = 'T.ptx["cp.async.ca.shared.global"](T.address_of(a[tx]), T.address_of(A[2, tx]), 4{})'
COMMIT, WAIT = "T.ptx.cp.async_.commit_group({})", "T.ptx.cp.async_.wait_group(0{})"


def output(body, n=3, given=ON, target="sm_80"):
    result = check(kernel(body), target, [A, A * 0, n], given)
    assert result.findings == []
    return result.outputs[1]


def rewriting(*lines):
    """Write ``a`` again after ``b`` was used. The two share only if that covers all of it."""
    first = [line.strip() for line in TWO_PHASES.strip().splitlines()]
    return "\n".join([*first, "sync()", *lines, "sync()", "X[2, tx] = a[tx]"])


@pytest.mark.parametrize(
    ("predicate", "copied", "size"),
    [("", TX >= 0, 256), (", pred=tx < n", TX < 3, 512), (", pred=tx % 2 == 0", TX % 2 == 0, 512)],
)
def test_a_predicated_copy_leaves_the_other_elements(predicate, copied, size):
    body = rewriting(ASYNC.format(predicate), COMMIT.format(""), WAIT.format(""))
    assert (output(body)[2] == np.where(copied, A[2], A[0])).all()
    assert pool_bytes(kernel(body)) == size


@pytest.mark.parametrize(
    ("ending", "size"),
    [
        ([COMMIT.format(""), WAIT.format("")], 256),
        ([COMMIT.format("pred=tx < n"), WAIT.format("")], 512),
        ([COMMIT.format(""), WAIT.format(", pred=tx < n")], 512),
        (["T.ptx.cp.async_.wait_all(pred=n > 5)"], 512),
    ],
)
def test_a_predicated_commit_or_wait_ends_no_copy(ending, size):
    use_b = ["sync()", "b[tx] = A[1, tx]", "X[1, tx] = b[flip]"]
    body = "\n".join(["a: float32[64]", "b: float32[64]", ASYNC.format(""), *ending, *use_b])
    assert (output(body)[1] == A[1, ::-1]).all() and pool_bytes(kernel(body)) == size
    too_soon = check(kernel(f"{body}\nX[0, tx] = a[tx]"), "sm_80", [A, A * 0, 3], ON)
    assert any(each.kind == "pending-copy" for each in too_soon.findings) == (size == 512)


@pytest.mark.parametrize(("modifier", "is_pinned"), [("", False), (".release.cta", True)])
def test_a_modifier_that_is_not_understood_makes_the_call_unknown(modifier, is_pinned):
    store = f'T.ptx["st{modifier}.shared.f32"](T.address_of(a[tx]), A[0, tx])'
    with pytest.warns(MergeWarning, match="handed to T.ptx.st") if is_pinned else nullcontext():
        (reported,) = plan(kernel(TWO_PHASES.replace("a[tx] = A[0, tx]", store)), "sm_80").kernels
    assert bool(reported.buffers[0].pinned) == is_pinned


@pytest.mark.parametrize(
    "write",
    ["T.ptx.add.f32(a[tx], A[0, tx], A[1, tx])", 'T.call_extern("void", "assign", a[tx], tx)'],
)
def test_an_element_may_be_written_by_reference(write):
    body = TWO_PHASES.replace("a[tx] = A[0, tx]\n    X[0, tx] = a[flip]", write)
    assert pool_bytes(kernel(f"{body}    X[0, tx] = a[tx]")) == 512


@pytest.mark.parametrize(
    ("index", "written"),
    [
        ('T.Cast("int32", T.Cast("int64", tx) << T.int64(27)) >> 27 & 63', (TX < 16) | (TX >= 48)),
        ('T.Cast("int32", T.Cast("uint32", tx) << T.uint32(27) >> T.uint32(27))', TX < 32),
        ('T.Cast("int32", T.Cast("uint64", tx) << T.uint64(59) >> T.uint64(59))', TX < 32),
        ('T.Cast("int32", T.Cast("uint8", tx << 3)) >> 3', TX < 32),
        ('T.Cast("int32", T.Cast("uint32", tx) << T.uint32(26) >> T.uint32(26))', TX >= 0),
    ],
)
def test_an_index_wraps(index, written):
    body = rewriting(f"a[{index}] = 7.0")
    assert (output(body)[2] == np.where(written, 7, A[0])).all()
    assert pool_bytes(kernel(body)) == (256 if written.all() else 512)


def test_a_guard_wraps():
    body = rewriting(
        'if T.Cast("int32", T.Cast("int64", tx) << T.int64(26)) >> 26 == tx:', "    a[tx] = 7.0"
    )
    assert (output(body)[2] == np.where(TX < 32, 7, A[0])).all()


@pytest.mark.parametrize("seed", ["n", "tx"])
@pytest.mark.parametrize("constant", [6364136223846793005, 0x7E3779B97F4A7C15])
def test_a_64_bit_hash_is_counted_and_laid_out(seed, constant):
    hashed = (
        f'T.Cast("uint64", {seed}) * T.uint64({constant}) + T.uint64({constant}) >> T.uint64(58)'
    )
    body = f'a: float32[64]\na[tx] = A[0, tx]\nX[0, tx] = a[T.Cast("int32", {hashed})]'
    places = [((3 if seed == "n" else t) + 1) * constant % 2**64 >> 58 for t in range(64)]
    assert (output(body, given=config(avoid_bank_conflicts=True))[0] == A[0, places]).all()
    assert plan(kernel(body), "sm_80").kernels[0].traffic


@pytest.mark.parametrize("n", [0, 3, 12])
@pytest.mark.parametrize("order", [("a", "tail"), ("tail", "a")])
def test_a_size_below_zero_takes_nothing_from_its_neighbours(order, n):
    sizes = {"a": "a: float32[n * 0 + 64]", "tail": "tail: float32[8]"}
    body = (
        "\n".join(map(sizes.get, order))
        + """
more: float32[8]
a[tx] = A[0, tx]
if tx == 0:
    for i in range(n - 8):
        tail[i] = A[1, i]
    for i in range(n - 10):
        more[i] = A[2, i]
sync()
X[0, tx] = a[flip]
for i in range(n - 10):
    X[0, tx] = X[0, tx] + tail[i] + more[i]"""
    )
    assert (output(body, n)[0] == A[0, ::-1] + A[1:3, : max(n - 10, 0)].sum()).all()


@pytest.mark.parametrize(
    "atomic",
    [
        'T.cuda.atomic_add(T.reinterpret(T.handle("uint64", "shared").ty, {}), T.uint64(1))',
        'T.call_extern("uint64", "atomicAdd", {}, T.uint64(1))',
    ],
)
def test_an_atomic_is_aligned_to_its_own_width(atomic):
    body = f"""
        odd: int32[65]
        a: int32[64]
        odd[tx] = 1
        odd[64] = 1
        a[tx] = tx
        sync()
        {atomic.format("T.address_of(a[tx // 2 * 2])")}
        sync()
        X[0, tx] = T.Cast("float32", a[tx] + odd[tx + 1])
    """
    assert (output(body)[0] == TX + 2 * (TX % 2 == 0) + 1).all()
    assert plan(kernel(body), "sm_80").kernels[0].buffers[1].alignment == 8


@pytest.mark.parametrize("address", [256, 258, 264])
@pytest.mark.parametrize("value", ["{}", "T.if_then_else(tx < n * 9, {}, T.float16(0))"])
def test_a_widened_copy_takes_a_tensor_at_any_address(value, address, monkeypatch):
    monkeypatch.setattr(arguments, "ADDRESS", address)
    body = f"""
        a: float16[512]
        for v in range(8):
            a[tx * 8 + v] = {value.format("A[tx // 8, tx % 8 * 8 + v]")}
        X[0, tx] = a[flip * 8 + 1]
    """
    func, given, a = kernel(body, dtype="float16"), config(direct_copies=True), A.astype("float16")
    result = check(func, "sm_80", [a, a * 0, 3], given)
    expected = np.where((TX < 27) | (value == "{}"), a.ravel()[1::8], 0)[::-1]
    assert not result.findings and (result.outputs[1][0] == expected).all()
    assert "cg_16" in source(func, given)


@needs("nvcc")
def test_any_name_gives_valid_cuda(tmp_path):
    names = ["max", "half", "template", "new", "threadIdx", "NULL", "uchar", "A", "buf_shmem", "é"]
    func = kernel(
        "\n".join(
            f"b{i}: float32[64]\nb{i}[tx] = A[0, tx]\nX[0, tx] = T.max(X[0, tx], b{i}[flip])"
            for i in range(12)
        )
    )
    old = [each.buffer for each in func.body.body.body.seq if isinstance(each, tirx.AllocBuffer)]
    new = [tirx.decl_buffer(64, "float32", name, scope="shared") for name in [*names, "2 d", ""]]
    renamed = dict(zip(old, new, strict=True))
    func = tvm_ffi.structural_map(func, (tvm.ir.Var, lambda var: renamed.get(var, var)))
    assert " 256 bytes smem" in nvcc(source(func), tmp_path)


@pytest.mark.parametrize("name", ["softmax_row", "consume", "atomic_row", "start_async", "barrier"])
@pytest.mark.parametrize(
    "call",
    [
        'T.call_extern("void", "{0}", a.data)',
        'X[0, tx] = T.call_extern("float32", "{0}", a.data)',
        'T.cuda.func_call("{0}", a.data, source_code="__device__ void {0}(float*) {{}}")',
    ],
)
def test_a_foreign_function_may_keep_a_pointer_whatever_its_name(call, name):
    func = kernel(TWO_PHASES.replace("X[0, tx] = a[flip]", call.format(name)))
    with pytest.warns(MergeWarning, match=f"escapes through {name}"):
        assert pool_bytes(func) == 512


def test_no_barrier_goes_between_foreign_calls_that_may_wait_for_each_other():
    def barriers(first, second):
        body = TWO_PHASES.replace("    a[tx] =", f"    {first}\n    a[tx] =") + f"    {second}"
        return plan(kernel(body), "sm_80").kernels[0].barriers_added

    assert barriers(*['T.call_extern("void", "meet", tx)'] * 2) == 0
    assert barriers(*['X[3, tx] = T.call_extern("float32", "mbarrier_cost", tx)'] * 2) == 1


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "opencl"])
@pytest.mark.parametrize("annotations", ['{"tirx.volatile": True}', "{}"])
def test_a_view_may_start_inside_a_volatile_buffer(annotations, target):
    body = f"""
        a = T.alloc_buffer((64,), "float32", scope="shared", annotations={annotations})
        upper = T.decl_buffer((32,), "float32", data=T.address_of(a[32]), scope="shared")
        a[tx] = A[0, tx]
        sync()
        X[0, tx] = upper[tx % 32] + a[flip]
    """
    assert (output(body, target=target)[0] == A[0, 32 + TX % 32] + A[0, ::-1]).all()


def reduction(value, result):
    reducer = "T.comm_reducer(lambda x, y: x + y, [T.float32(0)])"
    call = f"T.tvm_thread_allreduce(T.uint32(1), {value}, T.bool(True), {result}[0], tx)"
    return f'with T.attr({reducer}, "reduce_scope", 0):\n    {call}\n'


@pytest.mark.parametrize("first", ["total", "view"])
def test_a_local_is_not_laid_over_a_reductions_result(first):
    local = 'T.alloc_buffer((1,), "float32", scope="local")'
    body = "".join(f"{name} = {local}\n" for name in ("total", "gap", "again"))
    body += 'view = T.decl_buffer((1,), "float32", data=total.data, scope="local")\n'
    body += reduction("A[0, tx]", first) + f"gap[0] = {first}[0] - A[0, tx]\n"
    body += reduction("gap[0]", "again") + "X[0, tx] = again[0] + gap[0]"
    gaps = A[0].sum() - A[0]
    assert (output(body)[0] == gaps.sum() + gaps).all()


def test_a_loop_that_holds_a_reduction_is_not_cloned():
    indented = reduction("A[0, tx]", "total").replace("\n", "\n        ")
    body = f"""
for k in range(n):
    a: float32[64]
    if T.tvm_thread_invariant(n > 2):
        total = T.alloc_buffer((1,), "float32", scope="local")
        {indented}X[0, tx] = total[0]
    else:
        a[tx] = A[0, tx]
        X[0, tx] = a[flip]"""
    assert (output(body)[0] == A[0].sum()).all()


def chained_branches(count):
    func = kernel(TWO_PHASES)
    *rest, last = func.body.body.body.seq
    body = last
    for i in range(count):
        store = tirx.BufferStore(last.buffer, last.value * (i + 2), last.indices)
        body = tirx.IfThenElse(func.params[2] == i, store, body)
    body = tirx.SeqStmt([*rest, body])
    for outer in (func.body.body, func.body):
        body = tirx.AttrStmt(outer.node, outer.attr_key, outer.value, body)
    return func.with_body(body)


def test_a_long_chain_of_branches_is_merged_and_checked():
    func = chained_branches(400)
    assert plan(func, "sm_80", coalesce_copies=True).kernels[0].bytes == 256
    assert (check(func, "sm_80", [A, A * 0, 3], ON).outputs[1][1] == A[1, ::-1] * 5).all()


def test_past_the_limit_of_depth_a_kernel_builds_unmerged(monkeypatch):
    monkeypatch.setattr(walk, "MAX_DEPTH", 10)
    with pytest.warns(MergeWarning, match="nest more than 10 deep"):
        assert "buf_shmem" not in source(chained_branches(20))


def test_a_chain_of_gathers_is_not_expanded():
    links = [
        f'j{i + 1} = T.bind(T.Cast("int32", A[0, (j{i} ^ j{i} >> 3) % 64]))' for i in range(10)
    ]
    lines = ["a: float32[512]", "j0 = T.bind(tx)", *links, "for i in range(8):"]
    lines += ["    a[tx * 8 + i] = A[j10 % 8, j10 % 7 * 8 + i]", "X[0, tx] = a[flip * 8]"]
    with pytest.warns(MergeWarning, match="an index expands to more than 500"):
        code = source(kernel("\n".join(lines)), config(coalesce_copies=True, direct_copies=True))
    assert len(re.findall(r"A_ptr\[", code)) < 100
