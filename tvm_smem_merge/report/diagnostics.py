"""What a build tells its user: an error for a pool over the limit, a warning, or a log line."""

import logging

from ..config import LOGGER
from ..errors import SharedMemoryLimitError, warn
from ..pipeline.merge import Outcome
from . import text
from .describe import describe

_log = logging.getLogger(LOGGER)


def diagnose(outcomes: list[Outcome]) -> None:
    """Raise for the first kernel that cannot be built."""
    for outcome in outcomes:
        if not outcome.builds:
            raise SharedMemoryLimitError(text.kernel_text(describe(outcome)))
        if not outcome.fits:
            name, budget = outcome.given.kernel.name, outcome.budget
            warn(f"kernel {name!r} may not fit {budget.limit:,} bytes ({budget.limit_source})")
        if _log.isEnabledFor(logging.INFO):
            _log.info("%s", text.summary(describe(outcome, counting=False)))
