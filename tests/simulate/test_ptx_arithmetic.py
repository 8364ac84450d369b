"""PTX's arithmetic and warp instructions, on cases worked out from the manual's definitions."""

import re

import numpy as np
import pytest
import tvm
from tvm.backend.cuda.ptx.table import TABLE

from tvm_smem_merge import CheckError, check
from tvm_smem_merge.simulate.ptx.arithmetic.table import ARITHMETIC

from ..helpers.kit import under

TX = np.arange(64)
LANE, ALL = TX % 32, "T.uint32(0xFFFFFFFF)"
DTYPES = {"f": "float32", "d": "float64", "i": "int32", "l": "int64", "u": "uint32"}
DTYPES |= {"b": "uint8", "h": "uint16", "q": "uint64"}
NAN, INF = float("nan"), float("inf")


def run(body, dtype="uint32", inputs=()):
    """Run ``body`` in two warps. It gets the arrays ``a0``, ``a1``..., and is to set ``r[0]``."""
    arrays = "".join(f', a{i}: T.Buffer((1,), "{a.dtype}")' for i, a in enumerate(inputs))
    lines = [
        "T.device_entry()\nbx = T.cta_id([1])\ntx = T.thread_id([64])",
        f'r = T.alloc_buffer((2,), "{dtype}", scope="local")',
        'own: T.uint32 = T.Cast("uint32", tx)',
        body,
        "X[tx] = r[0]",
    ]
    header = f'@T.prim_func\ndef main(X: T.Buffer((64,), "{dtype}"){arrays}):'
    func = tvm.script.from_source(under(header, "\n".join(lines)))
    return check(func, "sm_100a", [np.zeros(64, dtype), *inputs])


# An instruction, a letter for the type of its result and of each source, the sources, the result.
CASES = [
    ("add.rn.f32", "fff", (1, 2**-24), 1),
    ("add.rp.f32", "fff", (1, 2**-100), 1 + 2**-23),
    ("sub.rz.f32", "fff", (1, 2**-100), 1 - 2**-24),
    ("sub.rm.f32", "fff", (1, 1), -0.0),
    ("add.sat.f32", "fff", (NAN, 1), 0),
    ("mul.ftz.f32", "fff", (-(2**-130), 2**10), -0.0),
    ("mul.rz.f32", "fff", (2.0**127, 4), np.finfo("f4").max),
    ("mul.f32", "fff", (2.0**127, 4), INF),
    ("fma.rn.f32", "ffff", (1 + 2**-12, 1 + 2**-12, 2**-100), 1 + 2**-11 + 2**-23),
    ("fma.rn.f32.bf16", "fhhf", (0x4000, 0x4040, 1), 7),
    ("add.f32x2", "qqq", (0x3F800000_40000000,) * 2, 0x40000000_40800000),
    ("mul.f16x2", "uuu", (0x4000_C200, 0x4000_3C00), 0x4400_C200),
    ("fma.rn.relu.bf16", "hhhh", (0x4000, 0xC000, 0x3F80), 0),
    ("div.rn.f64", "ddd", (1, 3), 1 / 3),
    ("rsqrt.approx.f32", "ff", (16,), 0.25),
    ("ex2.approx.ftz.f32", "ff", (-130,), 0),
    ("copysign.f32", "fff", (-1, 5), -5),
    ("max.f32", "fff", (NAN, -3), -3),
    ("max.NaN.f32", "fff", (NAN, -3), NAN),
    ("min.f32", "fff", (0.0, -0.0), -0.0),
    ("max.f32", "fff", (0.0, -0.0), 0),
    ("max.xorsign.abs.f32", "fff", (2, -3), -3),
    ("min.s64", "lll", (2**62 + 1, 2**62 + 2), 2**62 + 1),
    ("max.s16x2", "uuu", (0xFFFF_0002, 0x0001_8000), 0x0001_0002),
    ("testp.subnormal.f32", "uf", (2**-130,), 1),
    ("setp.ne.f32", "uff", (NAN, 1), 0),
    ("setp.neu.f32", "uff", (NAN, 1), 1),
    ("setp.lt.s32", "uii", (-1, 1), 1),
    ("setp.lo.u32", "uuu", (2**31, 1), 0),
    ("set.gt.u32.f32", "uff", (2, 1), 2**32 - 1),
    ("set.gt.f32.s32", "fii", (2, 1), 1),
    ("set.gt.u32.f16x2", "uuu", (0x4000_0000, 0x3C00_3C00), 0xFFFF_0000),
    ("slct.f32.s32", "fffi", (1, 2, -1), 2),
    ("add.sat.s32", "iii", (2**31 - 1, 1), 2**31 - 1),
    ("add.u16x2", "uuu", (0x0001_FFFF, 0x0001_0001), 0x0002_0000),
    ("mul.hi.u64", "qqq", (2**63, 6), 3),
    ("mul.hi.s32", "iii", (-1, 1), -1),
    ("mad.wide.s32", "liil", (-(2**31), 4, 1), 1 - 2**33),
    ("mul24.lo.s32", "iii", (0xFFFFFF, 2), -2),
    ("div.s32", "iii", (-7, 2), -3),
    ("rem.s32", "iii", (-7, 2), -1),
    ("sad.u32", "uuuu", (3, 10, 1), 8),
    ("dp4a.s32.u32", "iiui", (0x01FF, 0x02FF, 3), -250),
    ("dp2a.hi.u32.u32", "uuuu", (0x0002_0003, 0x0405_0000, 1), 24),
    ("shl.b32", "uuu", (1, 32), 0),
    ("shr.s32", "iiu", (-8, 40), -1),
    ("shr.b32", "iiu", (-8, 28), 15),
    ("shf.l.wrap.b32", "uuuu", (0xF000_0000, 1, 36), 0x1F),
    ("shf.r.clamp.b32", "uuuu", (5, 9, 40), 9),
    ("xor.b32", "fff", (1.5, -0.0), -1.5),
    ("clz.b64", "uq", (1,), 63),
    ("brev.b32", "uu", (6,), 0x6000_0000),
    ("bfind.s32", "ui", (-5,), 2),
    ("bfind.shiftamt.u32", "uu", (0,), 2**32 - 1),
    ("fns.b32", "uuui", (0xAAAAAAAA, 3, -2), 1),
    ("bfe.s32", "iiuu", (0xF0, 4, 4), -1),
    ("bfe.u32", "uuuu", (0xF000_0000, 28, 8), 15),
    ("bfi.b32", "uuuuu", (0x12, 0xFFFF, 4, 4), 0xFF2F),
    ("szext.wrap.s32", "iiu", (0x80, 40), -128),
    ("bmsk.clamp.b32", "uuu", (28, 40), 0xF000_0000),
    ("prmt.b32", "uuuu", (0x3322_8100, 0x7766_5544, 0x7091), 0x7700_FF81),
    ("prmt.b32.b4e", "uuuu", (0x3322_1100, 0x7766_5544, 1), 0x6677_0011),
    ("mov.b32", "uhh", (1, 2), 0x0002_0001),
    ("cvt.rni.s32.f32", "if", (2.5,), 2),
    ("cvt.rzi.u8.f32", "bf", (300,), 255),
    ("cvt.rmi.s64.f32", "lf", (1e30,), 2**63 - 1),
    ("cvt.rzi.s32.f32", "if", (NAN,), 0),
    ("cvt.rzi.s32.f64", "id", (NAN,), -(2**31)),
    ("cvt.rpi.f32.f32", "ff", (1.25,), 2),
    ("cvt.sat.u16.s32", "hi", (-4,), 0),
    ("cvt.s64.s32", "li", (-4,), -4),
    ("cvt.rz.f32.s32", "fi", (2**24 + 3,), 2**24 + 2),
    ("cvt.ftz.f32.f16", "fh", (1,), 2**-24),
    ("cvt.rn.bf16x2.f32", "uff", (1, -2), 0x3F80_C000),
    ("cvt.rn.satfinite.f16.f32", "hf", (INF,), 0x7BFF),
    ("cvt.rna.tf32.f32", "uf", (1 + 2**-11,), 0x3F80_2000),
    ("cvt.rn.satfinite.e4m3x2.f32", "hff", (1000, -1), 0x7E_B8),
    ("cvt.rn.f16x2.e4m3x2", "uh", (0x7E_B8,), 0x5F00_BC00),
    ("cvt.rn.satfinite.e2m1x2.f32", "bff", (NAN, -2.5), 0x7C),
    ("cvt.rn.f16x2.e2m1x2", "ub", (0x7C,), 0x4600_C000),
    ("cvt.rp.satfinite.ue8m0x2.f32", "hff", (3, 0), 0x81_00),
    ("cvt.rn.bf16x2.ue8m0x2", "uh", (0x81_7F,), 0x4080_3F80),
    ("cvt.rs.f16x2.f32", "uffu", (1 + 2**-11, 1 + 2**-11, 0x1000_0FFF), 0x3C01_3C00),
    ("cvt_pack.sat.s8.s32.b32", "uiiu", (200, -200, 0xABCD), 0xABCD_7F80),
]


@pytest.mark.parametrize(("name", "types", "sources", "expected"), CASES)
def test_arithmetic(name, types, sources, expected):
    dtype, *dtypes = (DTYPES[letter] for letter in types)
    inputs = [np.array([source], kind) for source, kind in zip(sources, dtypes, strict=True)]
    operands = ", ".join(f"a{i}[0]" for i in range(len(inputs)))
    result = run(f'T.ptx["{name}"](r[0], {operands})', dtype, inputs)
    assert not result.findings
    assert repr(result.outputs[0][0]) == repr(np.dtype(dtype).type(expected))


def test_every_row_of_the_table_names_an_instruction():
    assert all(any(re.fullmatch(pattern, name) for name in TABLE) for pattern in ARITHMETIC)


def shuffle(mode, by, bounds=31, mask=ALL):
    return f"T.ptx.shfl_sync.{mode}.b32(r[0], own, T.uint32({by}), T.uint32({bounds}), {mask})"


HALF = "T.uint32(0xFFFF) << (own & T.uint32(16))"
BY_THREAD = {
    shuffle("bfly", 1): TX ^ 1,
    shuffle("up", 2, 0): np.where(LANE < 2, TX, TX - 2),
    shuffle("down", 2): np.where(LANE > 29, TX, TX + 2),
    shuffle("idx", 3, 24 << 8 | 31): TX // 8 * 8 + 3,
    shuffle("up", 1, 24 << 8): np.where(TX % 8, TX - 1, TX),
    f"T.ptx.vote_sync.ballot.b32(r[0], tx % 32 < 3, {ALL})": 7,
    f"T.ptx.vote_sync.any.pred(r[0], tx == 40, {ALL})": TX >= 32,
    f"T.ptx.vote_sync.all.pred(r[0], tx < 48, {HALF})": TX < 48,
    f"T.ptx.vote_sync.uni.pred(r[0], tx < 8, {ALL})": TX >= 32,
    f"T.ptx.redux_sync.add.u32(r[0], own, {HALF})": TX // 16 * 256 + 120,
    f"T.ptx.match.any.sync.b32(r[0], own // T.uint32(4), {ALL})": 15 << LANE // 4 * 4,
    f"T.ptx.elect_sync(r[1], r[0], {ALL})": LANE == 0,
    "r[0] = T.uint32(0)\nif tx < 3:\n    T.ptx.activemask.b32(r[0])": (TX < 3) * 7,
    "T.ptx.bar.red.popc.u32(r[0], T.uint32(1), tx % 3 == 0)": 22,
    "r[0] = T.Cast('uint32', T.cuda.syncthreads_or(T.Cast('int32', tx == 63)))": 1,
    f"r[0] = T.cuda.ballot_sync({ALL}, T.Cast('int32', tx % 32 == 4))": 16,
    f"r[0] = T.cuda.reduce_min_sync_u32({ALL}, own)": TX - LANE,
    "r[0] = T.Cast('uint32', T.cuda.ffs_u32(own))": [(n & -n).bit_length() for n in range(64)],
    "r[0] = T.cuda.float22bfloat162_rn(T.float32(1), T.float32(-2))": 0xC000_3F80,
    "T.ptx.lop3.b32(r[0], own, T.uint32(12), T.uint32(1), 0xEA)": TX & 12 | 1,
    "T.ptx.mov.b64(T.ptx.SINK, r[0], T.uint64(7 << 32))": 7,
    "T.ptx.setp.lt.u32(r[1], r[0], own, T.uint32(9))": TX >= 9,
    "T.ptx.selp.b32(r[0], own, r[1], tx >= 0)": TX,
    "r[0] = T.uint32(9)\nT.ptx.mov.b32(r[0], own, pred=tx < 2, preserve_dst=True)": np.where(
        TX < 2, TX, 9
    ),
}


@pytest.mark.parametrize("body", BY_THREAD)
def test_each_threads_result(body):
    result = run(body)
    assert not result.findings and (result.outputs[0] == BY_THREAD[body]).all()


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("T.ptx.add.u32(r[0], r[1], own)", "undefined"),
        ("T.ptx.selp.b32(r[0], own, r[1], tx > 0)", "undefined"),
        (shuffle("bfly", 16, mask=HALF), "undefined"),
        (f"r[0] = own\nif tx < 16:\n    {shuffle('down', 1)}", "undefined"),
        (shuffle("bfly", 0, mask="T.uint32(1)"), "invalid-operand"),
    ],
)
def test_undefined_results(body, kind):
    assert [finding.kind for finding in run(body).findings] == [kind]


PAIRS = """f = T.alloc_buffer((2,), "float32", scope="local")
pair: T.uint64
word: T.uint32
T.ptx.mul.f32x2(pair, T.cuda.make_float2(T.float32(2), f[1]), T.uint64(0x40000000_40000000))
T.ptx.mov.b64(f[0], f[1], pair)
T.ptx.cvt.rn.bf16x2.f32(word, f[1], f[0])
"""


@pytest.mark.parametrize(
    ("defined", "undefined"),
    [
        (
            "T.cuda.float_as_uint(T.cuda.float2_x(pair))",
            "T.cuda.float_as_uint(T.cuda.float2_y(pair))",
        ),
        ('T.Cast("uint32", pair)', 'T.Cast("uint32", pair >> T.uint64(8))'),
        ("word << T.uint32(16)", "word << T.uint32(8)"),
        ("(word & T.uint32(0xFFFF)) * T.uint32(65536)", "word & T.uint32(0x1FFFF)"),
    ],
)
def test_half_of_a_pair_may_be_undefined_if_it_is_not_used(defined, undefined):
    result = run(f"{PAIRS}r[0] = {defined}")
    assert not result.findings and (result.outputs[0].view("float32") == 4).all()
    assert [each.kind for each in run(f"{PAIRS}r[0] = {undefined}").findings] == ["undefined"]


def test_a_shuffle_from_an_absent_lane_is_harmless_if_its_result_is_not_used():
    lines = shuffle("down", 1, mask="T.uint32(0xFFFF)"), "if tx == 15:\n    r[0] = own"
    result = run("r[0] = own\n" + under("if tx < 16:", "\n".join(lines)))
    assert not result.findings and (result.outputs[0] == TX + (TX < 15)).all()


def test_a_global_address_may_pass_through_an_integer():
    inputs = [np.array([3], "uint32"), np.array([5], "uint32")]
    body = """place: T.uint64 = T.reinterpret("uint64", a0.ptr_to([0]))
other: T.uint64
T.ptx.cvta.to.global_.u64(other, a1.ptr_to([0]))
T.ptx.ld.global_.u32(r[0], place)
T.ptx.ld.global_.u32(r[1], other)
r[0] = r[0] * T.uint32(10) + r[1]"""
    assert (run(body, inputs=inputs).outputs[0] == 35).all()


def test_a_modifier_that_is_not_modelled_is_refused():
    with pytest.raises(CheckError, match=r"does not model T\.ptx\.fma_half with \.oob"):
        run('T.ptx["fma.rn.oob.f16x2"](r[0], own, own, own)')
