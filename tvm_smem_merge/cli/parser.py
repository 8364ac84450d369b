"""The commands and their flags."""

import json
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..config import FOR_CHECKING, FOR_TIMING, MAX_STEPS
from ..options import CHOICES, SWITCHES

PROGRAM = "tvm-smem-merge"


def parser() -> ArgumentParser:
    """Return the parser for all commands."""
    root = ArgumentParser(
        prog=PROGRAM,
        description="Shows and checks how a TVM kernel's shared memory is packed into one pool. "
        "plan, check and tune execute FILE as Python.",
        epilog="Exit status: 0 if all is well; 1 for findings, outputs that differ, or a kernel "
        "that is unsafe, over its limit or worse than before; 2 for bad input.",
    )
    commands = root.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="build a GEMM with and without the merge")

    common = [_kernel_flags(), _option_flags()]
    plan = commands.add_parser(
        "plan", parents=common, help="show where each shared buffer is placed, and why"
    )
    forms = plan.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print JSON instead of tables")
    forms.add_argument("--summary", action="store_true", help="print a line for each kernel")
    plan.add_argument("--only", metavar="GLOB", help="show only these kernels, in full")
    _add_pairs(plan, "--set", "NAME=INTEGER", "evaluate a symbolic size at this value", int)
    plan.add_argument("--svg", type=Path, metavar="OUT", help="also write the memory map to OUT")
    plan.add_argument("--ptxas", action="store_true", help="compile too, and count registers")

    diff = commands.add_parser("diff", help="show what changed between two outputs of plan --json")
    diff.add_argument("old", type=Path, metavar="OLD.json")
    diff.add_argument("new", type=Path, metavar="NEW.json")
    strict_help = (
        "also fail if bank conflicts or sectors grow markedly, a pipeline is lost, "
        "or a WebGPU kernel passes 16 KiB"
    )
    diff.add_argument("--strict", action="store_true", help=strict_help)

    purpose = "run the kernels on the CPU, find races, and compare with the unmerged outputs"
    check = commands.add_parser("check", parents=common, help=purpose)
    check.add_argument("--stock", action="store_true", help="check TVM's own merge instead of ours")
    check.add_argument("--lockstep", action="store_true", help="assume a warp runs in lockstep")
    check.add_argument(
        "--seed", type=_at_least(0), default=0, help="for the random inputs (default: 0)"
    )
    check.add_argument("--json", action="store_true", help="print JSON instead of text")
    check.add_argument("--only", metavar="GLOB", help="check only these functions or kernels")
    check.add_argument(
        "--blocks", type=_at_least(1), metavar="N", help="run only N blocks of each grid"
    )
    steps_help = (
        f"run at most N statements, and a tenth of them in a stuck loop (default: {MAX_STEPS:,})"
    )
    check.add_argument(
        "--max-steps", type=_at_least(1), default=MAX_STEPS, metavar="N", help=steps_help
    )
    _add_inputs(check, FOR_CHECKING.size)

    purpose = "time each kernel's candidates on the GPU, and write the fastest options"
    tune = commands.add_parser("tune", parents=common[:1], help=purpose)
    tune.add_argument("--out", type=Path, help="default: FILE with the suffix .options.json")
    _add_inputs(tune, FOR_TIMING.size)
    return root


def _add_inputs(command: ArgumentParser, default: int) -> None:
    help_text = f"a scalar parameter or a symbolic size (default: {default} for integers, else 1.0)"
    _add_pairs(command, "--set", "NAME=NUMBER", help_text, _number)
    help_text = "arrays and numbers by a parameter's name, or by function.parameter"
    command.add_argument("--inputs", type=Path, metavar="FILE.npz", help=help_text)


def _kernel_flags() -> ArgumentParser:
    flags = ArgumentParser(add_help=False)
    script = "Python that holds TVMScript. It is executed, so give only files that you trust."
    flags.add_argument("file", type=Path, metavar="FILE", help=script)
    flags.add_argument("--target", required=True, help="such as sm_80, opencl, or a target as JSON")
    flags.add_argument("--name", help="which function, module or schedule in FILE to take")
    _add_pairs(
        flags,
        "--config",
        "KEY=JSON",
        "TVM's pass configuration, as in tirx.use_async_copy=true",
        json.loads,
    )
    options_help = "the merge's options as JSON, such as tune writes; flags override them"
    flags.add_argument("--options", type=Path, metavar="FILE.json", help=options_help)
    return flags


def _option_flags() -> ArgumentParser:
    flags = ArgumentParser(add_help=False)
    for option, choices in CHOICES.items():
        flags.add_argument(f"--{option}", choices=choices, help=f"default: {choices[0]}")
    fit_help = "change a kernel that is over its limit, as cheaply as can be, until it fits"
    flags.add_argument("--fit", action=BooleanOptionalAction, help=fit_help)
    optimize_help = "apply each optimisation that is expected to be faster"
    flags.add_argument("--optimize", action="store_true", default=None, help=optimize_help)
    effects = "pad or swizzle buffers", "remap strided copies", "copy without registers"
    for option, effect in zip(SWITCHES, effects, strict=True):
        flag = f"--{option.replace('_', '-')}"
        flags.add_argument(flag, action=BooleanOptionalAction, help=effect)
    stages_help = "prefetch a loop's copies through N stages, or auto"
    flags.add_argument("--pipeline-stages", type=_stages, metavar="N", help=stages_help)
    flags.add_argument("--limit-bytes", type=int, metavar="N", help="default: the device's limit")
    _add_pairs(flags, "--pools", "BUFFER=GROUP", "different groups never share bytes", str)
    noescape_help = "a foreign function that keeps no pointer once it returns; may be repeated"
    flags.add_argument("--noescape", action="append", metavar="NAME", help=noescape_help)
    return flags


def _add_pairs(flags: ArgumentParser, flag: str, form: str, help_text: str, convert: Any) -> None:
    """Add a repeatable flag that takes NAME=VALUE. ``convert`` parses the value."""

    def pair(text: str) -> tuple[str, Any]:
        name, equals, value = text.partition("=")
        try:
            if equals:
                return name, convert(value)
        except ValueError:
            pass
        raise ArgumentTypeError(f"expected {form}, not {text!r}")

    help_text += "; may be repeated"
    flags.add_argument(flag, type=pair, action="append", default=[], metavar=form, help=help_text)


def _stages(text: str) -> int | str:
    if text != "auto" and not text.isdigit():
        raise ArgumentTypeError(f"expected a number or auto, not {text!r}")
    return int(text) if text.isdigit() else text


def _at_least(least: int) -> Callable[[str], int]:
    """Return an argparse type that accepts integers of at least ``least``."""

    def integer(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"expected a number of at least {least}, not {text!r}")
        return int(text)

    return integer


def _number(text: str) -> float:
    return int(text) if text.lstrip("-").isdigit() else float(text)
