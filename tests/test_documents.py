"""The examples, and the Python blocks of the README and the manual, run as they are written."""

import re
import runpy
from contextlib import contextmanager
from pathlib import Path

import pytest

from anygemm import cli
from anygemm.planning import tuning_store

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = {"dask", "jax", "matplotlib", "sklearn", "torch", "transformers"}


@contextmanager
def skipping_without_optional_packages():
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL:
            raise
        pytest.skip(f"{error.name} is not installed")


def skip_without_its_model(path):
    for name in re.findall(r"It downloads (\S+)", path.read_text()):
        try:
            pytest.importorskip("transformers").AutoConfig.from_pretrained(name)
        except OSError:
            pytest.skip(f"{name} cannot be downloaded")


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(path)])
    skip_without_its_model(path)
    with skipping_without_optional_packages():
        runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.stem)
def test_code_blocks(page):
    names = {}
    with skipping_without_optional_packages():
        for block in BLOCK.findall(page.read_text()):
            exec(compile(block, str(page), "exec"), names)
    assert "ag" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", BLOCK.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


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
