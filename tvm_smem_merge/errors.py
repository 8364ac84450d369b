"""The package's exceptions and its warning."""

import logging
import warnings
from collections.abc import Iterable
from difflib import get_close_matches

from .config import LOGGER

BUG = "This is a bug in tvm_smem_merge; please report it."
_refusals = logging.getLogger(f"{LOGGER}.refusals")


class UnsafeKernelError(RuntimeError):
    """A kernel misuses shared memory in a way that the pass cannot repair.

    Either it is wrong whichever thread runs first, or stock TVM cannot build it either. The message
    names the buffer and the source lines.
    """


class SharedMemoryLimitError(RuntimeError):
    """A kernel's pool does not fit. The message lists the buffers that are live at the peak."""


class CheckError(RuntimeError):
    """``check`` has no verdict, because it met something that it does not model or ran too long."""


class CannotPool(ValueError):
    """The back end cannot reach a buffer through a pool, so its function is left unmerged."""


def refusal(reason: str, identifier: str) -> str:
    """Return the reason for leaving something undone, with the identifier of the rule that applied.

    The report shows only the refusals that mattered. The debug log has all of them.
    """
    text = f"{reason} [{identifier}]"
    _refusals.debug("refused, as %s", text)
    return text


class Unprovable(Exception):
    """An analysis cannot prove what it was asked. The message gives the reason, for the report.

    The ``identifier`` is left out only if the reason comes from another refusal.
    """

    def __init__(self, reason: str, identifier: str = "") -> None:
        super().__init__(refusal(reason, identifier) if identifier else reason)


class Unverified(RuntimeError):
    """A change keeps failing its validation, so the kernel is not optimised at all."""


class InvalidRewrite(Exception):
    """The validator found that a rewrite changes a buffer. The arguments are its name and how."""


class MergeWarning(UserWarning):
    """A kernel was built, but not as the options asked."""


def warn(message: str) -> None:
    """Issue a ``MergeWarning``."""
    warnings.warn(message, MergeWarning, stacklevel=2)


def nearest(name: object, valid: Iterable[str]) -> str:
    """Return the valid name that is most like ``name``."""
    return get_close_matches(str(name), list(valid), n=1, cutoff=0)[0]
