"""For the refusals that other tests do not need, a kernel in which nothing else stops the change.

Each kernel must be right, and the change, which is known by a phrase in the report, not be made.
"""

from typing import NamedTuple

import pytest

from tvm_smem_merge import MergeWarning, plan
from tvm_smem_merge.optimize import search
from tvm_smem_merge.optimize.copies import planner
from tvm_smem_merge.passes.lowering import lower
from tvm_smem_merge.passes.module import collecting

from ..helpers import breakages
from ..helpers.kit import assert_is_as_stock, config, kernel, tirx_kernel, under

FORCED = {"optimize": True, "direct_copies": True, "pipeline_stages": 2}
DIRECT, COALESCED = {"direct_copies": True}, {"coalesce_copies": True}
OWN = "tx // 8, tx % 8 * 8"
ROW = 'row = T.alloc_local((1,), "int32")\nrow[0] = 0'
SYMBOLIC = """d: float32[n * 64] dyn
for j in range(n):
    d[j * 64 + tx] = 1.0
X[7, tx] = d[flip]"""
SHUFFLED = "T.tvm_warp_shuffle(T.uint32(0xFFFFFFFF), {}, 3, 32, 32)"


class Case(NamedTuple):
    body: str
    phrase: str
    options: dict
    dtype: str = "float32"
    target: str = "sm_80"
    is_tirx: bool = False


def lines(*parts):
    return "\n".join(parts)


def loop(header, *body):
    return under(f"for {header}:", lines(*body))


def wrapped(value):
    return f'T.Cast("int32", T.Cast("uint8", {value}))'


def view(name, buffer, first, dtype="float32"):
    data = f"T.address_of({buffer}[{first}])" if first else f"{buffer}.data"
    return f'{name} = T.decl_buffer((64,), "{dtype}", data={data}, scope="shared")'


def copied(*statements, phrase, options, dtype="float32", **how):
    """Return a case in which some statements overwrite a part of ``a``, which is then read."""
    clear = loop("i in range(8)", f"a[i * 64 + tx] = T.{dtype}(5)")
    read = loop("i in range(8)", "X[i, tx] = X[i, tx] + a[i * 64 + flip]")
    body = lines(f"a: {dtype}[512]", ROW, clear, "sync()", *statements, "sync()", read)
    return Case(body, phrase, options, dtype, **how)


def direct(*statements, options=DIRECT, **how):
    return copied(*statements, phrase="filled by", options=options, **how)


def remapped(*statements, **how):
    return copied(*statements, phrase="remapped", options=COALESCED, **how)


def strided(more="", *others):
    return loop("i in range(8)", f"a[tx * 8 + i] = A[{OWN} + i]{more}", *others)


def pipelined(*body, before="", trips="n"):
    text = lines("a: float32[128]", before, loop(f"k in range({trips})", *body))
    return Case(text, "prefetched through", {"pipeline_stages": 2})


def batched(other="", before=""):
    body = [
        under("if tx < 32:", "a[tx] = A[tx // 4, k * 4 + tx % 4]"),
        "total[0] = total[0] * 2.0 + a[flip % 32]",
        other,
    ]
    total = 'total = T.alloc_local((1,), "float32")\ntotal[0] = 0.0'
    text = lines(
        "a: float32[32]", before, total, loop("k in range(8)", *body), "X[0, tx] = total[0]"
    )
    return Case(text, "iterations at a time", FORCED)


def staged(value, before="", dtype="int32"):
    fill = loop("i in range(4)", "e = T.meta_var(i * 64 + tx)", f"a[e] = {value}")
    body = loop("k in range(4)", fill, "X[k, tx] = a[flip * 4] + a[flip * 4 + 3]")
    return Case(lines(f"a: {dtype}[256]", before, body), "prefetched into", FORCED, dtype)


def transposed(*uses, dtype="float16"):
    fill = loop("i in range(16)", "a[tx * 16 + i] = A[i % 8, tx]")
    body = lines(f"a: {dtype}[1024]", fill, "sync()", *uses, "sync()", "X[0, tx] = a[flip * 16]")
    return Case(body, "transposed", DIRECT, dtype)


def fragment(scope, action="load", dtype="float16"):
    return lines(
        f'tile = T.alloc_buffer((16, 16), "{dtype}", scope="wmma.{scope}")',
        "T.tvm_fill_fragment(tile.data, 16, 16, 16, 0, T.float32(0))" * (action == "store"),
        'start = T.meta_var(a.access_ptr("rw", offset=tx // 32 * 256))',
        f'T.tvm_{action}_matrix_sync(tile.data, 16, 16, 16, 0, start, 16, "row_major")',
    )


def unpadded(use):
    fill = loop("i in range(8)", "a[(i * 4 + tx // 16) * 20 + tx % 16] = A[i, tx]")
    return Case(lines("a: float32[640]", fill, "sync()", use), "packed", DIRECT, target="gfx942")


def sunk(*fills):
    uses = "sync()", "X[0, tx] = k[flip]", "X[1, tx] = v[flip]"
    body = lines("k: float32[64]", "v: float32[64]", "k[tx] = A[0, tx]", *fills, *uses)
    return Case(body, "first use", {"fit": True, "limit_bytes": 256}, is_tirx=True)


USE = "X[k, tx] = a[flip]"
WORD = "A[k + e // 128, e % 128 // 2]"
CASES = {
    "a copy in a while loop [needs copy-in-while]": copied(
        loop("i in range(2)", under("while row[0] < n:", "a[tx] = A[i, tx]\nrow[0] = row[0] + 2")),
        phrase="remapped",
        options=DIRECT,
    ),
    "halves at an index that wraps [needs copy-inexact-index]": direct(
        loop("v in range(2)", f"a[tx * 2 + v] = A[tx // 32, {wrapped('tx % 32 * 2 + v + 256')}]"),
        dtype="float16",
    ),
    "a copy beside the author's [needs copy-beside-async]": direct(
        'T.s_tir.cp_async_raw("float32", a.data, 256 + tx * 4, A.data, tx * 4, 16)',
        "T.ptx.cp.async_.commit_group()",
        "T.ptx.cp.async_.wait_group(0)",
        "b: float32[64]\nb[tx] = X[7, tx] * 0.0\nc: float32[64]",
        'flat = T.decl_buffer((512,), "float32", data=A.data)\nc[tx] = flat[tx]',
        "X[0, tx] = b[flip] + c[flip]",
    ),
    "a copy that would be narrower [reaches copy-costs-more]": direct(
        "zeros = T.meta_var(T.Broadcast(T.float32(0), 4))",
        "four = T.meta_var(A[tx // 8, T.ramp(tx % 8 * 4 + 1, 1, 4)])",
        "a[T.ramp(tx * 4, 1, 4)] = T.if_then_else(n > 0, four, zeros)",
        options={"optimize": True},
    ),
    "rows that may be the same [needs unknown-elements]": direct(
        'one = T.bind(T.Cast("int32", T.min(A[0, 0], 1.0)))',
        loop("i in range(2)", "a[(i + (1 - i) * one) * 64 + tx] = A[i, tx]"),
    )._replace(phrase="remapped"),
    "a row that an instruction advances [needs local-escapes]": pipelined(
        "a[tx] = A[row[0], tx]", USE, 'T.ptx["mov.b32"](row[0], k + 2)', before=ROW
    ),
    "a local that an instruction overwrites [needs local-other-uses]": direct(
        'held = T.alloc_local((2,), "float32")\nheld[0] = A[0, tx]',
        'T.ptx["mov.b32"](held[0], T.float32(2))',
        "a[tx] = held[0]",
    ),
    "a local that prefetches [needs local-prefetches]": direct(
        'held = T.alloc_local((2,), "float32")\nheld[0] = A[0, tx]',
        "X[0, tx] = a[64 + flip]\na[tx] = held[0]",
    ),
    "a value from a shuffle [needs impure-call]": remapped(
        f"mine = T.bind({SHUFFLED.format('tx')})", strided(' + T.Cast("float32", mine)')
    ),
    "a value that an atomic then changes [needs shared-written]": remapped(
        "b: float32[64]\nb[tx] = X[0, tx]\nsync()\nmine = T.bind(b[tx])",
        "T.cuda.atomic_add(T.address_of(b[tx]), 1.0)",
        strided(" + mine"),
    ),
    "a value that is narrowed [needs narrowed-variable]": remapped(
        'small = T.bind(T.Cast("int8", A[0, tx]) * T.int8(3))',
        strided(' + T.Cast("float32", small)'),
    ),
    "a value from a pointer [reaches unknown-variable]": remapped(
        "p = T.bind(T.address_of(X[0, tx]))",
        "a[tx] = T.if_then_else(T.isnullptr(p), 0.0, A[tx % 8, tx // 8])",
    ),
    "a thread index that wraps [needs remap-inexact-index]": remapped(
        strided(f' + T.Cast("float32", {wrapped("tx * 100")})')
    ),
    "own elements read through a view [needs copy-beside-unknown-access]": remapped(
        view("later", "a", 8),
        strided("", under("if tx > 0 and tx < 9:", "X[i, tx] = later[tx * 8 + i - 8]")),
        is_tirx=True,
    ),
    "three lanes apart [needs copy-packed-elements]": remapped(
        loop(
            "i in range(2)",
            "a[T.ramp(tx * 8 + i * 4, 1, 3)] = A[tx // 8, T.ramp(tx % 8 * 8 + i * 4, 1, 3)]",
        )
    ),
    "a buffer that the author copies into [reaches remap-async-buffer]": Case(
        lines(
            "a: float32[512]",
            loop(
                "i in range(2)",
                "e = T.meta_var(tx * 8 + i * 4)",
                'T.s_tir.cp_async_raw("float32", a.data, e, A.data, e, 16)',
            ),
            "T.ptx.cp.async_.commit_group()\nsync()\nT.ptx.cp.async_.wait_group(0)",
            loop("i in range(8)", f"X[{OWN} + i] = a[tx * 8 + i]"),
        ),
        "remapped",
        COALESCED,
        is_tirx=True,
    ),
    "conflicts that no layout cures [needs remap-conflicts]": remapped(
        loop("i in range(8)", f"a[i * 64 + tx] = A[{OWN} + i]"),
        "sync()\nX[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp(tx * 4 + n, 1, 4)]",
    ),
    "narrow lanes that wrap [reaches vector-narrow-integers]": copied(
        "four = T.meta_var(A[tx % 8, T.ramp(tx // 8 * 8, 2, 4)])",
        "total = T.meta_var(four + T.Broadcast(T.int8(100), 4))",
        "a[T.ramp(tx * 4, 1, 4)] = total >> T.Broadcast(T.int8(1), 4)",
        phrase="filled by",
        options=COALESCED,
        dtype="int8",
    ),
    "padding beside a symbolic size [needs layout-limit]": Case(
        lines(
            SYMBOLIC,
            "a: float32[512]",
            loop("i in range(8)", "a[i * 64 + tx] = A[i, tx]"),
            "X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp(tx % 4 * 64 + tx // 4, 64, 4)]",
        ),
        "padded",
        {"avoid_bank_conflicts": True},
    ),
    "one iteration at most [needs pipeline-one-iteration]": pipelined(
        "a[tx] = A[k, tx]", USE, trips="T.min(n, 1)"
    ),
    "a row that wraps [needs pipeline-inexact-index]": pipelined(
        f"a[tx] = A[{wrapped('k * 100 + 100')} % 8, tx]", USE
    ),
    "a row from a shuffle [needs impure-call]": pipelined(
        f"r = T.bind({SHUFFLED.format('k')})", "a[tx] = A[r, tx]", USE
    ),
    "a fill that also counts [reaches pipeline-other-work]": pipelined(
        loop("i in range(2)", "a[i * 64 + tx] = A[row[0], tx]", "row[0] = row[0] + 1"),
        USE,
        before=ROW,
    ),
    "stages beside a symbolic size [needs pipeline-limit]": pipelined(
        "a[tx] = A[k, tx]", USE, before=SYMBOLIC
    ),
    "a fill of a buffer with a view [reaches pipeline-unknown-access]": pipelined(
        loop(
            "i in range(2)",
            "a[i * 64 + tx] = A[k + i, tx]",
            "b[i * 64 + tx] = A[k, tx] * 2.0",
            "upper[64 + tx] = 1.0",
        ),
        "sync()\nX[k, tx] = a[flip] + b[flip] + upper[flip]\nsync()",
        before=lines("b: float32[192]\nb[tx] = 0.0", view("upper", "b", 64)),
    )._replace(is_tirx=True),
    "a counter that wraps [needs batch-inexact-index]": batched(
        f'total[0] = total[0] + T.Cast("float32", {wrapped("k * 100")})'
    ),
    "a barrier of the warp [needs barrier-orders-call]": batched('T.tvm_storage_sync("warp")'),
    "an exchange through a view [needs barrier-orders-memory]": batched(
        "upper[tx] = total[0]\nsync()\ntotal[0] = upper[flip]\nsync()",
        before=lines(
            "b: float32[128]\nb[tx] = 0.0\nb[64 + tx] = 0.0\nX[7, tx] = b[flip * 2]\nsync()",
            view("upper", "b", 64),
        ),
    ),
    "a batch beside a symbolic size [needs batch-limit]": batched(before=SYMBOLIC),
    "a load for a condition alone [reaches operand-not-data]": staged(
        f"T.if_then_else({WORD} > 50, 1, 0)"
    ),
    "a vector as an operand [reaches operand-type]": staged(
        'T.reinterpret("int32", halves[T.ramp(k * 128 + e // 2 * 2, 1, 2)])',
        before='halves = T.decl_buffer((1024,), "int16", data=A.data)',
    ),
    "operands that lie apart [needs operand-short-rows]": staged(
        "A[k + e // 128, e % 128 // 4 * 2] * T.float16(2)", dtype="float16"
    ),
    "a view of another type [needs transpose-element-types]": transposed(
        view("words", "a", 0, "int32"), 'X[1, tx] = T.Cast("float16", words[tx % 8 * 8] % 100)'
    ),
    "a view that starts inside [needs rows-unknown-access]": transposed(
        view("upper", "a", 64, "float16"), "X[1, tx] = upper[flip]"
    ),
    "a read across rows [needs rows-crossed]": transposed(
        "X[1, tx] = a[tx % 32 * 16 + 18 - tx // 32 * 10]"
    ),
    "a fragment that is stored [needs transpose-fragment]": transposed(
        fragment("accumulator", "store")
    ),
    "an accumulator that is loaded [needs transpose-fragment-uses]": transposed(
        fragment("accumulator")
    ),
    "a fragment of bytes [reaches transpose-fragment-width]": transposed(
        fragment("matrix_a", dtype="int8"),
        'right = T.alloc_buffer((16, 16), "int8", scope="wmma.matrix_b")',
        'sums = T.alloc_buffer((16, 16), "int32", scope="wmma.accumulator")',
        'T.tvm_load_matrix_sync(right.data, 16, 16, 16, 0, start, 16, "col_major")',
        "T.tvm_fill_fragment(sums.data, 16, 16, 16, 0, 0)",
        "T.tvm_mma_sync(sums.data, 0, tile.data, 0, right.data, 0, sums.data, 0)",
        dtype="int8",
    ),
    "an instruction [needs transpose-instruction]": transposed(
        'two = T.alloc_local((1,), "uint32")',
        'T.ptx["ld.shared.b32"](two[0], T.address_of(a[tx * 16]))',
        'X[1, tx] = T.Cast("float16", two[0] >> T.uint32(24))',
    ),
    "a transposition that loses a copy [reaches demand-lost]": Case(
        lines(
            "a: float16[512]",
            loop("i in range(8)", "a[tx * 8 + i] = A[i, tx] * T.float16(2)"),
            "X[0, tx] = a[flip * 8]",
            loop("i in range(8)", f"a[tx * 8 + i] = A[{OWN} + i]"),
            "X[1, tx] = a[flip * 8 + 1]",
        ),
        "transposed",
        FORCED,
        "float16",
    ),
    "a vector off its alignment [needs rows-alignment]": unpadded(
        "X[tx // 32, T.ramp(tx % 32 * 2, 1, 2)] = a[T.ramp(tx % 32 * 20 + 1, 1, 2)]"
    ),
    "a fill in a scope of its own [needs sink-scopes]": sunk(
        under('with T.attr(0, "pragma_note", 1):', "r = T.bind(n)\nv[tx] = A[r, tx]")
    ),
    "fills that a barrier orders [needs sink-ordered-fills]": sunk(
        "v[tx] = A[1, tx]", "sync()", "v[flip] = A[2, tx]"
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_change_is_refused(name, monkeypatch):
    """Neither the cost model nor a later step may be what stops it."""
    breakages.every_preparation_pays(monkeypatch)
    monkeypatch.setattr(search.Candidate, "why_not_reached", lambda *_: "")
    body, phrase, options, dtype, target, is_tirx = CASES[name]
    func = tirx_kernel(body) if is_tirx else kernel(body, dtype=dtype)
    (planned,) = plan(func, target, **options).kernels
    if planned.fits:
        assert_is_as_stock(func, target, **options)
    assert not [each.reason for each in planned.changes if each.made and phrase in each.reason]


LATE = {
    "a buffer in its loop [needs pipeline-allocated-inside]": Case(
        loop("k in range(n)", "a: float32[64]", "a[tx] = A[k, tx]", USE), "prefetched", FORCED
    ),
    "a buffer after the loop [reaches operand-late-allocation]": Case(
        lines(staged(f"{WORD} + 1").body, "b: int32[64]\nb[tx] = 1\nX[7, tx] = b[flip]"),
        "prefetched into",
        FORCED,
        "int32",
    ),
}


@pytest.mark.parametrize("name", LATE)
def test_a_buffer_that_is_not_in_scope_gets_no_stages(name, monkeypatch):
    """TVM's StorageRewrite would move each allocation to the top of the kernel."""
    breakages.every_preparation_pays(monkeypatch)
    body, phrase, options, dtype, *_ = LATE[name]
    given = config(**options) | {"tirx.disable_storage_rewrite": True}
    with collecting() as outcomes:
        lower(
            tirx_kernel(body) if dtype == "float32" else kernel(body, dtype=dtype), "sm_80", given
        )
    assert not [note for note in outcomes[0].version.notes if note.made and phrase in note.reason]


def test_no_copy_is_remapped_among_too_many(monkeypatch):
    """[needs too-many-copies]"""
    monkeypatch.setattr(planner, "MAX_COPIES", 0)
    with pytest.warns(MergeWarning, match="more than 0 copies"):
        (planned,) = plan(kernel(remapped(strided()).body), "sm_80", **COALESCED).kernels
    assert planned.changes and not any(each.made for each in planned.changes)
