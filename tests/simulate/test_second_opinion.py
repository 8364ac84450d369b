"""check and Oclgrind must agree, on sound plans and on broken ones."""

import pytest

from tvm_smem_merge import check

from ..fuzz.trial import Trial
from ..fuzz.verdicts import CANNOT_LOWER
from ..helpers import oclgrind
from ..helpers.breakages import no_barriers, no_verifiers
from ..helpers.kit import ON, needs, source


@needs("oclgrind-kernel")
@pytest.mark.parametrize("broken", [False, True])
def test_oclgrind_sees_the_same_races(broken, monkeypatch, tmp_path):
    if broken:
        no_verifiers(monkeypatch)
        no_barriers(monkeypatch)
    ours, theirs = [], []
    for trial in (Trial(seed, target="opencl") for seed in range(30)):
        if trial.fault() == CANNOT_LOWER:
            continue
        findings = check(trial.func, "opencl", trial.arguments, ON).findings
        arguments = dict(zip("AXn", trial.arguments, strict=True))
        outputs, complaints = oclgrind.run(
            source(trial.func, ON, "opencl"), trial.shape, arguments, tmp_path
        )
        ours.append(any("-after-" in finding.kind for finding in findings))
        theirs.append("data race" in complaints)
        if not broken:
            assert (findings, complaints, outputs["X"]) == ([], "", trial.expected.tolist())
    assert ours == theirs
    assert len(ours) > 25 and any(ours) == broken
