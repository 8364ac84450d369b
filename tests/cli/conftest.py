"""Fixtures for the tests of the commands."""

from pathlib import Path

import pytest

from tvm_smem_merge.cli import main

from ..helpers.samples import IMPORTS


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in a folder whose kernel.py has some content."""
    monkeypatch.chdir(tmp_path)

    def run(line, content=None):
        if content:
            Path("kernel.py").write_text(IMPORTS + content)
        command, *rest = line.split()
        file = [] if command == "diff" else ["kernel.py", "--target", "sm_80"]
        return main([command, *file, *rest]), *capsys.readouterr()

    return run
