"""The report on a module, in each of its forms."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from ..errors import nearest
from ..options import matches
from . import notebook, svg, text
from .records import KernelReport
from .stored import FORMAT, VERSION, read
from .summary import summary

NO_KERNELS = "no kernel to merge: no loop is bound to threads, or the target is not supported"


@dataclass(frozen=True, repr=False)
class Report:
    """It prints as a table for each kernel, and shows as a map in a notebook. A model's prints and
    shows as its summary."""

    kernels: tuple[KernelReport, ...]
    is_model: bool = False

    def __repr__(self) -> str:
        if self.is_model or not self.kernels:
            return self.summary()
        return "\n\n".join(map(text.kernel_text, self.kernels))

    def summary(self) -> str:
        """Return a line for each kernel, those that need attention first, and then totals."""
        return summary(self.kernels) if self.kernels else NO_KERNELS

    def only(self, glob: str) -> Report:
        """Return the report on the kernels whose names match, which prints in full."""
        globs = glob, f"{glob}_kernel", f"{glob}_kernel_[0-9]*"  # a function stands for its kernels
        kernels = tuple(k for k in self.kernels if any(matches(k.name, each) for each in globs))
        if self.kernels and not kernels:
            hint = nearest(glob, (each.name for each in self.kernels))
            raise ValueError(f"no kernel matches {glob!r}. Did you mean {hint!r}?")
        return Report(kernels)

    def to_svg(self) -> str:
        return svg.draw(self.kernels)

    def _repr_svg_(self) -> str | None:
        return None if self.is_model else self.to_svg()

    def _repr_html_(self) -> str | None:
        return notebook.page(self.summary(), self.kernels) if self.is_model else None

    def to_json(self) -> str:
        header = {"format": FORMAT, "version": VERSION}
        return json.dumps(header | asdict(self), indent=1)

    @classmethod
    def from_json(cls, stored: str | bytes) -> Report:
        """Open a report of any release up to this one, or raise a ValueError with the cause."""
        return cls(*read(stored))
