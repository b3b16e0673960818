"""The examples, and the Python blocks of the README and the manual, run as they are written."""

import re
import runpy
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

import anygemm as ag
from anygemm.cli.parser import build_parser
from anygemm.planning import tuning_store

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if BLOCK.search(page.read_text())]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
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


def test_the_examples_and_code_blocks_are_found():
    assert ROOT / "examples/quick_start.py" in EXAMPLES
    assert ROOT / "docs/epilogues.md" in PAGES_WITH_CODE


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, monkeypatch):
    assert "assert" in path.read_text(), "an example must check its own result"
    monkeypatch.setattr("sys.argv", [str(path)])
    skip_without_its_model(path)
    with skipping_without_optional_packages():
        runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.stem)
def test_code_blocks(page):
    """A page's blocks share their variables. The test fails if one of them raises."""
    names = {}
    with skipping_without_optional_packages():
        for block in BLOCK.findall(page.read_text()):
            exec(compile(block, str(page), "exec"), names)


def in_the_prose(pattern):
    """Each match outside the Python blocks, with its page. A pattern that finds nothing is out of date."""
    found = []
    for page in PAGES:
        prose = BLOCK.sub("", page.read_text())
        found += [(page, match) for match in re.findall(pattern, prose, re.MULTILINE)]
    assert found, f"no page matches {pattern}"
    return found


def test_links_lead_somewhere():
    for page, (file, anchor) in in_the_prose(r"\]\(([^)#:]*)(?:#([^)]*))?\)"):
        target = page.parent / file if file else page
        assert target.exists(), f"{page.name} links to {file}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, f"{page.name} links to {file}#{anchor}"


def test_commands_are_understood():
    """Running them takes minutes, and `make portability` does so for those that install and test."""
    # A command with a capital letter holds a placeholder, such as NAME or MxNxK, and is left out.
    for _, command in in_the_prose(
        r"(?:^|`)anygemm ((?:explain|tune|bench|conformance|devices|report)[^`\nA-Z]*)(?:`|$)"
    ):
        words = command.split()
        assert build_parser().parse_args(words).function.__name__ == f"run_{words[0]}"
    for page, target in in_the_prose(r"(?:^|`)make (\w+)"):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), f"{page.name} names make {target}"


def test_the_tuning_store_in_the_manual_is_used(tuning_file):
    (text,) = re.findall(r"^```json\n(.*?)^```", (ROOT / "docs/kernels.md").read_text(), re.M | re.S)
    tuning_file.write_text(text)
    a, b = ag.TensorSpec((4096, 1024), "bf16"), ag.TensorSpec((1024, 4096), "bf16", byte_strides=(2, 2048))
    plan = ag.Plan(ag.gemm, (a, b), {}, "sm90")
    stored = tuning_store.look_up(replace(plan.target, name="NVIDIA H200"), plan.problem, None)
    assert stored == ag.Config(mainloop="sm90", tile=(128, 256, 64), cluster=(2, 1))
