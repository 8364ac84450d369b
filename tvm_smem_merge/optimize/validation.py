"""Hands each step that a kernel is to keep to the validator, and says which change to drop."""

from tvm.tirx import Stmt

from ..errors import BUG, InvalidRewrite, Unverified
from ..validate.conversions import validate_conversions
from ..validate.dataflow import validate_dataflow
from ..validate.layouts import validate_layouts
from ..validate.stores import validate_stores
from ..validate.strips import validate_strips
from .analyzed import AnalyzedKernel
from .copies.async_copies import annotations_in
from .copies.instructions import instruction_for
from .step import EVERY_BUFFER, Rejected
from .versions import Version


def same_stores(before: AnalyzedKernel, after: Stmt) -> None:
    """Validate a rewrite of stores. New async copies get the target's own instructions."""
    has_old_copies = annotations_in(before.stmt)  # those have been validated, and are not changed
    validate_stores(
        before.stmt, after if has_old_copies else _lowered(before, after), before.memory
    )


def same_elements(before: AnalyzedKernel, after: Stmt) -> None:
    """Validate a change of layouts. Some instructions restrict where a copy's lanes may land."""
    instruction, kernels = instruction_for(before.memory), [before.stmt, after]
    if instruction and not instruction.can_scatter:
        kernels = [_lowered(before, each) for each in kernels]
    validate_layouts(kernels[0], kernels[1], before.memory)


def same_elements_in_strips(before: AnalyzedKernel, after: Stmt) -> None:
    """Validate the cutting of buffers into strips."""
    validate_strips(before.stmt, after, before.memory)


def same_conversions(before: AnalyzedKernel, after: Stmt) -> None:
    """Validate a change in the type of some buffers."""
    validate_conversions(before.stmt, after)


def same_dataflow(before: AnalyzedKernel, after: Stmt) -> None:
    """Validate a change in the order of statements."""
    validate_dataflow(before.stmt, after)


def _lowered(kernel: AnalyzedKernel, stmt: Stmt) -> Stmt:
    instruction = instruction_for(kernel.memory)
    return instruction.lower(stmt) if instruction and annotations_in(stmt) else stmt


class Rejections:
    """The changes to one kernel that the validator has rejected, and a warning for each."""

    def __init__(self) -> None:
        self.changes: frozenset[Rejected] = frozenset()
        self.warnings: list[str] = []

    def accept(self, result: Version) -> bool:
        """Return whether all steps are valid. If not, record the first change that is not."""
        for version in result.history():
            if version.parent and version.step and version.step.validator:
                name, before = version.step.name, version.parent.kernel
                try:
                    version.step.validator(before, version.kernel.stmt)
                except InvalidRewrite as objection:
                    self._reject(name, before, *objection.args)
                    return False
                except Exception as error:  # a change that cannot be judged must not fail the build
                    self._reject(name, before, EVERY_BUFFER, f"it cannot be evaluated: {error!r}")
                    return False
        return True

    def _reject(self, step: str, before: AnalyzedKernel, buffer: str | None, reason: str) -> None:
        """Reject a step for a shared buffer, or for all if that is not known to be enough."""
        change = Rejected(step, buffer)
        is_shared = any(buffer == each.name for each in before.positions)
        if change in self.changes or not is_shared:
            change = Rejected(step, EVERY_BUFFER)
        if change in self.changes:  # the search would never end
            raise Unverified(f"the step {step!r} was made again after it had failed")
        self.changes |= {change}
        subject = "" if buffer is EVERY_BUFFER else f" for {buffer!r}"
        self.warnings.append(
            f"the step {step!r} failed its validation{subject} ({reason}), "
            f"so that change is dropped. {BUG}"
        )
