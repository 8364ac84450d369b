"""What the ``check`` command finds for one function, as text and as JSON."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import tvm

from ..pipeline.passes import unoptimized
from ..report.text import counted
from ..simulate.findings import Finding, Result, Unreached

_NO_LIMIT = 1 << 30


@dataclass
class Verdict:
    """``differing`` are the outputs that the merge changed. With an ``error``, it was not run."""

    function: str
    findings: Sequence[Finding] = ()
    unreached: Sequence[Unreached] = ()
    differing: Sequence[str] = ()
    has_findings_unmerged: bool = False
    build_error: str = ""
    error: str = ""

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
        words = f"{counted(len(self.findings), 'finding')}; {outputs} in the unmerged build"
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
    """Run a function with each of its shared ``buffers`` apart, and then under ``switches``."""
    apart = run(unoptimized({}, pools={each: each for each in buffers}, limit_bytes=_NO_LIMIT))
    try:
        merged = run(switches)
    except tvm.error.InternalError as error:
        return Verdict(name, build_error=str(error).splitlines()[0])
    pairs = zip(func.params, merged.outputs, apart.outputs, strict=True)
    differing = [p.name for p, a, b in pairs if np.asarray(a).tobytes() != np.asarray(b).tobytes()]
    # An optimisation's fall-backs are not the user's code.
    return Verdict(name, merged.findings, apart.unreached, differing, bool(apart.findings))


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
