"""Names the pass of TVM's that raised an error, as TVM's own message seldom does."""

import re
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tvm

from .lowering import context, is_model
from .module import collecting

_LOCATION = "Error in pass:"
"""What starts the excerpt of IR that TVM appends to some messages."""
_PACKAGE = Path(__file__).parents[1]


def named(
    error: Exception, run: Callable[[Any, Any], Any], failed: Any, mod: Any
) -> Exception | None:
    """Return an error like the one that ``run(failed, mod)`` raised, with the name of the pass.

    Return None if the error has come through this package, as it is then our own or has been named.
    """
    _, *frames = traceback.extract_tb(error.__traceback__)
    if any(_PACKAGE in Path(frame.filename).parents for frame in frames) or is_model(mod):
        return None
    # Watching every pass would slow all builds, so a sequence is run again only when it has failed.
    watcher = _Watcher()
    if isinstance(failed, tvm.transform.Sequential):
        with context(None, instruments=[watcher]), collecting(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not _fails_alike(partial(run, failed, mod), error):
                return None  # the context's own instruments may have skipped a pass
    name = str((watcher.running or [failed.info.name])[-1]).rpartition(".")[2]
    reason, marker, excerpt = str(error).partition(_LOCATION)
    message = f"The pass {name} stopped with: {plain_reason(reason)}\n\n{marker}{excerpt}"
    return type(error)(message.rstrip()).with_traceback(error.__traceback__)


def _fails_alike(action: Callable[[], Any], error: Exception) -> bool:
    """Return whether an action raises an error with the same first line, but for addresses."""
    try:
        action()
    except Exception as again:
        lines = (str(each).partition("\n")[0] for each in (error, again))
        return len({re.sub(r"0x[0-9a-f]+", "", line) for line in lines}) == 1
    return False


def is_named(error: Exception) -> bool:
    """Return whether an error says which pass raised it."""
    return bool(re.match(r"The pass \S+ stopped with: ", str(error)))


def one_line(error: Exception) -> str:
    """Return an error's message on one line, without the IR that TVM appends."""
    return " ".join(str(error).partition(_LOCATION)[0].split())


def plain_reason(message: str) -> str:
    """Return one of TVM's messages without the C++ condition that it may start with."""
    pattern = r"Check failed: (.*?)(?: is false)?(?: ?:(?!:)(?<!::)\s*(.*))?$"
    if not (failed := re.match(pattern, message.strip(), re.DOTALL)):
        return message.strip()
    return failed[2] or f"an internal assertion that gives no reason, on {failed[1]}"


@tvm.ir.instrument.pass_instrument
class _Watcher:
    """Keeps the names of the passes that have started and not ended."""

    def __init__(self) -> None:
        self.running: list[str] = []

    def run_before_pass(self, mod: Any, info: Any) -> None:
        self.running.append(info.name)

    def run_after_pass(self, mod: Any, info: Any) -> None:
        # A pass whose error was caught never ends, so it is dropped with the pass around it.
        while self.running.pop() != info.name:
            pass
