"""The manual's examples run, and what it shows is what they print."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from tvm_smem_merge import demo, plan
from tvm_smem_merge.options import Options
from tvm_smem_merge.report import records

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run_and_print_what_is_shown(page, capsys):
    for example in blocks(page, "python"):
        exec(example, {})
    printed = capsys.readouterr().out
    assert [shown for shown in blocks(page, "text") if shown not in printed] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-")
            for h in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in headings


def test_the_map_is_the_demos():
    assert (ROOT / "docs/demo.svg").read_text() == plan(demo.gemm(), "sm_80").to_svg()


@pytest.mark.parametrize(
    ("page", "kind"),
    [
        ("options.md", Options),
        *(
            ("report.md", kind)
            for kind in vars(records).values()
            if hasattr(kind, "__match_args__")
        ),
    ],
)
def test_every_option_and_field_is_documented(page, kind):
    text = (ROOT / "docs" / page).read_text()
    assert [field.name for field in fields(kind) if f"`{field.name}`" not in text] == []
