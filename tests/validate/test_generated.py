"""A quick share of the generators that aim at the rewrites. An objection is a failure in each."""

import os
from itertools import islice

import pytest

from tvm_smem_merge.optimize.copies import portability
from tvm_smem_merge.passes import emission

from ..fuzz.copies import CopyTrial
from ..fuzz.matrix import MatrixTrial
from ..fuzz.mutants import MutantTrial
from ..fuzz.products import ProductTrial
from ..fuzz.verdicts import CANNOT_LOWER
from ..helpers import breakages

FORCED = {"optimize": True, "direct_copies": True, "pipeline_stages": 2}


def faults(kind, seeds, count, **options):
    found = (kind(seed).fault(**options) for seed in seeds)
    return [*islice((fault for fault in found if fault != CANNOT_LOWER), count)]


@pytest.mark.parametrize(("first", "options"), [(0, {"optimize": True}), (30, FORCED)])
def test_copies_of_every_kind_are_right(first, options):
    assert faults(CopyTrial, range(first, first + 30), 20, **options) == [""] * 20


def test_products_are_right_when_rotated_and_widened(monkeypatch):
    breakages.every_rotation_pays(monkeypatch)
    trials = [*map(ProductTrial, range(8))]
    assert [trial.fault(**FORCED) for trial in trials] == [""] * 8
    assert {"rotated", "bytes at a time"} <= set().union(*(trial.made for trial in trials))


def test_mutants_of_real_kernels_are_right():
    assert faults(MutantTrial, range(20), 12, optimize=True) == [""] * 12


def test_what_builds_without_the_flag_builds_with_it():
    assert faults(MatrixTrial, range(40), 16) == [""] * 16


def test_a_crash_of_the_process_fails_the_matrix(monkeypatch):
    monkeypatch.setattr(emission, "emitted", lambda *_: os._exit(1))
    assert faults(MatrixTrial, range(10), 1) == ["it does not build with {}"]


def test_the_copies_catch_a_remapping_across_a_handover(monkeypatch):
    monkeypatch.setattr(portability, "_require_no_handover", lambda *_: None)
    trials = map(CopyTrial, range(200))
    exposed = (t for t in trials if any(k.handover and not k.is_parted for k in t.kernels))
    assert any("handover" in trial.fault(coalesce_copies=True) for trial in exposed)
