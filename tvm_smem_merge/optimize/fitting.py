"""Finds the fewest and cheapest remedies that bring a kernel's pool down far enough.

Remedies help only together, as the peak moves from one buffer to the next. So the search starts
with all of them, and does without each that it does not need.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import steps
from .choice import Score, choose
from .costs import Cost, Model, Oracles
from .results import Remedy, saving_and_price
from .step import Proposal, Step
from .versions import Version, Versions

# Each set of remedies that is tried takes a plan, whose time grows with the number of buffers.
# Sets are tried until so many buffers have been planned.
MAX_PLANNED_BUFFERS = 500
MAX_PRICED_REMEDIES = 8
"""Up to this many remedies are each described by their own saving, which takes a plan too."""

_Proposals = Sequence[Proposal[Any]]


class Remedies:
    """The remedies for one kernel. Each is named by its proposal for the original version."""

    def __init__(self, versions: Versions, oracles: Oracles, model: Model) -> None:
        self.versions, self.oracles, self.model = versions, oracles, model

    def offered(self, among: Iterable[Step[Any]] = steps.REMEDIES) -> list[Proposal[Any]]:
        """Return the changes that some steps propose."""
        return [each for step in among for each in self._changes(self.versions.original, step)]

    def needed(
        self, offered: _Proposals, excess: Callable[[int], int], kept: _Proposals = ()
    ) -> list[Proposal[Any]]:
        """Return the remedies to add to those that are ``kept``, for the pool's least excess."""

        def score(remedies: _Proposals) -> Score:
            return Score(excess(self.bytes([*kept, *remedies])), (), self._cycles(remedies))

        chosen = sorted(offered, key=lambda remedy: -self._cycles([remedy]))
        # Try to do without all, then without each half, and so on, the most costly first.
        buffers = len(self.versions.original.kernel.positions)
        pending, plans = [chosen], max(2, MAX_PLANNED_BUFFERS // buffers)
        while pending and (plans := plans - 1) >= 0:
            group = set(ordered := pending.pop())
            fewer = [remedy for remedy in chosen if remedy not in group]
            chosen = choose([fewer, chosen], score)
            if chosen is not fewer and len(group) > 1:
                pending += ordered[len(group) // 2 :], ordered[: len(group) // 2]
        return _strongest(sorted(chosen, key=offered.index))

    def version(self, remedies: _Proposals) -> Version:
        """Return the kernel with some remedies. Each step sees what the earlier ones have made."""
        version = original = self.versions.original
        chosen = set(remedies)
        for step in steps.REMEDIES if remedies else ():
            wanted = [each for each in self._changes(original, step) if each in chosen]
            if wanted and version is not original:
                same = {_summary(remedy) for remedy in wanted}
                wanted = [each for each in self._changes(version, step) if _summary(each) in same]
            version = self.versions.applied(version, step, _strongest(wanted))
        return version

    def bytes(self, remedies: _Proposals) -> int:
        """Return the size of the pool with some remedies."""
        return self.oracles(self.version(remedies).kernel).planned

    def described(self, chosen: _Proposals) -> list[Remedy]:
        """Return what each remedy does, and what that saves and costs."""
        remedies, is_few = list[Remedy](), len(chosen) <= MAX_PRICED_REMEDIES
        size, cycles = self.bytes(chosen), self._cycles(chosen)
        for remedy in chosen:
            others = [each for each in chosen if each is not remedy] if is_few else []
            effect = saving_and_price(self.bytes(others) - size, self._cycles(others), cycles)
            subject = "which" if is_few else f"which with {len(chosen) - 1} other changes"
            description = f"{remedy.verdicts[0].reason}, {subject} {effect}"
            remedies += (Remedy(position, description) for position in sorted(remedy.buffers))
        return remedies

    def _changes(self, version: Version, step: Step[Any]) -> list[Proposal[Any]]:
        return [each for each in self.versions.proposals(version, step) if each.change is not None]

    def _cycles(self, remedies: _Proposals) -> float:
        return self.model.estimate(sum((each.cost for each in remedies), Cost())).cycles()


def _strongest(remedies: _Proposals) -> list[Proposal[Any]]:
    """Return some remedies with only the last of any alternatives, which saves the most."""
    return [*{remedy.subject: remedy for remedy in remedies}.values()]


def _summary(remedy: Proposal[Any]) -> tuple[frozenset[int], str]:
    """Return what identifies a remedy in any version of the kernel."""
    return frozenset(remedy.buffers), remedy.verdicts[0].reason
