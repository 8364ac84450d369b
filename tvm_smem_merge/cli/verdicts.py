"""The ``check`` command's verdict on one function, and its text and JSON forms."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import tvm

from ..config import FLAG, STOCK_FLAG
from ..passes.failures import one_line
from ..passes.module import unoptimized
from ..report.text import counted
from ..simulate.findings import Finding, Result, Unreached

_NO_LIMIT = 1 << 30


@dataclass
class Verdict:
    """The result of checking one function.

    ``error`` says why it could not be checked, and ``build_error`` why the merged build failed.
    """

    function: str
    findings: Sequence[Finding] = ()
    unreached: Sequence[Unreached] = ()
    compared: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each build that it was compared with, the outputs that differ."""
    has_findings_unmerged: bool = False
    build_error: str = ""
    error: str = ""

    @property
    def differing(self) -> list[str]:
        """The outputs that differ from those of any other build."""
        return list(dict.fromkeys(name for names in self.compared.values() for name in names))

    @property
    def passed(self) -> bool:
        """Whether the function was checked, with no findings and no differing outputs."""
        return not (self.findings or self.differing or self.build_error or self.error)

    def lines(self, named: bool) -> Iterator[str]:
        """Yield the findings, and then the verdict. ``named`` adds the function's name to it."""
        yield from (f"{finding}\n" for finding in self.findings)
        if self.findings and self.has_findings_unmerged:
            yield "There are findings without the merge too: check the kernel and its inputs."
        if self.unreached:
            yield "These accesses to shared memory were never reached, and so are not checked:"
            yield from (f"  | {statement}" for statement in self.unreached)
        grade = "ok" if self.passed else "FAILED"
        if self.error:
            grade = "NOT CHECKED"
        name = f" {self.function}" if named else ""
        yield f"{grade}{name}: {self._explanation()}"

    def _explanation(self) -> str:
        if self.error:
            return self.error
        if self.build_error:
            return f"with the merge, the kernel does not build: {self.build_error}"
        parts = [counted(len(self.findings), "finding")]
        if self.differing:
            builds = " and ".join(build for build, names in self.compared.items() if names)
            verb = "differs" if len(self.differing) == 1 else "differ"
            parts.append(f"{', '.join(self.differing)} {verb} from {builds}")
        else:
            parts.append(f"the outputs are as in {' and in '.join(self.compared)}")
        if self.unreached:
            parts.append(f"{counted(len(self.unreached), 'statement')} not reached")
        return "; ".join(parts)


def check_function(
    name: str,
    func: Any,
    buffers: Sequence[str],
    run: Callable[[Mapping[str, Any]], Result],
    switches: Mapping[str, Any],
) -> Verdict:
    """Run a function under ``switches``, and compare its outputs with those of two other builds.

    In the unmerged build, none of the shared ``buffers`` shares bytes with another. Our own pass
    makes that build, so it could have the same bugs as the merged one. The second comparison is
    therefore with stock TVM, with the flag off.
    """
    unmerged = run(
        unoptimized({}, pools={buffer: buffer for buffer in buffers}, limit_bytes=_NO_LIMIT)
    )
    try:
        merged = run(switches)
    except tvm.error.InternalError as error:
        return Verdict(name, build_error=one_line(error))
    baselines = {"the unmerged build": unmerged}
    if stock := _sound_stock_run(run):
        baselines["stock TVM"] = stock
    differing = {build: _differing(func, merged, result) for build, result in baselines.items()}
    # Unreached statements come from the unmerged run, as optimisations add fallback code.
    return Verdict(name, merged.findings, unmerged.unreached, differing, bool(unmerged.findings))


def _sound_stock_run(run: Callable[[Mapping[str, Any]], Result]) -> Result | None:
    """Return the run of stock TVM's build, unless it cannot be built or has a fault.

    A kernel that takes too many bytes without the merge still computes the right outputs.
    """
    try:
        result = run({FLAG: False, STOCK_FLAG: False})
    except (RuntimeError, ValueError):
        return None
    return result if all(finding.kind == "invalid-launch" for finding in result.findings) else None


def _differing(func: Any, first: Result, second: Result) -> list[str]:
    """Return the names of the parameters whose outputs differ in any bit."""
    triples = zip(func.params, first.outputs, second.outputs, strict=True)
    return [p.name for p, a, b in triples if np.asarray(a).tobytes() != np.asarray(b).tobytes()]


def as_json(verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """Return the verdicts as one JSON document.

    The findings of all functions share one list, and so do their unreached statements.
    """
    document: dict[str, Any] = {"ok": all(verdict.passed for verdict in verdicts)}
    document |= {"findings": [], "unreached": [], "functions": []}
    for verdict in verdicts:
        for finding in verdict.findings:
            span = [finding.bytes.start, finding.bytes.stop]
            document["findings"].append(
                {"function": verdict.function, **asdict(finding), "bytes": span}
            )
        document["unreached"] += (
            {"function": verdict.function, **asdict(u)} for u in verdict.unreached
        )
        error = verdict.error or verdict.build_error or None
        row = {
            "name": verdict.function,
            "ok": verdict.passed,
            "differing": verdict.differing,
            "error": error,
        }
        document["functions"].append(row)
    return document
