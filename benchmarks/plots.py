"""The benchmarks' plots. They need the extra named plot."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_STYLES = {
    "unmerged": ("#d0d7de", "a buffer each"),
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


def plot_speeds(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    problems = [each for each in results["summary"] if each["unit"] == "TFLOPS"]
    contenders = list(dict.fromkeys(name for each in problems for name in each["best"]))
    width = 0.8 / max(1, len(contenders))
    for position, name in enumerate(contenders):
        rates = [each["best"].get(name, {"rate": 0})["rate"] for each in problems]
        axes.bar([i + position * width for i in range(len(problems))], rates, width, label=name)
    axes.set_xticks([i + 0.4 - width / 2 for i in range(len(problems))])
    axes.set_xticklabels([each["problem"].replace(" ", "\n") for each in problems], fontsize=8)
    axes.set(ylabel="TFLOPS of the best tile", title=results["card"])
    axes.legend()
    _save(figure, path)
