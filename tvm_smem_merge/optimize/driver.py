"""Makes the changes that the options ask for, in order, and notes why each was made or refused."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ..devices import Device
from ..ir import tree
from ..ir.tree import Stmt, Var
from ..options import SWITCHES, Options
from . import coalescing, direct
from .analyzed import AnalyzedKernel
from .coalescing import Remap
from .instructions import instruction_for
from .nests import kept_rolled
from .relayout import relaid

BANKS, COALESCE, DIRECT = SWITCHES


@dataclass(frozen=True)
class Note:
    """``buffer`` is the position of a shared buffer among the kernel's."""

    option: str
    buffer: int
    made: bool
    reason: str


@dataclass(frozen=True)
class Tuned:
    """``growth`` has the bytes that each buffer gained."""

    stmt: Stmt
    notes: list[Note]
    growth: dict[int, int]


def tune(given: AnalyzedKernel, device: Device, options: Options, fixed: Collection[int]) -> Tuned:
    """The buffers at the ``fixed`` positions may not grow."""
    study, notes, to_lay_out = given, list[Note](), set[Var]()
    if options.coalesce_copies:
        study, remaps = _coalesced(given, device, options, fixed)
        notes += _remap_notes(given, remaps)
        # So that curing strides makes no conflicts.
        to_lay_out = {b for b in _remapped(remaps) if study.count(b).excess > given.count(b).excess}
    stmt = study.stmt
    if options.direct_copies:
        conversion = direct.convert(study.facts, instruction_for(device))
        notes += (Note(DIRECT, given.positions[b], *why) for b, why in conversion.verdicts)
        stmt = tree.edited(stmt, conversion.edits)
        if conversion.widened:  # other direct copies touch just what the stores did
            study = study.of(stmt)
    layouts, growth = {}, {}
    for buffer, position in study.positions.items():
        if options.avoid_bank_conflicts or buffer in to_lay_out:
            layout, _, reason = study.choice(buffer, position not in fixed)
            notes.append(Note(BANKS, position, bool(layout), str(layout or reason)))
            if layout:
                layouts[buffer], size = layout, study.size(buffer)
                growth[position] = layout.size(size) - size
    stmt = relaid(stmt, study.survey, layouts) if layouts else stmt
    return Tuned(stmt, [*dict.fromkeys(notes)], {i: more for i, more in growth.items() if more})


def with_strided_copies_rolled(study: AnalyzedKernel, device: Device, options: Options) -> Stmt:
    """For a kernel that is yet to be unrolled. An unrolled copy could not be shared out anew."""
    _, remaps = _coalesced(study, device, options, fixed=())
    paths = dict.fromkeys(remap.path for remap in remaps if remap.edits)
    return tree.edited(study.stmt, [(path, kept_rolled) for path in paths])


def _coalesced(
    old: AnalyzedKernel, device: Device, options: Options, fixed: Collection[int]
) -> tuple[AnalyzedKernel, list[Remap]]:
    def conflicts(study: AnalyzedKernel, buffer: Var, laid_out: bool) -> float:
        if not laid_out:
            return study.count(buffer).excess
        return study.choice(buffer, study.positions[buffer] not in fixed).wavefronts.excess

    def is_harmed(buffer: Var) -> bool:
        if not (left := conflicts(new, buffer, laid_out=True)):
            return False
        return left > conflicts(old, buffer, options.avoid_bank_conflicts)

    strided = coalescing.strided(old)
    if strided and options.direct_copies:  # a loop that becomes one direct copy is strided no more
        widened = direct.convert(old.facts, instruction_for(device)).widened
        strided = [each for each in strided if each.transfer.accesses[0].path not in widened]
    remaps = coalescing.remaps(old, strided)
    while True:
        new = old.of(tree.edited(old.stmt, [edit for r in remaps for edit in r.edits]))
        if not (harmed := set(filter(is_harmed, _remapped(remaps)))):
            return new, remaps
        reason = "it would make bank conflicts that no layout cures"
        remaps = [Remap(r.buffers, reason) if r.edits and r.buffers & harmed else r for r in remaps]


def _remapped(remaps: list[Remap]) -> set[Var]:
    return {buffer for remap in remaps if remap.edits for buffer in remap.buffers}


def _remap_notes(study: AnalyzedKernel, remaps: list[Remap]) -> Iterator[Note]:
    for remap in remaps:
        reason = remap.reason or "neighbouring threads now take neighbouring addresses"
        for position in sorted(study.positions[buffer] for buffer in remap.buffers):
            yield Note(COALESCE, position, bool(remap.edits), reason)
