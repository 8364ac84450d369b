"""The report on a module, and its text, JSON and SVG forms."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from ..errors import nearest
from ..options import matches
from . import text
from .graphics import notebook, svg
from .records import KernelReport
from .stored import FORMAT, VERSION, read
from .summary import summary

NO_KERNELS = (
    "no kernel to merge: no loop is bound to threads, the target is not supported, or merge is off"
)


@dataclass(frozen=True, repr=False)
class Report:
    """The result of ``plan``: a ``KernelReport`` for each kernel.

    It prints as a table for each kernel, and a notebook shows it as a memory map. The report on a
    Relax model prints and shows as its summary instead.
    """

    kernels: tuple[KernelReport, ...]
    is_model: bool = False

    def __repr__(self) -> str:
        if self.is_model or not self.kernels:
            return self.summary()
        return "\n\n".join(map(text.kernel_text, self.kernels))

    def summary(self) -> str:
        """Return a line for each kernel, those with problems first, and then totals."""
        return summary(self.kernels) if self.kernels else NO_KERNELS

    def only(self, glob: str) -> Report:
        """Return a report on the kernels that match a glob. It prints in full, not as a summary.

        A function's name matches all of that function's kernels.
        """
        globs = glob, f"{glob}_kernel", f"{glob}_kernel_[0-9]*"
        kernels = tuple(
            k for k in self.kernels if any(matches(k.name, pattern) for pattern in globs)
        )
        if self.kernels and not kernels:
            hint = nearest(glob, (kernel.name for kernel in self.kernels))
            raise ValueError(f"no kernel matches {glob!r}. Did you mean {hint!r}?")
        return Report(kernels)

    def to_svg(self) -> str:
        """Return the memory map of every kernel as one SVG image."""
        return svg.draw(self.kernels)

    def _repr_svg_(self) -> str | None:
        return None if self.is_model else self.to_svg()

    def _repr_html_(self) -> str | None:
        return notebook.page(self.summary(), self.kernels) if self.is_model else None

    def to_json(self) -> str:
        """Return the report as JSON, which ``from_json`` and the ``diff`` command read."""
        header = {"format": FORMAT, "version": VERSION}
        return json.dumps(header | asdict(self), indent=1)

    @classmethod
    def from_json(cls, stored: str | bytes) -> Report:
        """Read a report from this or an earlier release. Raise ValueError if it is invalid."""
        return cls(*read(stored))
