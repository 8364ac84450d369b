"""A build's diagnostics: the error for a pool over the limit, warnings and log lines."""

import logging

from ..config import LOGGER
from ..devices import BROWSER_BYTES
from ..errors import SharedMemoryLimitError, warn
from ..passes.job import Outcome
from . import text
from .describe import describe

MAX_DETAILED = 3
_log = logging.getLogger(LOGGER)


def diagnose(outcomes: list[Outcome]) -> None:
    """Raise one error for all kernels that do not fit. If there are none, warn and log."""
    if too_large := [describe(outcome) for outcome in outcomes if not outcome.builds]:
        details = "\n\n".join(map(text.kernel_text, too_large[:MAX_DETAILED]))
        if len(too_large) > 1:
            headlines = "\n".join(f"  {text.headline(kernel)}" for kernel in too_large)
            details = f"{len(too_large)} kernels do not fit:\n{headlines}\n\n{details}"
        raise SharedMemoryLimitError(details)
    if large := [
        outcome.given.kernel.name for outcome in outcomes if _may_not_run_in_browsers(outcome)
    ]:
        guarantee = f"the {BROWSER_BYTES:,} bytes that every browser guarantees"
        warn(f"these kernels take more than {guarantee}: {', '.join(large)}")
    for outcome in outcomes:
        if not outcome.fits:
            name, budget = outcome.given.kernel.name, outcome.budget
            warn(f"kernel {name!r} may not fit {budget.limit:,} bytes ({budget.limit_source})")
        if _log.isEnabledFor(logging.INFO):
            _log.info("%s", text.headline(describe(outcome, counting=False)))


def _may_not_run_in_browsers(outcome: Outcome) -> bool:
    """Return whether to warn of WebGPU's 16 KiB limit. Setting ``limit_bytes`` turns it off."""
    budget = outcome.budget
    has_default_limit = budget.device.name == "webgpu" and not budget.options.limit_bytes
    return has_default_limit and int(outcome.pool.size) > BROWSER_BYTES
