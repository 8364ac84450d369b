"""Makes the changes that the options ask for, in order, and notes why each was made or refused."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from ..devices import Device
from ..options import SWITCHES, Options
from ..tir import tree
from ..tir.accesses import Aliases, survey
from ..tir.facts import Facts
from ..tir.instructions import instruction_for
from ..tir.nests import kept_rolled
from ..tir.relayout import relaid
from ..tir.samples import Sampler
from ..tir.scan import scan
from ..tir.sizes import is_symbolic, size_in_bytes
from ..tir.tree import Stmt, Var
from . import banks, coalescing, direct, traffic
from .traffic import Count

BANKS, COALESCE, DIRECT = SWITCHES


@dataclass(frozen=True)
class Note:
    """``buffer`` is the position of a shared buffer among the kernel's."""

    option: str
    buffer: int
    made: bool
    reason: str


@dataclass
class Tuned:
    """``growth`` has the bytes that each buffer gained."""

    stmt: Stmt
    notes: list[Note] = field(default_factory=list)
    growth: dict[int, int] = field(default_factory=dict)


class Study:
    """One version of a kernel, analysed. Its block must be of constant size."""

    def __init__(self, stmt: Stmt, aliases: Aliases) -> None:
        self.stmt, self.aliases = stmt, aliases
        self.survey = survey(stmt, scan(stmt), aliases)
        self.facts, self.sampler = Facts(self.survey), Sampler(self.survey)
        self.buffers = [each.buffer for each in self.survey.outline.allocations]
        self.positions = {buffer: position for position, buffer in enumerate(self.buffers)}

    def edited(self, edits: Iterable[tuple[tree.Path, tree.Edit]]) -> Study:
        edits = list(edits)
        return Study(tree.edited(self.stmt, edits), self.aliases) if edits else self

    @cached_property
    def counts(self) -> dict[Var, Count]:
        """By buffer, shared or global."""
        buffers = dict.fromkeys(access.buffer for access in self.survey.accesses)
        return {buffer: traffic.count(self.survey.of(buffer), self.sampler) for buffer in buffers}

    def choice(self, buffer: Var, may_grow: bool) -> banks.Choice:
        size = 0 if is_symbolic(buffer) else size_in_bytes(buffer, self.stmt)
        if not (accesses := self.survey.of(buffer)):
            return banks.Choice(None, Count(), self.survey.obstacles.get(buffer, "it is not used"))
        phases = traffic.phases(accesses, self.sampler)
        return banks.choose(accesses, phases, size, self.facts, may_grow)


def tune(study: Study, device: Device, options: Options, fixed: Collection[int]) -> Tuned:
    """The buffers at the ``fixed`` positions may not grow."""
    tuner = _Tuner(study, fixed)
    instruction = instruction_for(device)
    to_lay_out = set(study.buffers if options.avoid_bank_conflicts else ())
    if options.coalesce_copies:
        tuner.coalesce(device, options)
        # So that curing strides makes no conflicts.
        to_lay_out |= {
            b for b in tuner.remapped if tuner.study.counts[b].excess > study.counts[b].excess
        }
    if options.direct_copies:
        conversion = direct.convert(tuner.study.facts, instruction)
        tuner.copy_directly(conversion, instruction.name if instruction else "")
    return tuner.lay_out(to_lay_out)


def with_strided_copies_rolled(study: Study, device: Device, options: Options) -> Stmt:
    """For a kernel that is yet to be unrolled. An unrolled copy could not be shared out anew."""
    remaps = _Tuner(study, fixed=()).coalesce(device, options)
    return tree.edited(study.stmt, [(remap.path, kept_rolled) for remap in remaps if remap.edit])


class _Tuner:
    def __init__(self, study: Study, fixed: Collection[int]) -> None:
        self.study, self.fixed, self.notes = study, fixed, dict[Note, None]()
        self.remapped: set[Var] = set()

    def _note(self, option: str, buffer: Var, made: bool, reason: str) -> None:
        self.notes[Note(option, self.study.positions[buffer], made, reason)] = None

    def _choice(self, study: Study, buffer: Var) -> banks.Choice:
        return study.choice(buffer, may_grow=study.positions[buffer] not in self.fixed)

    def _conflicts(self, study: Study, buffer: Var, laid_out: bool) -> float:
        return (self._choice(study, buffer).wavefronts if laid_out else study.counts[buffer]).excess

    def coalesce(self, device: Device, options: Options) -> list[coalescing.Remap]:
        old, spared = self.study, set[tree.Path]()
        if options.direct_copies:  # a loop that becomes one direct copy is strided no longer
            spared = direct.convert(old.facts, instruction_for(device)).widened
        remaps = coalescing.remaps(old.stmt, old.facts, old.sampler, spared)
        while True:
            new = old.edited((remap.path, remap.edit) for remap in remaps if remap.edit)
            changed = {buffer for remap in remaps if remap.edit for buffer in remap.buffers}
            harmed = {
                buffer
                for buffer in changed
                if self._conflicts(new, buffer, laid_out=True)
                > self._conflicts(old, buffer, options.avoid_bank_conflicts)
            }
            if not harmed:
                break
            reason = "it would make bank conflicts that no layout cures"
            remaps = [
                coalescing.Remap(r.buffers, reason) if r.edit and r.buffers & harmed else r
                for r in remaps
            ]
        for remap in remaps:
            for buffer in sorted(remap.buffers, key=old.positions.__getitem__):
                made = "neighbouring threads now take neighbouring addresses"
                self._note(COALESCE, buffer, bool(remap.edit), remap.reason or made)
        self.study, self.remapped = new, changed
        return remaps

    def copy_directly(self, conversion: direct.Conversion, name: str) -> None:
        for buffer, sizes in conversion.sizes.items():
            chunks = " and ".join(map(str, sorted(sizes)))
            self._note(DIRECT, buffer, True, f"filled by {name}, {chunks} bytes at a time")
        for buffer, reason in conversion.refusals.items():
            self._note(DIRECT, buffer, False, reason)
        self.study = self.study.edited(conversion.edits)

    def lay_out(self, buffers: Collection[Var]) -> Tuned:
        study, layouts, growth = self.study, {}, {}
        for buffer in (each for each in study.buffers if each in buffers):
            layout, _, reason = self._choice(study, buffer)
            self._note(BANKS, buffer, bool(layout), str(layout or reason))
            if layout:
                layouts[buffer], size = layout, size_in_bytes(buffer, study.stmt)
                if layout.size(size) > size:
                    growth[study.positions[buffer]] = layout.size(size) - size
        stmt = relaid(study.stmt, study.survey, layouts) if layouts else study.stmt
        return Tuned(stmt, list(self.notes), growth)
