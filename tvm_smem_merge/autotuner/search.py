"""Builds each kernel's candidates, drops the wrong ones, and keeps the fastest."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir

from ..config import FLAG, FOR_TIMING, OPTIONS
from ..errors import nearest, warn
from ..inputs import seeded_arguments
from ..ir import tree
from ..options import OPTIMIZATIONS, plain
from ..passes import lowering
from ..passes.trials import lowered_with_outcomes
from ..recursion import deep_recursion
from . import timing
from .machine import require_gpu
from .worker import CandidateError, Worker, summary_of

Arguments = Sequence[Any]
CANDIDATES: dict[str, dict[str, Any]] = {
    "the flag alone": {},
    "occupancy": {"policy": "occupancy"},
    "optimize": {"optimize": True},
    "layouts": {"avoid_bank_conflicts": True},
    "no pipeline": {"optimize": True, "pipeline_stages": 1},
    **{f"{n} stages": {"optimize": True, "pipeline_stages": n} for n in (2, 3, 4)},
}
FLAG_OFF = {"flag off": {"merge": False}}
_RACE_ADVICE = "The kernel may race: run `tvm-smem-merge check` on it"
_INDEX_TYPES = "int32", "int64", "uint32", "uint64"


@dataclass
class Trial:
    """The result of one candidate for a kernel: a ``fault``, or else its time."""

    kernel: str
    candidate: str
    fault: str = ""
    seconds: float = 0
    is_kept: bool = False


@dataclass
class Tuning:
    """The best options, and the trials that led to them."""

    options: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)


def autotune(
    mod: Any,
    target: Any,
    arguments: Arguments | Mapping[str, Arguments] | None = None,
    config: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Time each kernel's candidates on the GPU, and return options for ``tir.MergeSharedMemory``.

    ``arguments`` is a list of numpy arrays and numbers or, for several functions, a dict of such
    lists by function name. A function with no arguments given runs on random ones. See
    docs/speed.md.
    """
    target = lowering.as_local_target(target)
    return tune(lowering.functions_of(mod, target), target, arguments, config).options


@deep_recursion()
def tune(
    functions: Mapping[str, Any],
    target: Any,
    arguments: Arguments | Mapping[str, Arguments] | None = None,
    config: Mapping[str, Any] | None = None,
    sizes: Mapping[str, float] | None = None,
) -> Tuning:
    """Tune each function's kernels in turn, timing the whole function for each candidate.

    A function whose baseline fails is skipped with a warning, unless no function can be tuned.
    """
    require_gpu(target)
    given = _by_function(arguments, functions)
    config = {**tvm.transform.PassContext.current().config, **(config or {}), FLAG: True}
    tuned = {"optimize", "merge", "kernels", *OPTIMIZATIONS}
    common = {k: plain(v) for k, v in config.get(OPTIONS, {}).items() if k not in tuned}
    config[OPTIONS] = common
    # All are lowered first, so that one which does not fit is reported before any time is spent.
    kernels = {name: _kernels_of(func, target, config) for name, func in functions.items()}
    tuning, failures = Tuning({**common, "kernels": {}}), []
    for number, (name, func) in enumerate(functions.items(), 1):
        if not kernels[name]:
            continue
        if name not in given and (parameter := _needs_real_data(func)):
            warn(f"{name!r} is not tuned: give its arguments, as {parameter!r} cannot be made up")
            continue
        inputs = (
            given[name] if name in given else seeded_arguments(func, 0, sizes or {}, FOR_TIMING)
        )
        with closing(Worker(func, target, inputs)) as worker:
            search = _Search(func, target, config, worker)
            try:
                for kernel in kernels[name]:
                    candidates = dict(CANDIDATES)
                    if kernel == kernels[name][-1]:
                        # This turns the merge off for the whole function, so it is tried last.
                        candidates |= FLAG_OFF
                    progress = _progress(f"[{number}/{len(functions)}] {kernel}")
                    tuning.trials += search.tune_kernel(kernel, candidates, progress)
            except CandidateError as error:
                failures.append(f"{name!r} cannot be tuned, as its baseline fails: {error}")
        tuning.options["kernels"] |= search.chosen
    if failures and not tuning.trials:
        raise RuntimeError("; ".join(failures))
    for failure in failures:
        warn(failure)
    return tuning


def _kernels_of(func: Any, target: Any, config: Mapping[str, Any]) -> list[str]:
    """Return the names of a function's kernels that have shared buffers."""
    _, outcomes = lowered_with_outcomes(func, target, config, warns=True)
    return [outcome.given.kernel.name for outcome in outcomes if outcome.given.sizes]


class _Search:
    """Chooses options for the kernels of one function.

    Each kernel's first candidate is its baseline. The first kernel's baseline gives the expected
    outputs, which every later build must match.
    """

    def __init__(self, func: Any, target: Any, config: dict[str, Any], worker: Worker) -> None:
        self.func, self.target, self.config, self.worker = func, target, config, worker
        self.chosen: dict[str, Any] = {}
        self.expected: list[Any] | None = None

    def tune_kernel(
        self, kernel: str, candidates: Mapping[str, Any], progress: Callable[[str], None]
    ) -> list[Trial]:
        """Try the candidates and choose the best. Raise CandidateError if the baseline fails."""
        trials: list[Trial] = []
        seen: set[int] = set()
        correct: list[tuple[Trial, int]] = []
        differing: list[list[Any]] = []
        for candidate, kernel_options in candidates.items():
            progress(f"building {candidate}")
            options = {**self.config[OPTIONS], "kernels": {**self.chosen, kernel: kernel_options}}
            config, trial = {**self.config, OPTIONS: options}, Trial(kernel, candidate)
            try:
                if (digest := self._digest(config)) in seen:
                    continue
                seen.add(digest)
                build = self.worker.add(config)
                outputs = self.worker.outputs(build)
            except (RuntimeError, ValueError) as error:
                if not trials:
                    raise
                trial.fault = f"fails: {summary_of(error)}"
            else:
                if self.expected is None:
                    self.expected = outputs
                if timing.agree(outputs, self.expected):
                    correct.append((trial, build))
                elif not trials:
                    raise CandidateError(f"its output varies between runs. {_RACE_ADVICE}")
                else:
                    trial.fault = "its output differs"
                    differing.append(outputs)
            trials.append(trial)
        # The baseline is suspect if only it gives its outputs, or if others agree against it.
        is_baseline_alone = len(correct) == 1 and len(differing) > 0
        if is_baseline_alone or any(timing.agree(*pair) for pair in combinations(differing, 2)):
            warn(f"for {kernel!r}, other candidates disagree with the baseline. {_RACE_ADVICE}")
        progress(f"timing {len(correct)} builds")
        best = self._fastest(correct)
        best.is_kept = True
        if candidates[best.candidate]:
            self.chosen[kernel] = {**candidates[best.candidate]}
        return trials

    def _digest(self, config: dict[str, Any]) -> int:
        """Return a hash of the lowered kernels, so that identical builds are tried only once."""
        kernels = lowering.device_functions(lowering.lower(self.func, self.target, config))
        return tvm_ffi.structural_hash([kernel.body for kernel in kernels.values()], True)

    def _fastest(self, builds: Sequence[tuple[Trial, int]]) -> Trial:
        """Time the builds, and return the winner. A build that fails during timing is dropped."""
        trials = [trial for trial, _ in builds]

        def seconds(trial: Trial, build: int) -> float:
            if not trial.fault:
                try:
                    return self.worker.seconds(build)
                except CandidateError as error:
                    if trial is trials[0]:
                        raise
                    trial.fault = f"fails: {error}"
            return np.nan

        times = timing.interleaved([partial(seconds, *pair) for pair in builds])
        times = times[[not trial.fault for trial in trials]]
        timed = [trial for trial in trials if not trial.fault]
        for trial, row in zip(timed, times, strict=True):
            trial.seconds = float(np.median(row))
        return timed[timing.winner(times)]


def _progress(prefix: str) -> Callable[[str], None]:
    return lambda doing: print(f"{prefix}: {doing}", file=sys.stderr, flush=True)


def _by_function(
    arguments: Arguments | Mapping[str, Arguments] | None, functions: Mapping[str, Any]
) -> Mapping[str, Arguments]:
    """Return the given arguments by function, and refuse a name that no function has."""
    if arguments is not None and not isinstance(arguments, Mapping):
        if len(functions) != 1:
            raise ValueError(f"give the arguments by function, as there are {len(functions)}")
        arguments = dict.fromkeys(functions, arguments)
    for name in arguments or ():
        if name not in functions:
            hint = f"Did you mean {nearest(name, functions)!r}?"
            raise ValueError(f"there are arguments for {name!r}, but no such function. {hint}")
    return arguments or {}


def _needs_real_data(func: Any) -> str:
    """Return the name of a parameter that cannot be given random data, or "" if there is none.

    A raw pointer has no shape, and numpy has no 4-bit arrays. A buffer of 32-bit or 64-bit integers
    that is read may hold indices, and random ones could send the GPU out of bounds. A buffer counts
    as read if it is loaded, passed to a call, or matched by another buffer.
    """
    read: set[Any] = {load.source for load in tree.find_all(func.body, ir.TensorLoad)}
    read.update(arg for call in tree.find_all(func.body, ir.Call) for arg in call.args)
    for match in tree.find_all(func.body, tvm.s_tir.MatchBufferRegion):
        read.update(tree.find_all(match.source, ir.Var))
    for parameter in func.params:
        if isinstance(parameter.ty, ir.PointerType):
            return str(parameter.name)
        if tree.is_buffer(parameter):
            dtype = parameter.ty.dtype.dtype
            if dtype.bits == 4 or (str(dtype.with_lanes(1)) in _INDEX_TYPES and parameter in read):
                return str(parameter.name)
    return ""
