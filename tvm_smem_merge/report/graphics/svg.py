"""Draws the memory map as SVG, with program order across and byte offsets down.

The image has its own background, so that it is legible on light and dark pages.
"""

import textwrap
from collections.abc import Sequence
from itertools import pairwise
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from ..records import KernelReport, as_laid_out, figure, labels, printable
from ..text import headline, own_pool_line

WIDTH, LEFT, RIGHT, LINE = 900, 76, 20, 18
PLOT_HEIGHT = 220
# The limit is drawn if the pool takes this share of it. Otherwise the map would be mostly empty.
NEAR_LIMIT = 2 / 3
SHORTEST_NAME = 12
FONT, CHARACTER = "DejaVu Sans Mono, Menlo, Consolas, monospace", 7.3
INK, FAINT, PAPER, ADDED, LIMIT = "#1f2328", "#6e7781", "#ffffff", "#0550ae", "#cf222e"
FILLS = ["#a6cee3", "#b2df8a", "#fdd49e", "#cab2d6", "#fbb4c4", "#8dd3c7", "#ece77a", "#d0d7de"]


def draw(kernels: Sequence[KernelReport]) -> str:
    """Return one SVG image with the map of each kernel, one below the other."""
    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "role": "img"})
    root.attrib |= {"font-family": FONT, "font-size": "12"}
    paper, bottom = _add(root, "rect", width=WIDTH, rx=6, fill=PAPER), 0.0
    for kernel in kernels:
        bottom += LINE if bottom else 8
        for line in textwrap.wrap(headline(kernel), _characters(WIDTH - 24)):
            bottom += LINE
            _text(root, 12, bottom, line, WIDTH - 24, font_weight="bold")
        if kernel.steps and kernel.buffers:
            bottom = _Map(root, kernel, bottom + 10).draw()
        if (pool := kernel.own_pool) and pool.steps:
            _text(root, 12, bottom + 26, own_pool_line(kernel, pool), WIDTH - 24)
            bottom = _Map(root, as_laid_out(kernel, pool), bottom + 36).draw()
    height = f"{bottom + 14:.0f}"
    paper.set("height", height)
    root.attrib |= {"width": str(WIDTH), "height": height, "viewBox": f"0 0 {WIDTH} {height}"}
    return tostring(root, encoding="unicode") + "\n"


def _add(parent: Element, tag: str, **attributes: Any) -> Element:
    """Append an SVG element. Underscores in the attributes' names become hyphens."""
    texts = (f"{v:.1f}" if isinstance(v, float) else str(v) for v in attributes.values())
    values = dict(zip((name.replace("_", "-") for name in attributes), texts, strict=True))
    return SubElement(parent, tag, values)


def _text(parent: Element, x: float, y: float, text: str, room: float, **style: Any) -> None:
    """Append text, shortened if it is wider than ``room`` pixels."""
    element = _add(parent, "text", x=x, y=y, **{"fill": INK, **style})
    element.text = _shortened(text, _characters(room))


def _characters(pixels: float) -> int:
    return max(1, int(pixels / CHARACTER))


def _shortened(text: str, length: int) -> str:
    """Cut the middle out of a text that is too long. Long names tend to differ at their ends."""
    if len(text) <= length:
        return text
    tail = (length - 1) // 2
    return f"{text[: length - 1 - tail]}…{text[len(text) - tail :]}"


class _Map:
    """The map of one pool, drawn downwards from ``top``."""

    def __init__(self, root: Element, kernel: KernelReport, top: float) -> None:
        self.root, self.kernel, self.names = root, kernel, labels(kernel)
        self.step = (WIDTH - LEFT - RIGHT) / kernel.steps
        self.depths = [
            sum(a <= first and last <= b for a, b in kernel.loops[:i])
            for i, (first, last) in enumerate(kernel.loops)
        ]
        self.loops_top = top
        self.top = top + 14 * (max(self.depths, default=-1) + 1) + 8
        self.is_exact = isinstance(kernel.bytes, int)
        self.share = int(kernel.bytes) / kernel.limit if self.is_exact and kernel.limit else 0
        self.y = self._scale()
        self.bottom = max(self.y.values())

    def _scale(self) -> dict[int, float]:
        """Return the y coordinate of each byte offset at which a line is drawn.

        A band's height is proportional to its bytes, but at least one line of text.
        """
        edges = {0, *(edge for buffer in self.kernel.buffers for edge in buffer.drawn_at)}
        used, y = max(edges), {0: self.top}
        limit = {self.kernel.limit} if self.share >= NEAR_LIMIT else set()
        for low, high in pairwise(sorted(edges | limit)):
            # Free space is to the scale of the whole pool, whose thin bands may have been widened.
            height = PLOT_HEIGHT if high <= used else y[low] - self.top
            y[high] = y[low] + max(height * (high - low) / max(used, 1), LINE)
        return y

    def x(self, step: float) -> float:
        return LEFT + step * self.step

    def draw(self) -> float:
        """Draw the map, and return the y coordinate at which it ends."""
        self._axes()
        self._loops()
        for index in range(len(self.names)):
            self._buffer(index)
        self._barriers()
        for index in range(len(self.names)):
            self._label(index)
        if self.share >= NEAR_LIMIT:
            y = self.y[self.kernel.limit]
            line = f"M{LEFT} {y:.1f}H{WIDTH - RIGHT}"
            _add(self.root, "path", d=line, stroke=LIMIT, stroke_width=2)
            _text(self.root, WIDTH - RIGHT - 4, y - 5, "limit", 99, fill=LIMIT, text_anchor="end")
        return self._legend(self.bottom + 2 * LINE + 6)

    def _axes(self) -> None:
        for edge, y in self.y.items():
            _add(self.root, "path", d=f"M{LEFT - 4} {y:.1f}H{WIDTH - RIGHT}", stroke="#e6e9ed")
            if self.is_exact:
                _text(self.root, LEFT - 8, y + 4, f"{edge:,}", LEFT, fill=FAINT, text_anchor="end")
        y = self.bottom + LINE - 2
        for step in range(0, self.kernel.steps, 1 + int(36 / self.step)):
            _text(self.root, self.x(step + 0.5), y, str(step), 99, fill=FAINT, text_anchor="middle")
        _text(self.root, LEFT - 8, y, "step", LEFT, fill=FAINT, text_anchor="end")

    def _loops(self) -> None:
        for (first, last), depth in zip(self.kernel.loops, self.depths, strict=True):
            left, right = self.x(first) + 1, self.x(last + 1) - 1
            y = self.loops_top + 14 * depth + 11
            bracket = f"M{left:.1f} {y + 5:.1f}v-5H{right:.1f}v5"
            _add(self.root, "path", d=bracket, fill="none", stroke=FAINT)
            if right - left > 32:
                _text(self.root, left + 2, y - 2, "loop", 99, fill=FAINT, font_size=10)

    def _buffer(self, index: int) -> None:
        buffer = self.kernel.buffers[index]
        top, bottom = (self.y[edge] for edge in buffer.drawn_at)
        for first, last in buffer.live:
            place = {"x": self.x(first), "y": top, "width": (last + 1 - first) * self.step}
            style = {"fill": FILLS[index % len(FILLS)], "stroke": PAPER, "rx": 2}
            box = _add(self.root, "rect", height=bottom - top, **place, **style)
            _add(box, "title").text = f"{self.names[index]}: {self._place(index)}"

    def _label(self, index: int) -> None:
        """Label a buffer's boxes with its name, or with its legend number if that is too wide."""
        buffer, name = self.kernel.buffers[index], self.names[index]
        middle = sum(self.y[edge] for edge in buffer.drawn_at) / 2 + 4
        for first, last in buffer.live:
            room = (last + 1 - first) * self.step - 2
            label, length = name, _characters(room) - 2
            if len(name) * CHARACTER > room:
                label = str(index)
                if length - len(label) > SHORTEST_NAME:
                    label += f" {_shortened(name, length - len(label) - 1)}"
            if (width := len(label) * CHARACTER) <= room:
                centre, fill = self.x((first + last + 1) / 2), FILLS[index % len(FILLS)]
                # A patch of the box's colour, so that no barrier runs through the text.
                left = centre - width / 2
                _add(self.root, "rect", x=left, y=middle - 11, width=width, height=14, fill=fill)
                _text(self.root, centre, middle, label, room, text_anchor="middle")

    def _barriers(self) -> None:
        added = [barrier.step for barrier in self.kernel.added_barriers]
        for steps, is_added in ((self.kernel.own_barriers, False), (added, True)):
            for step in steps:
                self._barrier(self.x(step + 0.5), self.top - 4, self.bottom + 3, is_added)

    def _barrier(self, x: float, top: float, bottom: float, is_added: bool) -> None:
        dashed = {"stroke": FAINT, "stroke_dasharray": "3 3"}
        style = {"stroke": ADDED, "stroke_width": 2} if is_added else dashed
        _add(self.root, "path", d=f"M{x:.1f} {top:.1f}V{bottom:.1f}", **style)

    def _place(self, index: int) -> str:
        buffer = self.kernel.buffers[index]
        return f"{printable(buffer.dtype)}, {figure(buffer.size)} bytes at {figure(buffer.offset)}"

    def _legend(self, y: float) -> float:
        """Draw the legend from ``y`` down, and return the y coordinate of its last line."""
        room = WIDTH - LEFT - RIGHT
        entries = [self._entry(index, room) for index in range(len(self.names))]
        columns = 2 if max(map(len, entries)) <= _characters(room / 2 - 24) else 1
        for index, entry in enumerate(entries):
            x, line = LEFT + index % columns * room / 2, y + LINE * (index // columns)
            fill = FILLS[index % len(FILLS)]
            _add(self.root, "rect", x=x, y=line - 10, width=12, height=12, fill=fill)
            _text(self.root, x + 18, line, entry, room - 24)
        kinds = [
            (False, "the kernel's own barrier", self.kernel.own_barriers),
            (True, "added barrier", self.kernel.added_barriers),
        ]
        if present := [(is_added, text) for is_added, text, barriers in kinds if barriers]:
            line += LINE
        for column, (is_added, text) in enumerate(present):
            x = LEFT + column * room / 2
            self._barrier(x + 6, line - 11, line + 3, is_added)
            _text(self.root, x + 18, line, text, room / 2)
        if self.share:
            line += LINE
            _text(self.root, LEFT, line, self._share_of_limit(), room, fill=FAINT)
        return line

    def _entry(self, index: int, room: float) -> str:
        """Return a buffer's line of the legend. Its name is shortened so that its size fits."""
        number, place = f"{index} ", f": {self._place(index)}"
        length = max(_characters(room - 24) - len(number + place), SHORTEST_NAME)
        return f"{number}{_shortened(self.names[index], length)}{place}"

    def _share_of_limit(self) -> str:
        size, limit = int(self.kernel.bytes), self.kernel.limit
        if size > limit:
            return f"The pool is {size - limit:,} bytes over the limit of {limit:,}."
        share = f"{100 * size // limit}%" if self.share >= 0.01 else "less than 1%"
        return f"The pool takes {share} of the limit of {limit:,} bytes."
