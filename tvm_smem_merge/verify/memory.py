"""Follows what shared memory holds along the path that the sample inputs take."""

from collections.abc import Callable, Sequence

from tvm.ir import Expr

from .accesses import Execution
from .program import Access, Checks, Fault, Program, Region
from .races import overlap


class Memory:
    """The bytes of each region, the regions that were overwritten, and the copies in flight.

    ``in_flight`` has each async copy with the number of commits since it began. ``number``
    evaluates a size or an offset.
    """

    def __init__(
        self, program: Program, checks: Checks, number: Callable[[int | Expr], int]
    ) -> None:
        self.checks, self.faults = checks, set[Fault]()
        self.bytes: dict[Region, range] = {}
        for region in program.regions:
            start = number(region.start)
            own = self.bytes[region] = range(start, start + number(region.size))
            if own and (start < 0 or own.stop > number(program.arrays[region.array])):
                self._object("bounds", region)
        for region, offset in program.pointers:
            if sum(number(count) * unit for count, unit in offset) != self.bytes[region].start:
                self._object("bounds", region)
        self.sharers = {region: self._sharers_of(region) for region in program.regions}
        self.in_flight: list[tuple[Execution, int]] = []
        self.overwritten: set[Region] = set()
        self._written, self._checked = set[Region](), set[Access]()

    def _sharers_of(self, region: Region) -> list[Region]:
        own = self.bytes[region]
        return [
            other
            for other, its in self.bytes.items()
            if other is not region and other.array == region.array
            if max(own.start, its.start) < min(own.stop, its.stop)
        ]

    def _object(self, kind: str, *regions: Region) -> None:
        self.faults.add(Fault(kind, tuple(region.name for region in regions)))

    def access(self, executions: Sequence[Execution], is_on_path: bool) -> None:
        """Check one statement's accesses. Only those on the sample inputs' path take effect."""
        copies = []
        for each in executions:
            if each.access not in self._checked:
                self._check_address(each)
            if self.in_flight and is_on_path:
                self._check_copies(each)
            if self.sharers[each.access.region]:
                self._follow_contents(each, is_on_path)
            if each.access.kind == "copy" and is_on_path and each.scope.is_reached:
                copies.append(each)
        for copy in copies:
            # On AMD's GPUs, each instruction is a group of its own.
            groups = (
                copy.scope.repeats if copy.access.shape and copy.access.shape.is_per_wave else 0
            )
            self.in_flight.append((copy, 0))
            self.commit(groups)

    def commit(self, groups: int = 1) -> None:
        """Close some groups of copies."""
        self.in_flight = [(copy, age + groups) for copy, age in self.in_flight]

    def wait(self, groups_left: int) -> list[Execution]:
        """Complete the copies of all but the latest groups, and return them."""
        landed = [copy for copy, age in self.in_flight if age > groups_left]
        self.in_flight = [(copy, age) for copy, age in self.in_flight if age <= groups_left]
        return landed

    def interleave(self, first: int) -> None:
        """Count the copies from the ``first`` on as equally old, as one loop issued them all."""
        copies = self.in_flight[first:]
        self.in_flight[first:] = [(copy, copies[0][1]) for copy, _ in copies]

    def _follow_contents(self, execution: Execution, is_on_path: bool) -> None:
        """Check a read, or note what a write overwrites. Any write renews its own region."""
        region = execution.access.region
        if execution.access.kind == "read":
            if region in self.overwritten and is_on_path and execution.scope.is_reached:
                self._object("overwritten", region)
            return
        self.overwritten.discard(region)
        if not region.is_filled_in_bulk:
            self._written.add(region)
        victims = self._written.intersection(self.sharers[region])
        if victims and is_on_path and execution.scope.is_reached:
            self.overwritten |= victims

    def _check_address(self, execution: Execution) -> None:
        """Check that an access is aligned and stays in its buffer, the first time that it runs."""
        access, own = execution.access, self.bytes[execution.access.region]
        self._checked.add(access)
        if own.start % access.alignment:
            self._object("alignment", access.region)
        if self.checks.every_address and (points := execution.points):
            starts = points.starts[points.is_certain()]
            if len(starts) and (starts.min() < own.start or starts.max() + points.width > own.stop):
                self._object("bounds", access.region)
            if (starts % access.alignment).any():
                self._object("alignment", access.region)

    def _check_copies(self, execution: Execution) -> None:
        """Check that no copy in flight may write the bytes of an access."""
        region, is_copy = execution.access.region, execution.access.kind == "copy"
        for copy, age in self.in_flight:
            if (target := copy.access.region) is not region:
                clashes = target in self.sharers[region] and execution.scope.is_reached
            else:
                is_same_group = is_copy and not age
                clashes = (
                    self.checks.within_buffers and not is_same_group and overlap(execution, copy)
                )
            if clashes:
                self._object("in flight", region, target)
