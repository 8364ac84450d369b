"""Shuffles, matrix products and modifiers behave as the PTX manual and CUDA's guide say."""

import numpy as np
import pytest
from tvm.backend.cuda.ptx import table as tvm_table

from tvm_smem_merge import CheckError, check
from tvm_smem_merge.simulate.ptx.modifiers import require_modelled
from tvm_smem_merge.simulate.ptx.table import INSTRUCTIONS

from ..helpers import kit
from ..helpers.kit import ON, under
from ..helpers.tirx_pipeline import kernel

A = np.arange(1024, dtype="float32").reshape(8, 128)
TX, FULL = np.arange(128), "T.uint32(0xFFFFFFFF)"
REGISTERS = """
r = T.alloc_buffer((4,), "uint32", scope="local")
d = T.alloc_buffer((4,), "float32", scope="local")
w = T.alloc_buffer((1,), "float64", scope="local")
t = T.alloc_buffer((256,), "uint32", scope="shared")
bar = T.alloc_buffer((1,), "uint64", scope="shared")
"""


def run(*lines):
    return check(kernel(REGISTERS + "\n".join(lines)), "sm_90a", [A, A * 0], ON)


def by_the_guide(mode, by, width):
    """Return the thread that each one reads, as CUDA's guide describes its shuffles."""
    first, other = TX - TX % width, TX ^ by
    return {
        "": first + by % width,
        "_up": np.where(TX - by >= first, TX - by, TX),
        "_down": np.where(TX + by < first + width, TX + by, TX),
        "_xor": np.where(other < first + width, other, TX),
    }[mode]


@pytest.mark.parametrize("name", ["tvm_warp_shuffle{}", "cuda.__shfl{}_sync"])
@pytest.mark.parametrize("mode", ["", "_up", "_down", "_xor"])
def test_a_shuffle_reads_the_lane_that_the_guide_says(name, mode):
    cases = [(by, width) for by in (1, 4, 5, 19) for width in (4, 32)]
    last = ", 32" if name.startswith("tvm") else ""
    result = run(*(
        f"X[{row}, tx] = T.{name.format(mode)}({FULL}, A[0, tx], {by}, {width}{last})"
        for row, (by, width) in enumerate(cases)
    ))  # fmt: skip
    assert not result.findings
    assert (result.outputs[1] == [by_the_guide(mode, *case) for case in cases]).all()


@pytest.mark.parametrize(
    ("threads", "mask", "lane", "width", "kind"),
    [
        (16, 0xFFFF, 3, 32, ""),
        (32, 0xFFFF, 3, 32, "invalid-operand"),
        (16, 0xFFFF, 20, 32, "undefined"),
        (16, 0xFFFFFFFF, 20, 32, "undefined"),
        (32, 0xFFFFFFFF, 0, 12, "invalid-operand"),
    ],
)
@pytest.mark.parametrize("value", ["A[0, tx]", "T.float32(1)"])
def test_a_shuffle_is_held_to_its_mask(threads, mask, lane, width, kind, value):
    shuffle = f"X[0, tx] = T.tvm_warp_shuffle(T.uint32({mask}), {value}, {lane}, {width}, 32)"
    findings = run(under(f"if tx < {threads}:", shuffle)).findings
    assert {finding.kind for finding in findings} == set(kind.split())


def test_a_wave_of_64_lanes_ignores_the_mask():
    func = kit.kernel("X[0, tx] = T.tvm_warp_shuffle_down(T.uint32(0), A[0, tx], 32, 64, 64)")
    result = check(func, "gfx942", [A[:, :64], A[:, :64] * 0, 0], ON)
    assert not result.findings and (result.outputs[1][0] == TX[:64] % 32 + 32).all()


def test_a_warps_reduction_needs_all_its_lanes():
    reduction = 'X[0, tx] = T.cuda.warp_reduce(A[0, tx], "sum", 32)'
    assert not run(under("if tx < 32:", reduction)).findings
    assert [f.kind for f in run(under("if tx < 20:", reduction)).findings] == ["undefined"]


@pytest.mark.parametrize(
    ("row", "stride", "words"),
    [("tx // 32", 16, ""), ("tx // 16", 16, "same address"), ("tx // 32", 8, "leading dimension")],
)
def test_a_warp_stores_a_fragment_at_one_address_in_whole_rows(row, stride, words):
    place = f'X.access_ptr("w", offset={row} * 256)'
    func = kit.kernel(f"""
        f = T.alloc_buffer((256,), "float32", scope="wmma.accumulator")
        T.tvm_fill_fragment(f.data, 16, 16, 16, 0, T.float32(1))
        T.tvm_store_matrix_sync(f.data, 16, 16, 16, 0, {place}, {stride}, "row_major")
    """)
    findings = check(func, "sm_80", [A[:, :64], A[:, :64], 0]).findings
    assert words in findings[0].reason if words else not findings


def listed(name):
    return ", ".join(f"{name}[{i}]" for i in range(4))


WGMMA = """
t[tx] = T.uint32(0x01010101)
t[tx + 128] = T.uint32(0x01010101)
T.ptx.fence.proxy.async_.shared__cta()
T.cuda.cta_sync()
desc: T.uint64
T.cuda.wgmma.encode_matrix_descriptor(T.address_of(desc), t.data, 8, 0, 0)
T.ptx.wgmma.fence.sync.aligned()
T.ptx["wgmma.mma_async.sync.aligned.m64n8k32{}.s32.s8.s8"](c[0], c[1], c[2], c[3], desc, desc, True)
T.ptx.wgmma.commit_group.sync.aligned()
T.ptx.wgmma.wait_group.sync.aligned(0)
"""
MMA = 'T.ptx["mma.sync.aligned.m16n8k32.row.col{}.s32.s8.s8.s32"]'
MMA += f"({listed('c')}, {listed('r')}, r[0], r[1], {listed('c')})"
LEGACY = """
b = T.alloc_buffer((16,), "int8", scope="local")
for i in range(16):
    b[i] = T.int8(1)
T.ptx_legacy.mma(
    "m16n8k32", "row", "col", "int8", "int8", "int32", b.data, 0, b.data, 0, c.data, 0, {}
)
"""


@pytest.mark.parametrize(
    ("product", "choices"),
    [(MMA, ("", ".satfinite")), (WGMMA, ("", ".satfinite")), (LEGACY, (False, True))],
    ids=["mma", "wgmma", "legacy"],
)
def test_an_integer_product_wraps_unless_it_saturates(product, choices):
    head = 'c = T.alloc_buffer((4,), "uint32", scope="local")\n' + under(
        "for i in range(4):", "c[i] = T.uint32(0x7FFFFFFF)\nr[i] = T.uint32(0x01010101)"
    )
    for choice, expected in zip(choices, (2**31 + 31, 2**31 - 1), strict=True):
        result = run(head, product.format(choice), 'X[0, tx] = T.reinterpret("float32", c[0])')
        assert not result.findings and (result.outputs[1][0].view("uint32") == expected).all()


def test_mma_ignores_the_low_bits_of_tf32():
    head = under("for i in range(4):", "d[i] = T.float32(0)\nr[i] = T.uint32(0x3F801FFF)")
    name = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
    product = f'T.ptx["{name}"]({listed("d")}, {listed("r")}, r[0], r[1], {listed("d")})'
    assert (run(head, product, "X[0, tx] = d[0]").outputs[1][0] == 8).all()


@pytest.mark.parametrize(
    ("name", "operands", "modifier"),
    [
        ("add.rz.f64", "w[0], w[0], w[0]", "rz"),
        ("cvt.rp.f32.u64", "d[0], T.uint64(3)", "rp"),
        ("mbarrier.init.layout::v1.shared.b64", "bar.data, T.uint32(1)", "layout::v1"),
        (
            "mbarrier.test_wait.parity.phase_type::conditional.shared.b64",
            "r[0], bar.data, T.uint32(0)",
            "phase_type::conditional",
        ),
        (
            "cp.reduce.async.bulk.global.shared::cta.bulk_group.inc.u32",
            "X.data, t.data, T.uint32(16)",
            "inc",
        ),
        (
            "cp.async.bulk.relaxed.gpu.global.shared::cta.bulk_group.b128",
            "X.data, t.data, T.uint32(16)",
            "relaxed",
        ),
    ],
)
def test_a_modifier_that_is_not_modelled_is_refused_by_name(name, operands, modifier):
    with pytest.raises(CheckError, match=rf"does not model T.ptx.\w+ with \.{modifier}$"):
        run(f'T.ptx["{name}"]({operands})')


def test_every_modifier_in_tvms_table_has_been_judged():
    """A slot that a newer TVM adds is refused, and then shows up here."""
    refused = set()
    for name in INSTRUCTIONS:
        for slot in tvm_table.TABLE[name].slots:
            for choice in slot.choices:
                try:
                    require_modelled(name, {slot.name: choice})
                except CheckError:
                    refused.add(choice)
    assert refused == {
        *("oob", "scaled::n2::ue8m0", "layout::v1", "phase_type::conditional"),
        *("relaxed", "inc", "dec", "ignore_oob", "cp_mask", "tile::gather4", "tile::scatter4"),
        *("multicast::cluster", "cta_group::2", "and", "xor", "popc"),
    }
