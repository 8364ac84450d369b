"""Builds each kernel's candidates, drops the wrong ones, and keeps the fastest."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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
from ..pipeline import lowering
from ..pipeline.passes import collecting
from ..recursion import deep_recursion
from . import timing
from .gpu import Gpu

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


@dataclass
class Trial:
    """One candidate for a kernel. Unless it has a ``fault``, it is timed."""

    kernel: str
    candidate: str
    fault: str = ""
    seconds: float = 0
    is_kept: bool = False


@dataclass
class Tuning:
    """The options that won, and all that was tried."""

    options: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)


def autotune(
    mod: Any,
    target: Any,
    arguments: Arguments | Mapping[str, Arguments] | None = None,
    config: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Time each kernel's candidates on the GPU, and return options for ``tir.MergeSharedMemory``.

    ``arguments`` are numpy arrays and numbers; for several functions, by the function's name.
    Those that are left out are made up. See docs/speed.md.
    """
    target = lowering.as_target(target)
    gpu = Gpu(target)
    return tune(lowering.functions_of(mod, target), target, gpu, arguments, config).options


@deep_recursion()
def tune(
    functions: Mapping[str, Any],
    target: Any,
    gpu: Gpu,
    arguments: Arguments | Mapping[str, Arguments] | None = None,
    config: Mapping[str, Any] | None = None,
    sizes: Mapping[str, float] | None = None,
) -> Tuning:
    """A function's kernels are tuned in turn, each by the time of the whole function."""
    given = _by_function(arguments, functions)
    config = {**tvm.transform.PassContext.current().config, **(config or {}), FLAG: True}
    tuned = {"optimize", "merge", "kernels", *OPTIMIZATIONS}
    common = {k: plain(v) for k, v in config.get(OPTIONS, {}).items() if k not in tuned}
    tuning = Tuning({**common, "kernels": {}})
    for done, (name, func) in enumerate(functions.items(), 1):
        with collecting() as outcomes:
            lowering.lower(func, target, {**config, OPTIONS: common})
        if not (kernels := [each.given.kernel.name for each in outcomes if each.given.sizes]):
            continue
        if name not in given and (parameter := _needs_real_data(func)):
            warn(f"{name!r} is not tuned: give its arguments, as {parameter!r} cannot be made up")
            continue
        inputs = (
            given[name] if name in given else seeded_arguments(func, 0, sizes or {}, FOR_TIMING)
        )
        contest, chosen = _Contest(name, func, target, gpu, inputs, config), dict[str, Any]()
        for kernel in kernels:
            candidates = CANDIDATES | (FLAG_OFF if kernel == kernels[-1] else {})
            options = {
                k: {**common, "kernels": {**chosen, kernel: v}} for k, v in candidates.items()
            }
            trials = contest.run(kernel, options, _progress(f"[{done}/{len(functions)}] {kernel}"))
            tuning.trials += trials
            if own := next(candidates[each.candidate] for each in trials if each.is_kept):
                chosen[kernel] = {**own}
        tuning.options["kernels"] |= chosen
    return tuning


class _Contest:
    """The builds of one function. The first that is tried gives the right outputs."""

    def __init__(
        self, name: str, func: Any, target: Any, gpu: Gpu, inputs: Arguments, config: dict[str, Any]
    ) -> None:
        self.name, self.mod, self.target = name, tvm.IRModule({name: func}), target
        self.gpu, self.inputs, self.config = gpu, inputs, config
        self.expected: list[Any] | None = None

    def run(
        self, kernel: str, candidates: Mapping[str, Any], say: Callable[[str], None]
    ) -> list[Trial]:
        trials, libs, seen = list[Trial](), list[Any](), set[int]()
        for candidate, options in candidates.items():
            say(f"building {candidate}")
            try:
                for lib in self._unless_seen({**self.config, OPTIONS: options}, seen):
                    trials.append(Trial(kernel, candidate, self._fault(lib)))
                    libs += [] if trials[-1].fault else [lib]
            except (RuntimeError, ValueError) as error:
                if not trials:
                    raise
                trials.append(
                    Trial(kernel, candidate, f"fails: {str(error).strip().splitlines()[0]}")
                )
        say(f"timing {len(libs)} builds")
        uploaded, timed = self.gpu.upload(self.inputs), [each for each in trials if not each.fault]
        times = timing.interleaved([self.gpu.timer(lib, self.name, uploaded) for lib in libs])
        for trial, row in zip(timed, times, strict=True):
            trial.seconds = float(np.median(row))
        timed[timing.winner(times)].is_kept = True
        return trials

    def _unless_seen(self, config: dict[str, Any], seen: set[int]) -> Iterator[Any]:
        """Yield a build, unless an earlier candidate came out the same."""
        kernels = lowering.device_functions(lowering.lower(self.mod, self.target, config))
        if (
            digest := tvm_ffi.structural_hash([each.body for each in kernels.values()], True)
        ) not in seen:
            seen.add(digest)
            yield lowering.build(self.mod, self.target, config)

    def _fault(self, lib: Any) -> str:
        outputs = self.gpu.outputs(lib, self.name, self.inputs)
        self.expected = outputs if self.expected is None else self.expected
        return "" if timing.agree(outputs, self.expected) else "its output differs"


def _progress(prefix: str) -> Callable[[str], None]:
    return lambda doing: print(f"{prefix}: {doing}", file=sys.stderr, flush=True)


def _by_function(
    arguments: Arguments | Mapping[str, Arguments] | None, functions: Mapping[str, Any]
) -> Mapping[str, Arguments]:
    if arguments is not None and not isinstance(arguments, Mapping):
        if len(functions) != 1:
            raise ValueError(f"give the arguments by function, as there are {len(functions)}")
        arguments = dict.fromkeys(functions, arguments)
    for name in (each for each in arguments or () if each not in functions):
        hint = f"Did you mean {nearest(name, functions)!r}?"
        raise ValueError(f"there are arguments for {name!r}, but no such function. {hint}")
    return arguments or {}


def _needs_real_data(func: Any) -> str:
    """Integers that are read may be indices, and random ones could take a GPU out of bounds."""
    loaded = {load.source for load in tree.find_all(func.body, ir.TensorLoad)}
    for parameter in func.params:
        if isinstance(parameter.ty, ir.PointerType):
            return str(parameter.name)
        if tree.is_buffer(parameter):
            dtype = parameter.ty.dtype.dtype
            if dtype.bits == 4 or (str(dtype) in ("int32", "int64") and parameter in loaded):
                return str(parameter.name)
    return ""
