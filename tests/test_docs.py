"""The manual's examples run, and what it shows is what they print."""

import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest

from tvm_smem_merge import demo, plan
from tvm_smem_merge.cli import main
from tvm_smem_merge.options import Options
from tvm_smem_merge.report import records

from .helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


MODELS = ROOT / "docs/models.md"


@pytest.mark.xdist_group("models")
def test_the_page_on_models_can_be_followed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (model, pages, vit), (options,) = blocks(MODELS, "python"), blocks(MODELS, "json")
    Path("model.py").write_text(model)
    Path("vit.py").write_text(vit)
    Path("options.json").write_text(options)
    exec(pages, {})
    printed, statuses = "", []
    for line in "".join(blocks(MODELS, "sh")).splitlines():
        command, _, file = line.partition(" > ")
        words = shlex.split(command)[1:]
        statuses.append(main(words))
        printed += (out := capsys.readouterr().out)
        if file:
            Path(file).write_text(out)
    assert (
        statuses == [0, 0, 0, 0, 1, 1, 0, 1, 0]
        and "batch_prefill_ragged" in Path("ragged.svg").read_text()
    )
    assert [shown for shown in blocks(MODELS, "text") if shown not in printed] == []


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p != MODELS], ids=lambda p: p.name
)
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
            ("format.md", kind)
            for kind in vars(records).values()
            if hasattr(kind, "__match_args__")
        ),
    ],
)
def test_every_option_and_field_is_documented(page, kind):
    text = (ROOT / "docs" / page).read_text()
    assert [field.name for field in fields(kind) if f"`{field.name}`" not in text] == []
