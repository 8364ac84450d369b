"""Each command prints its answer, and returns whether all is well."""

import json
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from ..config import FLAG, FOR_CHECKING, OPTIONS, STOCK_FLAG
from ..demo import text as demo_text
from ..errors import nearest
from ..inputs import require_known, seeded_arguments
from ..options import Options
from ..pipeline.lowering import as_module, as_target, entry_name
from ..pipeline.passes import unoptimized
from ..report.report import NO_KERNELS
from ..report.report import plan as make_report
from ..simulate.check import check as run_check
from ..tuner import search
from ..tuner.gpu import Gpu
from ..tuner.table import table
from .load import load

_NO_LIMIT = 1 << 30


def demo(_: Namespace) -> bool:
    print(demo_text())
    return True


def plan(args: Namespace) -> bool:
    target, options, config = _target(args), _options(args), _config(args)
    _refuse_to_overwrite(args.file, args.svg, "--svg")
    report = make_report(load(args.file, args.name), target, config, ptxas=args.ptxas, **options)
    if args.svg:
        _write(args.svg, report.to_svg())
    print(report.to_json() if args.json else report)
    return all(kernel.fits for kernel in report.kernels)


def check(args: Namespace) -> bool:
    target, options, config = _target(args), _options(args), _config(args)
    mod = as_module(load(args.file, args.name))
    func = mod[entry_name(mod)]
    require_known(dict(args.set), [func])
    arguments = seeded_arguments(func, args.seed, dict(args.set), FOR_CHECKING)
    kernels = make_report(mod, target, config).kernels
    options = {**config.get(OPTIONS, {}), **options}
    if not kernels:
        raise ValueError(f"{args.file} has {NO_KERNELS}")

    def run(switches: dict[str, Any]) -> Any:
        return run_check(mod, target, arguments, config | switches, args.lockstep)

    own_bytes = {buffer.name: buffer.name for kernel in kernels for buffer in kernel.buffers}
    apart = run(unoptimized({}, pools=own_bytes, limit_bytes=_NO_LIMIT))
    try:
        merged = run({FLAG: not args.stock, STOCK_FLAG: args.stock, OPTIONS: options})
    except tvm.error.InternalError as error:
        print(f"FAILED: with the merge, the kernel does not build: {str(error).splitlines()[0]}")
        return False
    pairs = zip(func.params, merged.outputs, apart.outputs, strict=True)
    differing = [p.name for p, a, b in pairs if np.asarray(a).tobytes() != np.asarray(b).tobytes()]
    for finding in merged.findings:
        print(finding, end="\n\n")
    if merged.findings and apart.findings:
        print("There are findings without the merge too: look to the kernel, or to its inputs.")
    is_well = not merged.findings and not differing
    count = f"{len(merged.findings)} finding{'s' * (len(merged.findings) != 1)}"
    outputs = f"{', '.join(differing)} not as" if differing else "the outputs are as"
    print(f"{'ok' if is_well else 'FAILED'}: {count}; {outputs} in the unmerged build")
    return is_well


def tune(args: Namespace) -> bool:
    target, config, sizes = _target(args), _config(args), dict(args.set)
    out = args.out or args.file.with_suffix(".options.json")
    _refuse_to_overwrite(args.file, out, "--out")
    functions = search.functions_of(load(args.file, args.name), target)
    require_known(sizes, functions.values())
    tuning = search.tune(functions, target, Gpu(target), config=config, sizes=sizes)
    stored = json.dumps(tuning.options, indent=1)
    print(table(tuning.trials), stored, sep="\n\n")  # so that nothing is lost if writing fails
    _write(out, f"{stored}\n")
    print(f"\nWrote {out}")
    return True


def _refuse_to_overwrite(file: Path, out: Path | None, flag: str) -> None:
    if out and out.exists() and file.exists() and out.samefile(file):
        raise ValueError(f"{flag} would overwrite {file}")


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error


def _target(args: Namespace) -> Any:
    try:
        return as_target(args.target)
    except Exception as error:
        raise ValueError(
            f"unknown target {args.target!r}: give an architecture such as sm_80 or gfx90a, "
            "a kind such as opencl, or a target as JSON"
        ) from error


def _config(args: Namespace) -> dict[str, Any]:
    valid = [*tvm.transform.PassContext.list_configs()]
    for key, _ in args.config:
        if key not in valid:
            raise ValueError(f"--config has no key {key!r}. Did you mean {nearest(key, valid)!r}?")
    return dict(args.config)


def _options(args: Namespace) -> dict[str, Any]:
    given = {option.name: getattr(args, option.name, None) for option in fields(Options)}
    given["pools"] = dict(args.pools) or None
    return {name: value for name, value in given.items() if value is not None}
