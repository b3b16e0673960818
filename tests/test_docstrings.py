"""`help()` describes every argument of every public function, with an example that runs."""

import doctest
import importlib
import inspect
import pydoc
import re
import typing
from functools import cached_property

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep

# Each public module, with the other packages that its examples use, by the names that they use.
MODULES = {
    "anygemm": {},
    "anygemm.epilogue": {},
    "anygemm.torch": {"torch": "torch"},
    "anygemm.jax": {"jax": "jax", "jnp": "jax.numpy"},
    "anygemm.dask": {"da": "dask.array"},
}
MADE_ONLY_BY_FUNCTIONS = (ag.Array, ag.Packed)

each_module = pytest.mark.parametrize("module", MODULES)


def names_for_examples(module):
    return {"np": np, "ag": ag, "ep": ep} | {name: pytest.importorskip(x) for name, x in MODULES[module].items()}


def members_of(cls):
    """The public methods and properties that anygemm defines for a class."""
    for base in cls.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("anygemm") else ():
            if name.startswith("_") and name != "__call__":
                continue
            if isinstance(member, property | cached_property):
                yield name, member
            elif isinstance(member, classmethod | staticmethod) or inspect.isfunction(member):
                yield name, getattr(cls, name)


def public_objects(module):
    """Yields the name of each function, class, method and property, the object, and a method's class or None."""
    names_for_examples(module)  # skips the test if a package is missing
    imported = importlib.import_module(module)
    for name in imported.__all__:
        value = getattr(imported, name)
        if inspect.isfunction(value) or inspect.isclass(value):
            yield name, value, None
        if inspect.isclass(value):
            yield from ((f"{name}.{key}", member, value) for key, member in members_of(value))


def described_arguments(text):
    """The labels in the section `Args:`, and the names that the summary before it has in backticks."""
    summary, _, rest = text.partition("\nArgs:\n")
    if not rest:
        return set(re.findall(r"`(\w+)`", summary))
    labels = re.findall(r"^    (\w+(?:,\s+\w+)*): ", rest.partition("\n\n")[0], re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(labels)))


def faults_of(name, value, cls):
    text = inspect.cleandoc(value.__doc__ or "")
    if not text:
        yield "has no docstring"
        return
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return
    if value not in MADE_ONLY_BY_FUNCTIONS:
        for argument in inspect.signature(value).parameters.keys() - described_arguments(text) - {"self"}:
            yield f"does not describe {argument}"
    is_shown_by_class = cls and f".{name.partition('.')[2]}(" in (cls.__doc__ or "").partition("Example:")[2]
    if not re.search(r"^Example:\n +>>> ", text, re.MULTILINE) and not is_shown_by_class:
        yield "has no example"


@each_module
def test_docstrings_are_complete(module):
    objects = list(public_objects(module))
    assert objects
    assert [f"{each[0]} {fault}" for each in objects for fault in faults_of(*each)] == []


def test_an_incomplete_docstring_is_noticed():
    def scale(x, factor):
        """Multiplies by `factor`.

        Args:
            x: An array.
        """

    assert list(faults_of("scale", scale, None)) == ["does not describe factor", "has no example"]
    assert list(faults_of("nameless", lambda: None, None)) == ["has no docstring"]


@each_module
def test_examples(module, cpu, monkeypatch):
    monkeypatch.setenv("ANYGEMM_COMPILE", "wait")  # or a second size would compile the kernels for every size
    runner, report = doctest.DocTestRunner(False, False, doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS), []
    for name, value, _ in public_objects(module):
        test = doctest.DocTestParser().get_doctest(value.__doc__ or "", names_for_examples(module), name, None, None)
        runner.run(test, out=report.append)
    assert runner.tries and not runner.failures, "".join(report)


@pytest.mark.parametrize(
    ("name", "returned"),
    [(name, typing.Any) for name in ("gemm", "grouped_gemm", "conv", "convolve2d")] + [("nearest", ag.Neighbours)],
)
def test_help_shows_the_public_signature(name, returned):
    function = getattr(ag, name)
    assert inspect.signature(function).return_annotation is typing.get_type_hints(function)["return"] is returned
    heading = pydoc.render_doc(function, renderer=pydoc.plaintext).partition(function.__doc__.splitlines()[0])[0]
    assert f"function {name} in module anygemm\n" in heading and "device: anygemm.Device" in heading
    assert "anygemm_builder" not in heading
