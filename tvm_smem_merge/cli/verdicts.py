"""What the ``check`` command finds for one function, as text and as JSON."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import tvm

from ..config import FLAG, STOCK_FLAG
from ..pipeline.passes import unoptimized
from ..report.text import counted
from ..simulate.findings import Finding, Result, Unreached

_NO_LIMIT = 1 << 30


@dataclass
class Verdict:
    """What was found for one function. With an ``error``, it was not run."""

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
    def is_well(self) -> bool:
        return not (self.findings or self.differing or self.build_error or self.error)

    def lines(self, named: bool) -> Iterator[str]:
        """Yield the findings, and last the verdict."""
        yield from (f"{finding}\n" for finding in self.findings)
        if self.findings and self.has_findings_unmerged:
            yield "There are findings without the merge too: look to the kernel, or to its inputs."
        if self.unreached:
            yield "These accesses to shared memory were never reached, and so are not checked:"
            yield from (f"  | {each}" for each in self.unreached)
        outputs = f"{', '.join(self.differing)} not as" if self.differing else "the outputs are as"
        builds = [words for words, names in self.compared.items() if names] or self.compared
        words = f"{counted(len(self.findings), 'finding')}; {outputs} in {' and in '.join(builds)}"
        if self.unreached:
            words += f"; {counted(len(self.unreached), 'statement')} not reached"
        if self.build_error:
            words = f"with the merge, the kernel does not build: {self.build_error}"
        grade = "NOT CHECKED" if self.error else "ok" if self.is_well else "FAILED"
        yield f"{grade}{f' {self.function}' * named}: {self.error or words}"


def judged(
    name: str,
    func: Any,
    buffers: Sequence[str],
    run: Callable[[Mapping[str, Any]], Result],
    switches: Mapping[str, Any],
) -> Verdict:
    """Run a function under ``switches``, and compare its outputs with those of two other builds.

    In one, each of its shared ``buffers`` has bytes of its own. That build is made by our own pass,
    so it could share our faults, and the other is stock TVM's with the flag off.
    """
    apart = run(unoptimized({}, pools={each: each for each in buffers}, limit_bytes=_NO_LIMIT))
    try:
        merged = run(switches)
    except tvm.error.InternalError as error:
        return Verdict(name, build_error=str(error).splitlines()[0])
    baselines = {"the unmerged build": apart}
    if stock := _sound_stock_run(run):
        baselines["stock TVM"] = stock
    differing = {words: _differing(func, merged, result) for words, result in baselines.items()}
    # An optimisation's fall-backs are not the user's code.
    return Verdict(name, merged.findings, apart.unreached, differing, bool(apart.findings))


def _sound_stock_run(run: Callable[[Mapping[str, Any]], Result]) -> Result | None:
    """Return the run of stock TVM's build, unless it cannot be built or has a fault.

    A kernel that takes too many bytes without the merge still computes the right outputs.
    """
    try:
        result = run({FLAG: False, STOCK_FLAG: False})
    except (RuntimeError, ValueError):
        return None
    return result if all(each.kind == "invalid-launch" for each in result.findings) else None


def _differing(func: Any, first: Result, second: Result) -> list[str]:
    """Return the names of the parameters whose outputs differ in any bit."""
    triples = zip(func.params, first.outputs, second.outputs, strict=True)
    return [p.name for p, a, b in triples if np.asarray(a).tobytes() != np.asarray(b).tobytes()]


def as_json(verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """Findings and unreached statements are listed for all functions together."""
    document: dict[str, Any] = {"ok": all(each.is_well for each in verdicts)}
    document |= {"findings": [], "unreached": [], "functions": []}
    for each in verdicts:
        for finding in each.findings:
            span = [finding.bytes.start, finding.bytes.stop]
            document["findings"].append(
                {"function": each.function, **asdict(finding), "bytes": span}
            )
        document["unreached"] += ({"function": each.function, **asdict(u)} for u in each.unreached)
        error = each.error or each.build_error or None
        row = {
            "name": each.function,
            "ok": each.is_well,
            "differing": each.differing,
            "error": error,
        }
        document["functions"].append(row)
    return document
