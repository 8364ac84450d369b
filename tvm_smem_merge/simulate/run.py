"""The state of one check, which all its blocks and launches share."""

from dataclasses import dataclass, field

from .findings import Findings, Site
from .memory import NEVER_WRITTEN
from .naming import Scene
from .watchdog import Watchdog


@dataclass(frozen=True)
class _UndefinedRead:
    """A read of an undefined value. It is reported only if the value is then used.

    It is either of bytes that one of ``buffers`` never wrote, or has another ``reason``.
    """

    site: Site
    thread: int
    buffers: tuple[str, ...]
    start: int
    size: int
    reason: str
    scene: Scene


@dataclass
class Run:
    """The settings and the findings of a check, and the origins of its undefined values."""

    lockstep: bool
    is_cuda: bool
    watchdog: Watchdog
    direct_sizes: tuple[int, ...] = ()
    """The sizes in bytes of the target's direct-to-LDS loads from global to shared memory."""
    findings: Findings = field(default_factory=Findings)
    origins: dict[Site, int] = field(default_factory=dict)
    """The taint that each statement gives to the unwritten bytes that it reads."""
    undefined_reads: dict[int, _UndefinedRead] = field(default_factory=dict)
    """For each taint, the first read that produced it."""
    stored_by: dict[int, Site] = field(default_factory=dict)
    """For each taint, the statement that last stored it into an argument."""

    def new_taint(
        self,
        site: Site,
        thread: int,
        buffer: str = "",
        start: int = 0,
        size: int = 0,
        reason: str = "",
    ) -> int:
        """Return the taint for the undefined values that a statement reads."""
        number = self.origins.setdefault(site, min(len(self.origins) + 1, NEVER_WRITTEN - 1))
        buffers = (buffer,) if size else ()
        read = _UndefinedRead(site, thread, buffers, start, size, reason, self.findings.scene)
        self.undefined_reads.setdefault(number, read)
        return number

    def report_undefined(self, taint: int, use: Site) -> None:
        """Report that the statement ``use`` depends on the undefined read with this taint."""
        read = self.undefined_reads[taint]
        details = read.buffers, read.start, read.size, read.reason, read.scene
        self.findings.add("undefined", (read.site, use), [read.thread], *details)
