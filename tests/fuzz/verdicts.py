"""Judges a generated kernel under the flag. No kernel is excused because stock TVM races in it."""

import re
import warnings
from functools import partial

import numpy as np
import tvm

from tvm_smem_merge import CheckError, check
from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.passes.lowering import as_target, device_functions, lower, source_of
from tvm_smem_merge.passes.module import collecting

from ..helpers.kit import config

CANNOT_LOWER = "TVM cannot lower it"
SYNC = 'T.tvm_storage_sync("shared")'
GLOBAL_SYNC = f"{SYNC}  # for global memory"
"""A barrier that orders global memory. That is the author's task, so it is never taken out."""
RACES = "read-after-write", "write-after-read", "write-after-write"
# TVM's simplifier takes integers never to wrap, and it widens a buffer of fp8 or bfloat16 but not
# each view of it. Its own outputs then mean nothing, so only other findings count.
_MISCOMPILED = {
    "out-of-bounds": "TVM sends a load out of bounds",
    "undefined": "TVM's own build reads what was never written",
}
EXPECTED_WARNINGS = "an index expands|.* stages would"


def without_thread_sync():
    """Return a context in which TVM places no barriers, and so does not abort for want of one."""
    return tvm.transform.PassContext(disabled_pass=["s_tir.ThreadSync"])


def cannot_lower(trial):
    """Return whether TVM fails on a trial's kernel for a reason that is not the pass's to mend."""
    try:
        with without_thread_sync():
            lowered = lower(trial.func, trial.target, getattr(trial, "config", {}))
            if not trial.target.startswith("gfx"):  # which needs ROCm's libraries
                source_of(lowered, device_functions(lowered), as_target(trial.target))
    except Exception:
        return True
    return False


def fault_against_tvm(trial, options, is_excused=lambda finding: False):
    """Return what is wrong under some options, by comparing with a build under no flag.

    Where stock TVM races or aborts, the reference is a build with no reuse and no ThreadSync.
    ``check`` runs that as the kernel is meant: each statement for all threads in turn.
    """
    run = partial(check, trial.func, trial.target, trial.arguments)
    try:
        reference = run({})
    except CheckError:
        reference = None
    if reference is None or any(finding.kind in RACES for finding in reference.findings):
        if cannot_lower(trial):
            return CANNOT_LOWER
        trial.tally = ["stock TVM races or aborts"]
        with without_thread_sync():
            reference = run({"tirx.disable_storage_rewrite": True})
    if miscompiled := {finding.kind for finding in reference.findings} & _MISCOMPILED.keys():
        trial.tally = [_MISCOMPILED[kind] for kind in miscompiled]
        return fault_of(trial, options, {}, lambda f: f.kind in miscompiled or is_excused(f))
    return fault_of(trial, options, dict(enumerate(reference.outputs)), is_excused)


def mostly_without_barriers(script, seed):
    """Return a script, for three seeds in four without the barriers that it has."""
    return re.sub(rf"{re.escape(SYNC)}(?!  #)", "T.evaluate(0)", script) if seed % 4 else script


def fault_of(trial, options, expected, is_excused=lambda finding: False):
    """Return what is wrong under some options: nothing, CANNOT_LOWER, or a description.

    ``expected`` has the right value of some arguments, by position. The trial gets the
    ``outcomes`` of its kernels.
    """
    trial.outcomes, given = [], config(**options) | getattr(trial, "config", {})
    with warnings.catch_warnings(), collecting() as trial.outcomes:
        warnings.simplefilter("error", MergeWarning)
        warnings.filterwarnings("ignore", EXPECTED_WARNINGS, MergeWarning)
        try:
            result = check(trial.func, trial.target, trial.arguments, given)
        except Exception as error:
            return CANNOT_LOWER if cannot_lower(trial) else f"{type(error).__name__}: {error}"[:500]
    if findings := [finding for finding in result.findings if not is_excused(finding)]:
        return str(findings[0])
    is_right = all(_is_same(result.outputs[i], want) for i, want in expected.items())
    return "" if is_right else "wrong output"


def _is_same(actual, expected):
    """Return whether two arrays are equal, or have the same bits, as NaNs may."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    return np.array_equal(actual, expected) or actual.tobytes() == expected.tobytes()
