"""The command line. It imports TVM only once there is work to do."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from ..errors import SharedMemoryLimitError, UnsafeKernelError
from .parser import PROGRAM, parser

FAULT, BAD_INPUT = 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = parser().parse_args(arguments)
    from ..passes.failures import one_line
    from . import commands

    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not be in the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _print_diagnostic("warning", message)
        try:
            return 0 if getattr(commands, args.command)(args) else FAULT
        except BrokenPipeError:  # the reader closed the pipe, as `head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return FAULT
        except SharedMemoryLimitError as error:
            print(error)
            return FAULT
        except UnsafeKernelError as error:
            _print_diagnostic("error", error)
            return FAULT
        except Exception as error:  # TVM refuses a bad kernel with errors of any class
            _print_diagnostic("error", one_line(error))
            return BAD_INPUT


def _print_diagnostic(level: str, message: object) -> None:
    print(f"{PROGRAM}: {level}: {' '.join(str(message).split())}", file=sys.stderr)
