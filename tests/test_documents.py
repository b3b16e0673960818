"""The examples run as they are written, and some test runs every code block of the README and the manual."""

import re
import runpy
import shlex
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt  # it comes with rich

import anygemm as ag
from anygemm.cli.parser import build_parser, main
from anygemm.planning import tuning_store

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
PLUG_IN = ROOT / "examples/custom_atom"
OPTIONAL = {"dask", "jax", "matplotlib", "sklearn", "torch", "transformers"}


def blocks_in(text):
    """The language and the code of each block, fenced or indented, wherever it is nested."""
    tokens = MarkdownIt().parse(text)
    return [(each.info.strip(), each.content) for each in tokens if each.type in ("fence", "code_block")]


def blocks(page, language):
    return [code for found, code in blocks_in(page.read_text()) if found == language]


def each_page_with(language):
    return pytest.mark.parametrize("page", [each for each in PAGES if blocks(each, language)], ids=lambda x: x.stem)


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
    assert blocks(ROOT / "docs/epilogues.md", "python")


def slow_with_a_model(path):
    return pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * ("It downloads" in path.read_text()))


@pytest.mark.parametrize("path", [slow_with_a_model(path) for path in EXAMPLES])
def test_example(path, monkeypatch):
    assert "assert" in path.read_text(), "an example must check its own result"
    monkeypatch.setattr("sys.argv", [str(path)])
    skip_without_its_model(path)
    with skipping_without_optional_packages():
        runpy.run_path(str(path), run_name="__main__")


@each_page_with("python")
def test_python_blocks(page, tmp_path, monkeypatch):
    """A page's blocks share their variables. The test fails if one of them raises."""
    monkeypatch.chdir(tmp_path)
    skip_without_its_model(page)
    names = {"__name__": page.stem}
    with skipping_without_optional_packages():
        for block in blocks(page, "python"):
            exec(compile(block, str(page), "exec"), names)
    for saved in tmp_path.glob("*.pt"):  # pytest would keep these large files
        saved.unlink()


def test_each_step_of_the_tutorial_checks_its_result():
    assert [block for block in blocks(ROOT / "docs/tutorial.md", "python") if "assert" not in block] == []


def is_run_after_a_fresh_install(page):
    """Whether `make portability` runs the page's shell block. That test requires the page to have only one."""
    return f'shell_block("{page.relative_to(ROOT)}")' in (ROOT / "tests/portability/test_install.py").read_text()


def test_shell_blocks(capsys):
    pages = [page for page in PAGES if not is_run_after_a_fresh_install(page)]
    lines = [line for page in pages for block in blocks(page, "sh") for line in block.splitlines()]
    assert lines
    for line in lines:
        assert main(shlex.split(line, comments=True)[1:]) == 0, line
        assert capsys.readouterr().out, line


def is_covered(page, language, code):
    """Whether a test runs this block."""
    if language == "sh" and is_run_after_a_fresh_install(page):
        return blocks(page, "sh") == [code]
    if language == "sh":
        return all(line.startswith("anygemm ") for line in code.splitlines())
    if language in ("cpp", "toml"):  # tests/plugins and tests/portability install and run the plug-in
        return any(code in path.read_text() for path in [*PLUG_IN.rglob("*.hpp"), PLUG_IN / "pyproject.toml"])
    if language == "json":
        return code == tuning_store_in_the_manual()
    return language == "python"


def test_every_block_is_run_by_a_test():
    found = [(page, *block) for page in PAGES for block in blocks_in(page.read_text())]
    assert [(page.name, code) for page, language, code in found if not is_covered(page, language, code)] == []


@pytest.mark.parametrize(
    "text",
    [
        "```\nno language\n```",
        "~~~text\noutput\n~~~",
        "Prose.\n\n    an indented block",
        "1. A step.\n\n   ```sh\n   make all\n   ```",
        "```cpp\nstruct NotInThePlugIn {};\n```",
        "```json\n{}\n```",
    ],
)
def test_a_block_that_nothing_runs_is_noticed(text):
    (block,) = blocks_in(text)
    assert not is_covered(ROOT / "docs/tutorial.md", *block)


def test_the_guide_shows_the_plug_ins_own_back_end():
    (block,) = [each for each in blocks(ROOT / "docs/bring-up.md", "python") if "class PairsBackend" in each]
    assert (PLUG_IN / "anygemm_pairs/backend.py").read_text().endswith(block[block.index("class PairsBackend") :])


def in_the_prose(pattern):
    """Each match outside the Python blocks, with its page. A pattern that finds nothing is out of date."""
    found = []
    for page in PAGES:
        prose = re.sub(r"^```python\n.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
        found += [(page, match) for match in re.findall(pattern, prose, re.MULTILINE)]
    assert found, f"no page matches {pattern}"
    return found


def test_the_source_files_that_pages_name_exist():
    """A page may give just the end of a file's path."""
    folders = [each for each in ROOT.iterdir() if each.is_dir() and not each.name.startswith((".", "build"))]
    paths = [str(path) for folder in folders for path in folder.rglob("*")]
    named = in_the_prose(r"`(?:python )?([\w/]+\.(?:py|hpp|cpp|h))[` ]")
    assert [(page.name, name) for page, name in named if not any(x.endswith(f"/{name}") for x in paths)] == []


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


def tuning_store_in_the_manual():
    (text,) = blocks(ROOT / "docs/kernels.md", "json")
    return text


def test_the_tuning_store_in_the_manual_is_used(tuning_file):
    tuning_file.write_text(tuning_store_in_the_manual())
    a, b = ag.TensorSpec((4096, 1024), "bf16"), ag.TensorSpec((1024, 4096), "bf16", byte_strides=(2, 2048))
    plan = ag.Plan(ag.gemm, (a, b), {}, "sm90")
    stored = tuning_store.look_up(replace(plan.target, name="NVIDIA H200"), plan.problem, None)
    assert stored == ag.Config(mainloop="sm90", tile=(128, 256, 64), cluster=(2, 1))
