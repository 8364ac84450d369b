"""Lists the reads of a ring, with their bytes: plain loads, and wgmma through its descriptors."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.tirx import Stmt

from ....errors import Unprovable
from ....ir import effects, pointers, ptx, tree
from ....ir.tree import Path, key
from ...outline import AsyncCall
from .drain import is_load
from .program import Assign, Event
from .terms import Apply, Term, Translator, Variable

# A descriptor counts in units of this many bytes. A wgmma reads two such units of each row.
_UNIT = 16


class Read(NamedTuple):
    """A read of ``width`` bytes, which a swizzle may move within lines of ``line`` bytes."""

    buffer: int
    width: int
    line: int = 1


class Reads:
    """Finds the accesses of one kernel to its rings."""

    def __init__(self, kernel: Stmt, calls: Sequence[AsyncCall], translator: Translator) -> None:
        self.kernel, self.translator, self.outline = kernel, translator, translator.outline
        self.calls = {call.path: call for call in calls if call.operation}

    def address(self, call: AsyncCall) -> Term:
        """Return the offset in its buffer of a load's destination, or of a described matrix."""
        assert call.operation and call.operation.memory is not None
        if call.memory is None:
            return None
        pointer = pointers.resolve(self._call(call).args[call.operation.memory], tree.is_buffer)
        allocation = self.outline.allocations[call.memory]
        if not pointer or key(pointer.base) not in map(key, (allocation.buffer, *allocation.views)):
            return None
        return self.translator.offset(pointer.offset)

    def of(self, buffer: int) -> Iterator[tuple[Path, Event | Assign]]:
        """Yield a buffer's reads. Raise ``Unprovable`` if it has any use but those and loads."""
        for item in self.outline.body.walk():
            for effect in (effect for effect in item.effects if effect.buffer == buffer):
                call = self.calls.get(item.path)
                if call and call.memory == buffer and is_load(call):
                    continue
                access = effect.access()
                if call or effect.kind != "read" or not access or access.rows != 1:
                    raise Unprovable("it has a use whose bytes are not known", "ring-unknown-use")
                address = self.translator.offset((*access.base, (access.index, access.unit)))
                if any(tree.find_all(count, ir.TensorLoad) for count, _ in access.base):
                    address = None  # the pointer was bound when a local may have been different
                yield item.path, Event(Read(buffer, access.width), addresses=(address,))
        encodes = (
            call
            for call in self.calls.values()
            if call.memory == buffer and call.operation and call.operation.kind == "describe"
        )
        for descriptor in dict.fromkeys(map(self._target, encodes)):
            yield from self._through(descriptor, buffer)

    def _call(self, call: AsyncCall) -> Any:
        stmt: Any = tree.at(self.kernel, call.path)
        return stmt.value

    def _target(self, encode: AsyncCall) -> Any:
        """Return the scalar local into which a descriptor is encoded."""
        into = pointers.resolve(self._call(encode).args[0], tree.is_buffer)
        if (
            not into
            or not tree.is_buffer(into.base)
            or not tree.is_constant(into.base.ty.shape[0], 1)
        ):
            raise Unprovable("its descriptor is not kept in a scalar", "ring-descriptor-not-scalar")
        return into.base

    def _through(self, descriptor: Any, buffer: int) -> Iterator[tuple[Path, Event | Assign]]:
        """Yield the reads through a descriptor, which only encodings and wgmma may mention."""
        start, layouts, readers = Variable(("descriptor", key(descriptor))), set(), []
        for path, stmt in tree.walk(self.kernel):
            if tree.children(stmt) or isinstance(stmt, tirx.AllocBuffer):
                continue
            if key(descriptor) not in map(key, tree.find_all(stmt, ir.Var)):
                continue
            call = self.calls.get(path)
            kind = call and call.operation and call.operation.kind
            if call and kind == "wgmma":
                readers.append(call)
            elif call and kind == "describe" and call.memory == buffer:
                layouts.add(tuple(map(self.translator.of, list(self._call(call).args)[2:5])))
                yield path, Assign(start, self.address(call))
            else:
                raise Unprovable("its descriptor is copied or changed", "ring-descriptor-changed")
        layout: Any = layouts.pop()
        if layouts or not all(isinstance(field, int) and field >= 0 for field in layout):
            raise Unprovable("its descriptor has more than one layout", "ring-descriptor-layouts")
        for call in readers:
            name = effects.name_of(self._call(call))
            instruction = ptx.decoded(name, list(self._call(call).args))
            assert instruction
            for side in "ab":
                operand = instruction.get(f"{side}_desc")
                if operand is not None and key(descriptor) in map(
                    key, tree.find_all(operand, ir.Var)
                ):
                    read = _matrix(instruction, side, buffer, *layout)
                    address = Apply(tirx.Add, (start, self._advance(operand)))
                    yield call.path, Event(read, addresses=(address,))

    def _advance(self, operand: Any) -> Term:
        """Return by how many bytes an operand ``descriptor + units`` is past the descriptor."""
        if isinstance(operand, ir.TensorLoad) and tree.is_constant(operand.source.ty.shape[0], 1):
            return 0
        if isinstance(operand, tirx.Add):
            step = Apply(tirx.Mul, (self.translator.of(operand.b), _UNIT))
            return Apply(tirx.Add, (self._advance(operand.a), step))
        return None


def _matrix(
    wgmma: ptx.Instruction, side: str, buffer: int, leading: int, stride: int, swizzle: int
) -> Read:
    """Return the bytes that a wgmma reads of operand a or b, by the layouts in the PTX manual."""
    shape = re.fullmatch(r"m(\d+)n(\d+)k\d+", wgmma.modifiers["shape"])
    if not shape or "_sp" in wgmma.name or swizzle > 3:
        raise Unprovable("the bytes that its wgmma reads are not known", "ring-wgmma-shape")
    rows, line = int(shape[1 if side == "a" else 2]), _UNIT << swizzle
    leading, stride = leading * _UNIT, stride * _UNIT
    if not swizzle:  # two core matrices of 8 rows lie side by side, whichever way they are stored
        return Read(buffer, (rows // 8 - 1) * stride + leading + 8 * line)
    if tree.is_constant(wgmma.get(f"trans_{side}", tree.ZERO), 0):
        return Read(buffer, (rows // 8 - 1) * stride + 7 * line + 2 * _UNIT, line)
    return Read(buffer, (2 * rows - 1) // line * leading + stride + 8 * line, line)
