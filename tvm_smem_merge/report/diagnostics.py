"""What a build tells its user: an error for a pool over the limit, a warning, or a log line."""

import logging

from ..config import LOGGER
from ..devices import BROWSER_BYTES
from ..errors import SharedMemoryLimitError, warn
from ..pipeline.merge import Outcome
from . import text
from .describe import describe

MAX_DETAILED = 3
_log = logging.getLogger(LOGGER)


def diagnose(outcomes: list[Outcome]) -> None:
    """Raise for all the kernels that cannot be built."""
    if over := [describe(each) for each in outcomes if not each.builds]:
        lines = [f"{len(over)} kernels do not fit:", *(f"  {text.headline(k)}" for k in over), ""]
        details = "\n\n".join(map(text.kernel_text, over[:MAX_DETAILED]))
        raise SharedMemoryLimitError("\n".join([*lines, details]) if over[1:] else details)
    if large := [each.given.kernel.name for each in outcomes if _may_not_run_in_browsers(each)]:
        guarantee = f"the {BROWSER_BYTES:,} bytes that every browser guarantees"
        warn(f"these kernels take more than {guarantee}: {', '.join(large)}")
    for outcome in outcomes:
        if not outcome.fits:
            name, budget = outcome.given.kernel.name, outcome.budget
            warn(f"kernel {name!r} may not fit {budget.limit:,} bytes ({budget.limit_source})")
        if _log.isEnabledFor(logging.INFO):
            _log.info("%s", text.headline(describe(outcome, counting=False)))


def _may_not_run_in_browsers(outcome: Outcome) -> bool:
    """Who sets a limit knows their device."""
    budget = outcome.budget
    is_unsaid = budget.device.name == "webgpu" and not budget.options.limit_bytes
    return is_unsaid and int(outcome.pool.size) > BROWSER_BYTES
