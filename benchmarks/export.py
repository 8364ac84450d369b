"""Writes kernels and a runner for a GPU machine with no TVM: python -m benchmarks.export DIR."""

from __future__ import annotations

import argparse
import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import tvm

from tvm_smem_merge.config import FLAG

from . import movers
from .tilings import PLAIN_TILINGS, TILINGS, Tiling
from .variants import LAYOUT_CONFIGS, cuda_source, launches, variants

Built = tuple[str, list[dict[str, Any]]]
"""A source file's text, and the manifest's entry for each kernel in it."""

# M, N and K. The last is the up-projection of an 8-billion-parameter LLM, for 2,048 tokens.
SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192), (2048, 14336, 4096)]
MOVES = {"transpose": (8192, 8192), "gather": (65536, 65536, 1024)}
# The source is the same for later cards, whose larger limit the runner applies.
ARCH, LARGEST = "sm_80", "sm_90"


def built(
    tile: str, variant: str, config: dict[str, Any], problems: Sequence[tuple[dict[str, Any], Any]]
) -> Iterator[Built]:
    """Yield one file with a kernel for each problem and function, unless it fits no card."""
    symbols = ["_".join(map(str, [each["kind"], *each["shape"]])) for each, _ in problems]
    mod = tvm.IRModule(
        {
            s: func.with_attr("global_symbol", s)
            for s, (_, func) in zip(symbols, problems, strict=True)
        }
    )
    kernels = launches(mod, ARCH, config)
    if all(launch.fits(LARGEST) for launch in kernels.values()):
        names = {"tile": tile, "variant": variant, "file": f"{tile}.{variant}.cu"}
        entries = [
            {**names, "problem": problem, **asdict(kernels[f"{symbol}_kernel"])}
            for symbol, (problem, _) in zip(symbols, problems, strict=True)
        ]
        yield cuda_source(mod, ARCH, config), entries


def gemm_files(tiling: Tiling) -> list[Built]:
    """A build that races is no baseline, however fast, so it is left out."""
    files: list[Built] = []
    for variant in variants(tiling).values():
        if variant.is_right():
            kind = {"kind": "gemm", "dtype": tiling.dtype}
            problems = [({**kind, "shape": shape}, variant.func(shape)) for shape in SHAPES]
            files += built(tiling.name, variant.name, variant.config, problems)
    return files


def mover_files() -> Iterator[Built]:
    configs: dict[str, Any] = {"unmerged": {}, "ours": {FLAG: True}, **LAYOUT_CONFIGS}
    for kind, shape in MOVES.items():
        problem = {"kind": kind, "dtype": "float32", "shape": shape}
        for name, config in configs.items():
            yield from built(kind, name, config, [(problem, getattr(movers, kind)(*shape))])


def export(folder: Path, tilings: Sequence[Tiling]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    files: list[Built] = []
    with Pool() as pool:
        for done, more in enumerate(pool.imap(gemm_files, tilings), 1):
            files += more
            print(f"[{done}/{len(tilings)}] {tilings[done - 1].name}", file=sys.stderr, flush=True)
    files += mover_files()
    for source, entries in files:
        (folder / entries[0]["file"]).write_text(source)
    manifest = [entry for _, entries in files for entry in entries]
    (folder / "kernels.json").write_text(json.dumps(manifest, indent=1))
    shutil.copy(Path(__file__).with_name("run.py"), folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    folder = parser.parse_args().folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} is not an empty folder")
    export(folder, TILINGS + PLAIN_TILINGS)
    print(f"On a machine with a GPU, numpy and CuPy, run: python {folder / 'run.py'}")


if __name__ == "__main__":
    main()
