"""The one rule by which alternatives are compared, wherever the optimiser has a choice."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from ..errors import refusal

T = TypeVar("T")

PAYS = 0.99
"""The model is rough, so an alternative wins only with less than this fraction of the time."""


class Score(NamedTuple):
    """How bad an alternative is. Each field matters only between those that tie on all before it.

    ``excess`` is the bytes over the limit, and ``unmet`` ranks how far it falls short of what the
    options demand.
    """

    excess: int = 0
    unmet: tuple[float, ...] = ()
    cycles: float = 0


def choose(alternatives: Sequence[T], score: Callable[[T], Score]) -> T:
    """Return the first alternative that no other clearly beats. List the simplest first."""
    if len(alternatives) == 1:
        return alternatives[0]
    scores = [*map(score, alternatives)]
    best = min(scores)
    pairs = zip(alternatives, scores, strict=True)
    return next(each for each, own in pairs if own._replace(cycles=PAYS * own.cycles) <= best)


def why_not_chosen(loser: Score, winner: Score, limit: int) -> str:
    """Return why a change lost to leaving the kernel as it is."""
    if loser.excess > winner.excess:
        size = limit + loser.excess
        reason = f"the kernel would take {size:,} bytes, which is over the limit"
        return refusal(reason, "over-limit")
    if loser.unmet > winner.unmet:
        return refusal("a change that the options demand would be lost", "demand-lost")
    speed = f"{winner.cycles / loser.cycles:.2f} times the speed"
    return refusal(f"the cost model does not expect it to pay: {speed}", "no-gain")
