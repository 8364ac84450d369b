"""The commands. Each prints its result, and returns True for success or False for a fault."""

import json
import warnings
from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import tvm

from ..autotuner import search
from ..autotuner.table import table
from ..config import FLAG, FOR_CHECKING, FOR_SAMPLING, FOR_TIMING, OPTIONS, STOCK_FLAG
from ..demo import text as demo_text
from ..errors import MergeWarning, SharedMemoryLimitError, UnsafeKernelError, nearest
from ..inputs import seeded_arguments
from ..ir.parameters import require_known
from ..options import Options, matches
from ..passes.failures import one_line
from ..passes.lowering import as_local_target, as_module, as_target, functions_of, is_model
from ..passes.module import check_globs, unoptimized
from ..passes.trials import lowered_with_outcomes
from ..report.diff import Severity, diff_text, differences
from ..report.planning import plan as make_report
from ..report.report import NO_KERNELS, Report
from ..simulate.check import check as run_check
from .arrays import inputs_by_function
from .load import load, read_bytes
from .verdicts import Verdict, as_json, check_function

MAX_REPORT_BYTES = 256 << 20
MAX_OPTIONS_BYTES = 16 << 20


def demo(_: Namespace) -> bool:
    """Print the demo's GEMM with the flag off and on."""
    print(demo_text())
    return True


def plan(args: Namespace) -> bool:
    """Print the report on a file's kernels, and return whether they all fit."""
    target, options, config = _target(args), _options(args), _config(args)
    for file in filter(None, (args.file, args.options)):
        _refuse_to_overwrite(file, args.svg, "--svg")
    mod, sizes = load(args.file, args.name), dict(args.set)
    report = make_report(mod, target, config, ptxas=args.ptxas, sizes=sizes, **options)
    report = report if args.only is None else report.only(args.only)
    if args.svg:
        _write(args.svg, report.to_svg())
    if args.json:
        print(report.to_json())
    elif args.summary:
        print(report.summary())
    else:
        print(report)
    return all(kernel.fits for kernel in report.kernels)


def diff(args: Namespace) -> bool:
    """Print what changed between two stored reports, and return whether no kernel got worse."""
    old, new = _stored(args.old).kernels, _stored(args.new).kernels
    # A comparison of nothing must not pass a check in CI.
    for path, kernels in ((args.new, new), (args.old, old)):
        if not kernels:
            raise ValueError(f"{path} has {NO_KERNELS}")
    if {kernel.name for kernel in old}.isdisjoint(kernel.name for kernel in new):
        firsts = f"one starts with {old[0].name!r}, the other with {new[0].name!r}"
        raise ValueError(f"{args.old} and {args.new} have no kernel in common: {firsts}")
    changed = differences(old, new, args.strict)
    print(diff_text(changed))
    return all(difference.severity is not Severity.WORSE for difference in changed)


def check(args: Namespace) -> bool:
    """Run each function on the CPU, print its verdict, and return whether all passed.

    If there are several functions, one that cannot be checked does not stop the others.
    """
    target, config = _target(args), _config(args)
    Options.parse(config.get(OPTIONS, {}))  # reject invalid options before any work is done
    options = {**config.get(OPTIONS, {}), **_options(args)}
    Options.parse(options)
    mod = as_module(load(args.file, args.name))
    functions = functions_of(mod, target)
    require_known(dict(args.set), functions.values())
    inputs = inputs_by_function(args.inputs, functions)
    buffers = _shared_buffers(functions, target, config, args)
    verdicts: list[Verdict] = []
    if is_model(mod):  # skip the functions with no shared memory, unless no function has any
        buffers = {name: names for name, names in buffers.items() if names} or buffers
    for name, names in buffers.items():
        func, scale = functions[name], FOR_SAMPLING if args.blocks else FOR_CHECKING
        switches = {FLAG: not args.stock, STOCK_FLAG: args.stock, OPTIONS: options}
        try:
            arguments = seeded_arguments(func, args.seed, inputs[name] | dict(args.set), scale)
            run = partial(_run, func, target, arguments, config, args)
            verdicts.append(check_function(name, func, names, run, switches))
        except (RuntimeError, ValueError) as error:
            is_refusal = isinstance(error, SharedMemoryLimitError | UnsafeKernelError)
            if len(buffers) == 1 and not (is_refusal and args.json):
                raise
            verdicts.append(_verdict_for_error(name, error))
        if not args.json:
            print(*verdicts[-1].lines(named=len(functions) > 1), sep="\n", flush=True)
    if args.json:
        print(json.dumps(as_json(verdicts), indent=1))
    unchecked = [verdict.function for verdict in verdicts if verdict.error]
    if unchecked and all(verdict.passed or verdict.error for verdict in verdicts):
        raise ValueError(f"could not check {', '.join(unchecked)}")
    return all(verdict.passed for verdict in verdicts)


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


def _verdict_for_error(function: str, error: Exception) -> Verdict:
    """Return the verdict on a function whose check raised, with the cause on one line."""
    if isinstance(error, SharedMemoryLimitError | UnsafeKernelError):
        heading = " ".join(str(error).splitlines()[:2])  # the kernel's full report follows
        return Verdict(function, build_error=" ".join(heading.split()))
    return Verdict(function, error=one_line(error))


def _run(
    func: Any,
    target: Any,
    arguments: list[Any],
    config: dict[str, Any],
    args: Namespace,
    switches: Any,
) -> Any:
    limits = {"blocks": args.blocks, "max_steps": args.max_steps}
    return run_check(func, target, arguments, config | switches, args.lockstep, **limits)


def _shared_buffers(
    functions: dict[str, Any], target: Any, config: dict[str, Any], args: Namespace
) -> dict[str, list[str]]:
    """Return the names of the shared buffers of each function that is to be checked.

    A function is checked if it has a kernel or fails to lower, and ``--only``, if given, matches
    its name or one of its kernels.
    """
    buffers = {}
    all_names: list[str] = []
    kernel_names: list[str] = []
    for name, func in functions.items():
        try:
            _, outcomes = lowered_with_outcomes(func, target, unoptimized(config))
            is_refused = False
        except (RuntimeError, ValueError):
            outcomes, is_refused = [], True  # checking it will report the error
        kernels = [outcome.given.kernel for outcome in outcomes]
        names = [name, *(kernel.name for kernel in kernels)]
        all_names += names
        kernel_names += names[1:]
        is_selected = args.only is None or any(matches(known, args.only) for known in names)
        if is_selected and (kernels or is_refused):
            buffers[name] = [buffer.name for kernel in kernels for buffer in kernel.buffers]
    if not buffers and args.only is not None and all_names:
        raise ValueError(
            f"no kernel matches {args.only!r}. Did you mean {nearest(args.only, all_names)!r}?"
        )
    if not buffers:
        raise ValueError(f"{args.file} has {NO_KERNELS}")
    check_globs(Options.parse(config.get(OPTIONS, {})), kernel_names)
    # Each function is built alone, which would warn of the globs that are meant for the others.
    # The filter ends with the command, as ``main`` restores the filters.
    warnings.filterwarnings("ignore", "kernels has ", MergeWarning)
    return buffers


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
    """Return the pass configuration. The options in ``--options`` override ``--config``."""
    valid = [*tvm.transform.PassContext.list_configs()]
    for key, _ in args.config:
        if key not in valid:
            raise ValueError(f"--config has no key {key!r}. Did you mean {nearest(key, valid)!r}?")
    config = dict(args.config)
    Options.parse(config.get(OPTIONS, {}))
    if args.options:
        config[OPTIONS] = {**config.get(OPTIONS, {}), **_stored_options(args.options)}
    return config


def _stored_options(path: Path) -> dict[str, Any]:
    """Return the options in a JSON file, or raise a ValueError that names the file."""
    content = read_bytes(path, MAX_OPTIONS_BYTES)
    try:
        options = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    try:
        Options.parse(options, "the file")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    return dict(options)


def _options(args: Namespace) -> dict[str, Any]:
    """Return the options that were given as flags."""
    given = {option.name: getattr(args, option.name, None) for option in fields(Options)}
    given["pools"] = dict(args.pools) or None
    return {name: value for name, value in given.items() if value is not None}
