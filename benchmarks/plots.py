"""The benchmarks' plots. They need the extra named plot."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_STYLES = {
    "unmerged": ("#d0d7de", "unmerged"),
    "ours": ("#0969da", "tir.merge_static_smem (ours)"),
}


def _save(figure: Figure, path: Path) -> None:
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "plot"}):
        figure.savefig(path, metadata={"Date": None})


def plot_sweep(rows: list[dict[str, Any]], path: Path) -> None:
    by_tiling: dict[str, dict[str, Any]] = {}
    for row in rows:
        by_tiling.setdefault(row["tiling"], {})[row["variant"]] = row
    tilings = sorted(by_tiling.values(), key=lambda each: each["unmerged"]["bytes"])
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    for variant, (colour, label) in _STYLES.items():
        sizes = [each[variant]["bytes"] / 1024 for each in tilings]
        axes.bar(range(len(tilings)), sizes, color=colour, label=label)
    for right, marker, colour, label in (
        (True, "_", "#1f2328", "TVM's own merge"),
        (False, "x", "#cf222e", "TVM's own merge, which races"),
    ):
        stock = [
            (i, each["stock"]) for i, each in enumerate(tilings) if each["stock"]["right"] == right
        ]
        sizes = [row["bytes"] / 1024 for _, row in stock]
        axes.plot([i for i, _ in stock], sizes, marker, color=colour, label=label)
    for limit, label in ((48, "static limit"), (99, "sm_86"), (163, "sm_80"), (227, "sm_90")):
        axes.axhline(limit, color="#6e7781", linewidth=0.8, linestyle="--")
        axes.annotate(label, (1.005, limit), xycoords=("axes fraction", "data"), va="center")
    axes.set(xticks=[], ylabel="shared memory for each block, KiB")
    axes.set(xlabel=f"{len(tilings)} tensor-core GEMM tilings, by unmerged size")
    axes.legend(loc="upper left", framealpha=1)
    _save(figure, path)
