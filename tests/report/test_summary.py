"""The summary's table and totals."""

from dataclasses import replace

import pytest

from tvm_smem_merge import Report, plan
from tvm_smem_merge.report.records import Change, Traffic

from ..helpers.kit import MASKED_PHASES, TWO_PHASES, kernel
from ..helpers.samples import RING


@pytest.fixture(scope="module")
def planned():
    return plan(kernel(MASKED_PHASES), "sm_80").kernels[0]


def lines(*kernels):
    return Report(kernels).summary().splitlines()


def headings(*kernels):
    return lines(*kernels)[0].split()


@pytest.mark.parametrize("length", [5, 30, 45, 80, 95])
def test_it_fits_100_columns_with_every_name_whole(planned, length):
    wasteful = tuple(Traffic("a", i, 32000, 1000, 32000, 1000) for i in (0, None))
    crowded = replace(planned, traffic=wasteful, barriers=40, stock_blocks_per_sm=16, fits=False)
    sizes = [1 << 20, "max(n * 256, m * 1024 + 512) + 16", *[4096] * 20]
    kernels = [
        replace(crowded, name=f"{i:k>{length}}", bytes=size, stock_bytes=size, optimize_bytes=size)
        for i, size in enumerate(sizes)
    ]
    printed = lines(*kernels)
    assert max(map(len, printed)) <= 100 and printed[0].startswith("kernel ")
    assert all(any(each.name in line for line in printed) for each in kernels)


def test_a_name_that_is_wider_than_the_terminal_is_folded(planned):
    printed = lines(replace(planned, name="z" * 250))
    assert max(map(len, printed)) <= 100 and "".join(printed[1:4]).count("z") == 250


def test_a_long_name_takes_the_room_of_the_preview(planned):
    long = replace(planned, name="k" * 70)
    assert "optimize" in headings(planned) and "optimize" not in headings(long)
    assert lines(long)[1].split() == [long.name, "256", "256", "32"]


def test_a_column_that_says_nothing_is_dropped(planned):
    assert headings(*plan(kernel(TWO_PHASES), "metal").kernels) == ["kernel", "stock", "ours"]
    unknown = replace(planned, name="other", stock_bytes=None)
    assert "stock" not in headings(unknown)
    assert lines(planned, unknown)[2].split()[:3] == ["other", "?", "256"]


def test_uncoalesced_reads_are_shown_and_writes_are_not():
    strided = "[tx % 8, tx // 8 * 8]"
    reads, writes = (
        plan(kernel(TWO_PHASES.replace(f"{name}[0, tx]", name + strided)), "sm_80").kernels[0]
        for name in "AX"
    )
    assert "uncoalesced" in headings(reads) and "4.5x" in lines(reads)[1]
    assert "uncoalesced" not in headings(writes)


@pytest.mark.parametrize(
    ("stock", "ours", "stock_blocks", "is_news"),
    [(514, 528, 32, False), (514, 528, 33, True), (40000, 40128, 32, False), (256, 512, 32, True)],
)
def test_a_few_more_bytes_are_news_only_if_they_cost_a_block(
    planned, stock, ours, stock_blocks, is_news
):
    grown = replace(planned, stock_bytes=stock, bytes=ours, stock_blocks_per_sm=stock_blocks)
    assert ("larger" in Report((grown,)).summary()) == is_news


def test_barriers_are_counted_against_stock_tvm(planned):
    assert (planned.barriers_added, planned.barriers, planned.stock_barriers) == (1, 3, 3)
    assert "barriers" not in headings(planned)
    (apart,) = plan(kernel(TWO_PHASES), "sm_80", pools={"a": "own"}).kernels
    assert "barriers" in headings(apart) and " -1 " in lines(apart)[1]


def test_the_totals_give_the_price_of_optimize():
    tiles = RING.replace("[64]", "[4096]").replace("flip", "flip * 64")
    func = kernel(tiles.replace("a[tx] =", "for i in range(64):\n            a[i * 64 + tx] ="))
    (plain,), (built,) = (plan(func, "sm_80", optimize=on).kernels for on in (False, True))
    price = plain.optimize_bytes, plain.optimize_blocks_per_sm
    assert price == (built.bytes, built.blocks_per_sm) and built.bytes > plain.bytes
    sizes = f"{plain.bytes:,} -> {built.bytes:,} bytes"
    assert f"optimize would change 1 kernel: {sizes} in all" in Report((plain,)).summary()
    blocks = f"{plain.blocks_per_sm} -> {built.blocks_per_sm} blocks per SM"
    assert f"with optimize: {sizes}, {blocks}" in str(Report((plain,)))


def test_any_option_is_counted_by_its_name(planned):
    novel = (Change("novel", 0, True, "did something"), Change("idle", 1, False, "it cannot"))
    printed = lines(replace(planned, changes=novel, optimize_would=novel[:1]))
    assert "1 kernel changed by novel (1)" in printed and printed[-1] == "  by novel (1)"
