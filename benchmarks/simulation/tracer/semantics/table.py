"""Maps each instruction's name to the function that executes it."""

from collections.abc import Callable

from ..machine import Machine

Modifiers = tuple[str, ...]
Semantics = Callable[..., None]
SEMANTICS: dict[str, Semantics] = {}


def instruction(*names: str) -> Callable[[Semantics], Semantics]:
    """Return a decorator that enters a function in the table under each of ``names``."""

    def register(function: Semantics) -> Semantics:
        SEMANTICS.update(dict.fromkeys(names, function))
        return function

    return register


@instruction("NOP", "LDGDEPBAR", "DEPBAR", "WARPSYNC", "YIELD", "MEMBAR", "ERRBAR", "CCTL")
def do_nothing(machine: Machine, modifiers: Modifiers, *operands: str) -> None:
    """Skip a wait or a fence: here every instruction completes at once."""
