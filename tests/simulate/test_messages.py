"""What check tells an author: the element at fault, a stuck loop, and TVM's own failures."""

import itertools

import numpy as np
import pytest
import tvm

from tvm_smem_merge import CheckError, check, plan
from tvm_smem_merge.cli import main
from tvm_smem_merge.optimize import layout
from tvm_smem_merge.passes.failures import plain_reason
from tvm_smem_merge.simulate.naming import Relayout, Scene, Shape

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


def race_on(element):
    write, read = f"{element} = T.float32(1)", f"X[0, 0] = {element}"
    return f"{kit.under('if tx == 0:', write)}\n{kit.under('if tx == 64:', read)}"


def elements_named(func, config=ON, arguments=(A, A * 0)):
    with tvm.transform.PassContext(disabled_pass=["s_tir.ThreadSync"]):
        return {each.elements[0] for each in check(func, "sm_80", arguments, config).findings}


@pytest.mark.parametrize(
    "layout",
    [
        "T.TileLayout(T.S[(16, 32) : (1, 16)])",
        "T.TileLayout(T.S[(16, 32) : (36, 1)])",
        "T.ComposeLayout(2, 3, 3, T.TileLayout(T.S[(16, 32)]))",
    ],
)
def test_an_element_is_named_under_the_authors_layout(layout):
    tile = f'tile = T.alloc_buffer((16, 32), "float32", scope="shared", layout={layout})'
    assert elements_named(tirx_pipeline.kernel(f"{tile}\n{race_on('tile[5, 3]')}")) == {
        "tile[5, 3]"
    }


@pytest.mark.parametrize(
    "declaration",
    ['"float8_e4m3fn"', '"bfloat16"', '"float32", strides=(40, 1)'],
    ids=["fp8, which TVM widens", "bfloat16", "strides"],
)
def test_an_element_is_named_where_tvm_allocates_more(declaration):
    tile = f'tile = T.alloc_buffer((16, 32), {declaration}, scope="shared")'
    race = race_on("tile[5, 3]").replace("= tile[5, 3]", '= T.Cast("float32", tile[5, 3])')
    assert elements_named(tirx_pipeline.kernel(f"{tile}\n{race}")) == {"tile[5, 3]"}


def test_an_element_of_an_argument_is_named_under_its_layout():
    func = tvm.script.from_source("""
@T.prim_func
def main(X: T.Buffer((8, 128), "float32", layout=T.TileLayout(T.S[(8, 128) : (1, 8)]))):
    T.device_entry()
    bx = T.cta_id([1])
    tx = T.thread_id([128])
    X[5, 3] = T.Cast("float32", tx)
""")
    assert elements_named(func, arguments=[A]) == {"X[5, 3]"}


SCHEDULED = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((8, 128), "float32"), X: T.Buffer((8, 128), "float32")):
    for bx in T.thread_binding(1, thread="blockIdx.x"):
        for tx in T.thread_binding(128, thread="threadIdx.x"):
            for k in T.serial(4, annotations={pipeline}):
                with T.sblock("step"):
                    tile = T.sblock_alloc_buffer((8, {columns}), "float32", scope="shared")
                    for i in range(8):
                        with T.sblock("fill"):
                            T.sblock_attr({{"permuted_layout": {permuted}}})
                            if tx < {columns}:
                                tile[i, tx] = A[i, tx]
                    with T.sblock("use"):
                        T.sblock_attr({{"permuted_layout": {permuted}}})
                        if k == 1:
                            X[0, tx] = tile[5, 3]
"""


@pytest.mark.parametrize(("columns", "permuted"), [(64, 0), (64, 1), (32, 1)])
@pytest.mark.parametrize("stages", [None, [0, 1]])
def test_an_element_is_named_under_tvms_swizzle_and_in_any_stage(columns, permuted, stages):
    pipeline = {"software_pipeline_stage": stages, "software_pipeline_order": [0, 1]}
    text = SCHEDULED.format(columns=columns, permuted=permuted, pipeline=stages and pipeline)
    assert elements_named(tvm.script.from_source(text), {}) == {"tile[5, 3]"}


@pytest.mark.parametrize(
    ("moved", "offset", "expected"),
    [
        (layout.Transposed(4, 128, 128, 4), (5 * 4 + 2) * 4, "tile[2, 5]"),
        (layout.Narrowed(4, 2), (2 * 32 + 5) * 2, "tile[2, 5]"),
        (layout.Strips(2, 64), (2 * 16 + 5) * 4, "tile[2, 5] or tile[2, 21]"),
        (layout.Padding(4, 128), 1024, "tile"),
    ],
)
def test_an_element_is_named_under_our_layouts(moved, offset, expected):
    scene = Scene(
        {"tile": [Shape.dense((4, 32), 32)]}, layouts={"tile": Relayout(512, moved.inverse)}
    )
    scene.place("tile", 0, moved.size(512), 16 if isinstance(moved, layout.Narrowed) else 32)
    assert scene.element("tile", offset) == expected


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


def run_briefly(body, max_steps=1000):
    func = kit.kernel(body, threads=128)
    return check(func, "sm_80", [A, A * 0, 1 << 30], ON, max_steps=max_steps)


@pytest.mark.parametrize(
    ("header", "quoted"), [("while n > 0:", "while .*n"), ("for i in range(n):", "for up to n")]
)
def test_a_stuck_loop_is_named(header, quoted):
    body = f"{header}\n    for j in range(8):\n        X[j, tx] += A[j, tx]"
    with pytest.raises(CheckError, match=rf"seems stuck.*: {quoted}.*--inputs"):
        run_briefly(body)


@pytest.mark.parametrize(
    "element", ["A[k[0] // 128, k[0] % 128]", "A[0, k[0]] * T.float32(tx > 0)"]
)
def test_a_long_loop_that_reads_new_data_is_not_stopped(element):
    body = f"""
    k = T.alloc_buffer((1,), "int32", scope="local")
    k[0] = 0
    while k[0] < 100:
        if tx >= {int("tx" in element)}:
            X[0, tx] += {element}
        k[0] += 1
    """
    assert run_briefly(body).outputs[1][0, 1] == sum(range(100))


def test_a_long_loop_on_the_same_data_ends_with_more_steps(tmp_path, capsys):
    body = """
    k = T.alloc_buffer((1,), "int32", scope="local")
    k[0] = 0
    while k[0] < 100:
        X[0, tx] += 1
        k[0] += 1
    """
    with pytest.raises(CheckError, match=r"seems stuck.*max_steps"):
        run_briefly(body)
    assert (run_briefly(body, max_steps=4000).outputs[1][0] == 100).all()
    (path := tmp_path / "kernel.py").write_text(IMPORTS + kit.script(body))
    command = ["check", str(path), "--target", "sm_80", "--max-steps"]
    assert main([*command, "1000"]) == 2 and "--max-steps" in capsys.readouterr().err
    assert main([*command, "4000"]) == 0


IMPORTS = "from tvm.script import tirx as T\n"


def with_unbound_variable():
    """Return a function that TVM refuses only in one of its last passes."""
    func = kit.kernel("X[0, tx] = A[0, n]")
    return tvm.tirx.PrimFunc(func.params[:2], func.body, attrs=func.attrs)


@pytest.mark.parametrize("config", [ON, kit.config(optimize=True), {kit.FLAG: False}])
def test_the_pass_that_stops_is_named(config):
    func, words = with_unbound_variable(), "The pass MakePackedAPI stopped with: In Prim"
    with pytest.raises(CheckError, match=f"even with no merge. {words}"):
        check(func, "sm_80", [A[:, :64], A[:, :64]], config)
    with pytest.raises(tvm.error.InternalError, match=f"^{words}"):
        plan(func, "sm_80", config)
    with tvm.transform.PassContext(config=config), pytest.raises(Exception, match=f"^{words}"):
        tvm.compile(func, {"kind": "cuda", "arch": "sm_80"})


def test_a_pass_is_named_if_its_message_changes_from_run_to_run():
    runs = itertools.count()

    def run(mod, context):
        raise ValueError(f"nothing at {next(runs):#x}\nin run {next(runs)}")

    passes = tvm.transform.Sequential([tvm.transform.module_pass(run, 0, "Mine")])
    with tvm.transform.PassContext(config=ON), pytest.raises(ValueError, match="The pass Mine"):
        passes(tvm.IRModule())


def test_a_pass_that_an_instrument_skips_is_not_blamed():
    def failing(name):
        def run(mod, context):
            raise ValueError(f"{name} broke")

        return tvm.transform.module_pass(run, 0, name)

    @tvm.ir.instrument.pass_instrument
    class Skipping:
        def should_run(self, mod, info):
            return info.name != "First"

    passes = tvm.transform.Sequential([failing("First"), failing("Second")])
    context = tvm.transform.PassContext(config=ON, instruments=[Skipping()])
    with context, pytest.raises(ValueError, match=r"^Second broke"):
        passes(tvm.IRModule())


def test_an_error_is_left_alone_without_the_flag_or_if_it_is_ours():
    with pytest.raises(tvm.error.InternalError, match=r"^Check failed"):
        kit.source(with_unbound_variable(), {})
    misspelt = kit.kernel(kit.TWO_PHASES).with_attr(kit.OPTIONS, {"polcy": "smallest"})
    with pytest.raises(ValueError, match="polcy") as raised:
        kit.source(misspelt)
    assert "The pass" not in str(raised.value)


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
        ("Check failed: (a::b(x)) is false: No good: x\n", "No good: x"),
        ("Check failed: n == 0 (1 vs. 0) : Too many", "Too many"),
        ("Check failed: (p) is false: ", "an internal assertion that gives no reason, on (p)"),
        ("Unknown scope", "Unknown scope"),
    ],
)
def test_tvms_messages_lose_their_cpp(message, expected):
    assert plain_reason(message) == expected
