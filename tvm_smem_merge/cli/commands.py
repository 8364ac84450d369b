"""Each command prints its answer, and returns whether all is well."""

import json
import warnings
from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import tvm

from ..config import FLAG, FOR_CHECKING, FOR_SAMPLING, FOR_TIMING, OPTIONS, STOCK_FLAG
from ..demo import text as demo_text
from ..errors import MergeWarning, SharedMemoryLimitError, nearest
from ..inputs import seeded_arguments
from ..ir.parameters import require_known
from ..options import Options, matches
from ..pipeline.lowering import as_local_target, as_module, as_target, functions_of, is_model, lower
from ..pipeline.passes import collecting, unoptimized
from ..report.diff import diff_text, differences
from ..report.planning import plan as make_report
from ..report.report import NO_KERNELS, Report
from ..simulate.check import check as run_check
from ..tuner import search
from ..tuner.table import table
from .arrays import inputs_by_function
from .load import load, read_bytes
from .verdicts import Verdict, as_json, judged

MAX_REPORT_BYTES = 256 << 20


def demo(_: Namespace) -> bool:
    """Print the demo's GEMM with the flag off and on."""
    print(demo_text())
    return True


def plan(args: Namespace) -> bool:
    target, options, config = _target(args), _options(args), _config(args)
    _refuse_to_overwrite(args.file, args.svg, "--svg")
    mod, sizes = load(args.file, args.name), dict(args.set)
    report = make_report(mod, target, config, ptxas=args.ptxas, sizes=sizes, **options)
    report = report if args.only is None else report.only(args.only)
    if args.svg:
        _write(args.svg, report.to_svg())
    print(report.to_json() if args.json else report.summary() if args.summary else report)
    return all(kernel.fits for kernel in report.kernels)


def diff(args: Namespace) -> bool:
    old, new = _stored(args.old).kernels, _stored(args.new).kernels
    if old and not new:  # a gate must not pass on nothing
        raise ValueError(f"{args.new} has {NO_KERNELS}")
    found = differences(old, new)
    print(diff_text(found))
    return not any(each.is_worse for each in found)


def check(args: Namespace) -> bool:
    """Among several functions, one that cannot be checked stops no other."""
    target, config = _target(args), _config(args)
    Options.parse(config.get(OPTIONS, {}))
    Options.parse(options := {**config.get(OPTIONS, {}), **_options(args)})
    mod = as_module(load(args.file, args.name))
    functions = functions_of(mod, target)
    require_known(dict(args.set), functions.values())
    inputs = inputs_by_function(args.inputs, functions)
    buffers, verdicts = _shared_buffers(functions, target, config, args), list[Verdict]()
    if is_model(mod):
        buffers = {name: names for name, names in buffers.items() if names} or buffers
    for name, names in buffers.items():
        func, scale = functions[name], FOR_SAMPLING if args.blocks else FOR_CHECKING
        switches = {FLAG: not args.stock, STOCK_FLAG: args.stock, OPTIONS: options}
        try:
            arguments = seeded_arguments(func, args.seed, inputs[name] | dict(args.set), scale)
            run = partial(_run, func, target, arguments, config, args)
            verdicts.append(judged(name, func, names, run, switches))
        except (RuntimeError, ValueError) as error:
            is_limit = isinstance(error, SharedMemoryLimitError)
            if len(buffers) == 1 and not (is_limit and args.json):
                raise
            cause = " ".join(
                " ".join(
                    str(error)
                    .partition("Error in pass:")[0]
                    .splitlines()[: 2 if is_limit else None]
                ).split()
            )
            verdicts.append(
                Verdict(name, build_error=cause) if is_limit else Verdict(name, error=cause)
            )
        if not args.json:
            print(*verdicts[-1].lines(named=len(functions) > 1), sep="\n", flush=True)
    if args.json:
        print(json.dumps(as_json(verdicts), indent=1))
    unchecked = [each.function for each in verdicts if each.error]
    if unchecked and all(each.is_well or each.error for each in verdicts):
        raise ValueError(f"could not check {', '.join(unchecked)}")
    return all(each.is_well for each in verdicts)


def tune(args: Namespace) -> bool:
    """Time each kernel's candidates, print a table, and write the best options to a file."""
    target, config, sizes = _target(args, as_local_target), _config(args), dict(args.set)
    out = args.out or args.file.with_suffix(".options.json")
    for file in filter(None, (args.file, args.inputs)):
        _refuse_to_overwrite(file, out, "--out")
    functions = functions_of(load(args.file, args.name), target)
    require_known(sizes, functions.values())
    arguments = {
        name: seeded_arguments(functions[name], 0, given | sizes, FOR_TIMING)
        for name, given in inputs_by_function(args.inputs, functions).items()
        if given
    }
    tuning = search.tune(functions, target, arguments, config, sizes)
    stored = json.dumps(tuning.options, indent=1)
    print(table(tuning.trials), stored, sep="\n\n")  # so that nothing is lost if writing fails
    _write(out, f"{stored}\n")
    print(f"\nWrote {out}")
    return True


def _run(
    func: Any,
    target: Any,
    arguments: list[Any],
    config: dict[str, Any],
    args: Namespace,
    switches: Any,
) -> Any:
    return run_check(func, target, arguments, config | switches, args.lockstep, blocks=args.blocks)


def _shared_buffers(
    functions: dict[str, Any], target: Any, config: dict[str, Any], args: Namespace
) -> dict[str, list[str]]:
    """Return their names, for each function with a kernel that is to be checked."""
    found, every = {}, list[str]()
    for name, func in functions.items():
        with collecting() as outcomes, warnings.catch_warnings():
            warnings.simplefilter("ignore", MergeWarning)  # the real runs will warn
            try:
                lower(func, target, unoptimized(config))
                is_refused = False
            except (RuntimeError, ValueError):
                is_refused = True  # its own run will say why
        kernels = [each.given.kernel for each in outcomes]
        every += (names := [name, *(kernel.name for kernel in kernels)])
        if (kernels or is_refused) and any(
            args.only is None or matches(each, args.only) for each in names
        ):
            found[name] = [buffer.name for kernel in kernels for buffer in kernel.buffers]
    if not found and args.only is not None and every:
        raise ValueError(
            f"no kernel matches {args.only!r}. Did you mean {nearest(args.only, every)!r}?"
        )
    if not found:
        raise ValueError(f"{args.file} has {NO_KERNELS}")
    return found


def _stored(path: Path) -> Report:
    content = read_bytes(path, MAX_REPORT_BYTES)
    try:
        return Report.from_json(content)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _refuse_to_overwrite(file: Path, out: Path | None, flag: str) -> None:
    if out and out.exists() and file.exists() and out.samefile(file):
        raise ValueError(f"{flag} would overwrite {file}")


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error


def _target(args: Namespace, parse: Callable[[str], Any] = as_target) -> Any:
    try:
        return parse(args.target)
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
