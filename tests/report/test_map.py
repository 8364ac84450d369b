"""What the memory map draws, and what it leaves out."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest

from tvm_smem_merge import Report, plan
from tvm_smem_merge.report.graphics import svg

from ..helpers.kit import TWO_PHASES, kernel

OWN, ADDED = "the kernel's own barrier", "added barrier"


def texts(report):
    """Return each text of the map with its element's attributes."""
    elements = ElementTree.fromstring(report.to_svg()).iter("{http://www.w3.org/2000/svg}text")
    return {element.text: element.attrib for element in elements}


def test_a_box_that_is_too_narrow_for_its_name_shows_its_number_and_what_fits():
    (planned,) = plan(kernel(TWO_PHASES), "sm_80").kernels
    buffers = tuple(replace(each, name=f"start_{'w' * 50}_{each.name}") for each in planned.buffers)
    shown = texts(Report((replace(planned, buffers=buffers),)))
    assert any(text.startswith("1 start_") and text.endswith("w_b") for text in shown)


def test_a_distant_limit_is_stated_but_not_drawn():
    shown = texts(plan(kernel(TWO_PHASES), "sm_80", limit_bytes=6 * 256))
    assert "limit" not in shown and "The pool takes 16% of the limit of 1,536 bytes." in shown


@pytest.mark.parametrize("limit", [192, 320, 384])
def test_a_near_limit_is_drawn_to_scale(limit):
    shown = texts(plan(kernel(TWO_PHASES), "sm_80", limit_bytes=limit))
    pool, line = (float(shown[str(edge)]["y"]) for edge in (256, limit))
    assert "limit" in shown
    assert line - pool == pytest.approx(svg.PLOT_HEIGHT * (limit - 256) / 256, abs=0.1)


@pytest.mark.parametrize(
    ("body", "options", "listed"),
    [
        (TWO_PHASES, {}, {OWN, ADDED}),
        (TWO_PHASES, {"pools": {"a": "own"}}, {OWN}),
        ("a: float32[64]\na[tx] = A[0, tx]\nX[0, tx] = a[tx]", {}, set()),
    ],
)
def test_the_legend_lists_only_the_barriers_that_are_there(body, options, listed):
    assert texts(plan(kernel(body), "sm_80", **options)).keys() & {OWN, ADDED} == listed


@pytest.mark.parametrize("length", [40, 300])
def test_long_names_push_no_size_out(length):
    (planned,) = plan(kernel(TWO_PHASES), "sm_80").kernels
    buffers = tuple(replace(each, name="w" * length + each.name) for each in planned.buffers)
    shown = texts(Report((replace(planned, name="k" * length, buffers=buffers),)))
    entries = [text for text in shown if text.endswith("256 bytes at 0")]
    assert [text.partition(":")[0][-2:] for text in entries] == ["wa", "wb"]
    assert all(float(shown[text]["x"]) + len(text) * svg.CHARACTER < svg.WIDTH for text in entries)
    assert "256 -> 256 bytes, static, 3 -> 3 barriers" in " ".join(shown)
