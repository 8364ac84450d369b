"""Builds and runs candidates in a separate process, so that a fault costs only one candidate.

After a kernel faults, CUDA refuses every call and TVM aborts the process. TVM's ``PopenWorker``
starts a new interpreter: a forked one could not use CUDA, and multiprocessing's "spawn" would
run the user's script again.
"""

import logging
import pickle
import re
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tvm
from tvm.support.popen_pool import PopenWorker

from ..config import LOGGER
from ..errors import MergeWarning
from ..passes import lowering
from ..plugin import install
from ..recursion import deep_recursion
from .gpu import Gpu

MAX_BUILD_SECONDS = 600.0
MAX_FIRST_RUN_SECONDS = 60.0
# A later run counts as hung after this much time, plus a multiple of what the first run took.
GRACE_SECONDS, MAX_SLOWDOWN = 10.0, 20
# Arrays go through files, because a message to a PopenWorker is limited to 2 GiB.
_JOB, _OUTPUTS, _LOG = "job.pickle", "outputs.pickle", "log.txt"


class CandidateError(RuntimeError):
    """A candidate failed to compile, faulted, hung, or crashed its process."""


class Worker:
    """Runs the builds of one function. After a failure, the next call starts a new process."""

    def __init__(self, func: Any, target: Any, inputs: Sequence[Any]) -> None:
        if len(inputs) != len(func.params):
            names = ", ".join(parameter.name for parameter in func.params)
            raise ValueError(f"expected {len(func.params)} arguments ({names}), not {len(inputs)}")
        self._directory = TemporaryDirectory(prefix="tvm_smem_merge_")
        self._folder = Path(self._directory.name)
        _dump((func, target, [*map(_on_host, inputs)]), self._folder / _JOB)
        self._log = (self._folder / _LOG).open("ab")
        self._process = PopenWorker(_path_setter(), stdout=self._log, stderr=self._log)
        self._contexts: list[Any] = []
        self._built: set[int] = set()
        self._run_timeout: float | None = None

    def add(self, config: Mapping[str, Any]) -> int:
        """Register a build, and return its number. ``config`` extends the current PassContext's."""
        self._contexts.append(lowering.context(config))
        return len(self._contexts) - 1

    def outputs(self, build: int) -> list[Any]:
        """Run a build once, and return the contents of its arrays afterwards."""
        self._require_built(build)
        start = time.monotonic()
        self._call(self._run_timeout or MAX_FIRST_RUN_SECONDS, _Runner.save_outputs, build)
        if self._run_timeout is None:
            self._run_timeout = GRACE_SECONDS + MAX_SLOWDOWN * (time.monotonic() - start)
        return _load(self._folder / _OUTPUTS)

    def seconds(self, build: int) -> float:
        """Time one round of a build, and return the seconds that a call takes."""
        self._require_built(build)
        return self._call(self._run_timeout or MAX_FIRST_RUN_SECONDS, _Runner.seconds, build)

    def close(self) -> None:
        """End the process, and delete its files."""
        self._process.kill()
        self._log.close()
        self._directory.cleanup()

    def _require_built(self, build: int) -> None:
        if build not in self._built:
            self._call(MAX_BUILD_SECONDS, _Runner.build, build, self._contexts[build])
            self._built.add(build)

    def _call(self, timeout: float, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method of the process's ``_Runner``. Any failure ends the process."""
        self._log.truncate(0)
        try:
            self._process.send(_dispatch, (self._folder, method, arguments), timeout=timeout)
            result = self._process.recv()
        except TimeoutError:
            result = CandidateError(f"it did not finish within {timeout:.0f} seconds")
        except ChildProcessError:
            log = (self._folder / _LOG).read_text(errors="replace").strip()
            last_line = log.rpartition("\n")[2].strip() or "it printed nothing"
            result = CandidateError(f"its process crashed: {last_line}")
        if isinstance(result, CandidateError):
            self._process.kill()
            self._built.clear()
            raise result
        return result


def summary_of(error: Exception) -> str:
    """Return the line of an error that gives its cause, skipping any heading of a compiler log."""
    text = re.split("Compilation error:|NVRTC compilation failed:", str(error))[-1].strip()
    lines = text.splitlines() or [type(error).__name__]
    return next((line for line in lines if re.search(r"\berror *:", line)), lines[0])


def _on_host(argument: Any) -> Any:
    if isinstance(argument, tvm.runtime.Tensor):
        return argument.numpy()
    return argument if np.isscalar(argument) else np.asarray(argument)


def _path_setter() -> Callable[[], None]:
    """Return a function that gives a new process our ``sys.path``, so that it can import us."""
    path = list(sys.path)

    def set_path() -> None:  # a nested function is pickled by value, and so needs no import
        sys.path[:] = path

    return set_path


def _dump(value: Any, path: Path) -> None:
    with path.open("wb") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


class _Runner:
    """Holds the builds and the arrays on the device, inside the worker's process."""

    def __init__(self, folder: Path) -> None:
        install()
        logging.getLogger(LOGGER).setLevel(logging.WARNING)  # TVM's workers log at INFO
        warnings.simplefilter("ignore", MergeWarning)  # the parent process has already warned
        self.func, self.target, self.inputs = _load(folder / _JOB)
        self.folder, self.name = folder, str(self.func.attrs["global_symbol"])
        self.gpu, self.libs = Gpu(self.target), dict[int, Any]()
        self.uploaded: list[Any] | None = None

    @deep_recursion()
    def build(self, build: int, context: Any) -> None:
        with context:
            self.libs[build] = lowering.build(self.func, self.target, {})

    def save_outputs(self, build: int) -> None:
        self.uploaded = None  # so that the device holds one set of arrays at a time
        uploaded = self.gpu.upload(self.func, self.inputs)
        _dump(self.gpu.outputs(self.libs[build], self.name, uploaded), self.folder / _OUTPUTS)

    def seconds(self, build: int) -> float:
        if self.uploaded is None:
            self.uploaded = self.gpu.upload(self.func, self.inputs)
        return self.gpu.timer(self.libs[build], self.name, self.uploaded)()


_runners: dict[Path, _Runner] = {}
# An error's traceback keeps the device's arrays alive. Freeing one after a fault would abort the
# process before it could report the fault.
_errors: list[Exception] = []


def _dispatch(folder: Path, method: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Call a method of the runner in the worker's process, and return its result or its error."""
    try:
        if folder not in _runners:
            _runners[folder] = _Runner(folder)
        return method(_runners[folder], *arguments)
    except Exception as error:  # TVM raises errors of any class
        _errors.append(error)
        return CandidateError(summary_of(error))
