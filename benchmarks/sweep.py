"""Compares shared memory over many GEMM tilings, with no GPU: python -m benchmarks.sweep."""

from __future__ import annotations

import argparse
import csv
import shutil
import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from multiprocessing import Pool
from pathlib import Path
from typing import Any

from tvm_smem_merge.passes.lowering import build_source

from . import machine_code
from .tilings import TILINGS, Tiling
from .variants import launches, variants

Row = dict[str, Any]

ARCHES = ("sm_80", "sm_86", "sm_90")
SIZE = (4096, 4096, 4096)
MACHINE_CODE = ("registers", "spilled_bytes", "instructions")
COLUMNS = (
    "tiling",
    "arch",
    "variant",
    "bytes",
    "scope",
    "fits",
    "blocks_per_sm",
    "barriers",
    "right",
    *MACHINE_CODE,
)


def measure(tiling: Tiling) -> list[Row]:
    rows = []
    for variant in variants(tiling).values():
        func, right = variant.func(SIZE), variant.is_right()
        for arch in ARCHES:
            (launch,) = launches(func, arch, variant.config).values()
            row = {
                "tiling": tiling.name,
                "arch": arch,
                "variant": variant.name,
                "bytes": launch.bytes,
                "scope": "dynamic" if launch.dynamic else "static",
                "fits": launch.fits(arch),
                "blocks_per_sm": launch.blocks_per_sm(arch),
                "barriers": launch.barriers,
                "right": right,
            }
            if right and launch.fits(arch) and shutil.which("nvcc"):
                row |= machine_code.figures(build_source(func, arch, variant.config), arch)
            rows.append(row)
    return rows


def _table(head: Sequence[str], lines: Iterator[Sequence[Any]]) -> str:
    rows = [head, ["---"] * len(head), *lines]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def _of(rows: list[Row], arch: str, variant: str) -> list[Row]:
    return [row for row in rows if (row["arch"], row["variant"]) == (arch, variant)]


def _memory(rows: list[Row]) -> Iterator[Sequence[Any]]:
    for name in dict.fromkeys(row["variant"] for row in rows):
        first, unmerged = _of(rows, ARCHES[0], name), _of(rows, ARCHES[0], "unmerged")
        ratios = [row["bytes"] / base["bytes"] for row, base in zip(first, unmerged, strict=True)]
        cells = [
            name,
            f"{statistics.geometric_mean(ratios):.2f}",
            sum(row["right"] for row in first),
        ]
        cells.append(f"{statistics.mean(row['barriers'] for row in first):.1f}")
        for arch in ARCHES:
            usable = [row for row in _of(rows, arch, name) if row["fits"] and row["right"]]
            cells.append(f"{len(usable)} ({sum(row['blocks_per_sm'] > 1 for row in usable)})")
        yield cells


def _code(rows: list[Row]) -> Iterator[Sequence[Any]]:
    for arch in ARCHES:
        both = zip(_of(rows, arch, "ours"), _of(rows, arch, "unmerged"), strict=True)
        pairs = [(ours, base) for ours, base in both if base["scope"] == "static"]
        pairs = [pair for pair in pairs if all("registers" in side for side in pair)]
        if not pairs:
            yield [arch, 0, "-", "-", "-", "-"]
            continue
        cells: list[Any] = [arch, len(pairs)]
        for figure in ("instructions", "registers"):
            ratios = [ours[figure] / base[figure] for ours, base in pairs]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            cells.append(f"{statistics.geometric_mean(ratios):.3f} ({spread})")
        yield [*cells, *(sum(pair[side]["spilled_bytes"] > 0 for pair in pairs) for side in (0, 1))]


def summary(rows: list[Row]) -> str:
    head = [
        "Build",
        "Bytes over unmerged",
        "Right",
        "Barriers",
        *(f"Usable on {a}" for a in ARCHES),
    ]
    tables = [_table(head, _memory(rows))]
    if any("registers" in row for row in rows):
        head = ["Target", "Tilings", "Instructions", "Registers", "Spill, ours", "Spill, unmerged"]
        tables.append(_table(head, _code(rows)))
    return "\n\n".join(tables)


def write_csv(rows: Iterable[Row], path: Path) -> list[Row]:
    """Write each row as it comes, so that an interrupted sweep keeps them. Return them all."""
    written = []
    with path.open("w", newline="", buffering=1) as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        for row in rows:
            writer.writerow(row)
            written.append(row)
    return written


def _measured(tilings: Sequence[Tiling]) -> Iterator[Row]:
    """Measure tilings on all cores, and yield the rows of each when it is done."""
    with Pool() as pool:
        for done, rows in enumerate(pool.imap_unordered(measure, tilings), 1):
            yield from rows
            print(f"[{done}/{len(tilings)}] {rows[0]['tiling']}", file=sys.stderr, flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("build/sweep"), help="default: build/sweep"
    )
    parser.add_argument("--only", default="", help="take the tilings whose names hold this text")
    args = parser.parse_args(argv)
    if not (tilings := [tiling for tiling in TILINGS if args.only in tiling.name]):
        parser.error(f"no tiling's name holds {args.only!r}; one is {TILINGS[0].name}")
    args.out.mkdir(parents=True, exist_ok=True)
    rows = write_csv(_measured(tilings), args.out / "sweep.csv")
    names = [tiling.name for tiling in tilings]
    rows.sort(key=lambda row: names.index(row["tiling"]))  # so that the plot is always the same
    print(summary(rows), f"\nWrote {args.out / 'sweep.csv'}", sep="\n")
    if not find_spec("matplotlib"):
        print('For the plot: pip install ".[plot]"')
        return
    from .plots import plot_sweep

    plot_sweep([row for row in rows if row["arch"] == ARCHES[0]], args.out / "sweep.svg")
    print(f"Wrote {args.out / 'sweep.svg'}")


if __name__ == "__main__":
    main()
