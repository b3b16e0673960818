"""The examples, and the Python blocks of the README and the manual, run as they are written."""

import re
import runpy
from pathlib import Path

import pytest

from anygemm import cli, tuning_store

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.stem)
def test_code_blocks(page):
    names = {}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), names)
    assert "ag" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", BLOCK.sub("", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_are_understood(page):
    """Running them takes minutes, and `make portability` does so for those that install and test."""
    commands = re.findall(r"(?:^|`)anygemm ((?:explain|tune|bench|conformance|devices)[^`\n]*)", page.read_text(), re.M)
    for command in (each for each in commands if not re.search(r"[A-Z]", each)):
        assert cli._parser().parse_args(command.split()).function
    for target in re.findall(r"(?:^|`)make (\w+)", page.read_text(), re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def test_the_tuning_store_in_the_manual_opens():
    (text,) = re.findall(r"^```json\n(.*?)^```", (ROOT / "docs/kernels.md").read_text(), re.M | re.S)
    assert len(tuning_store._parse(text.encode())[1]) == 1
