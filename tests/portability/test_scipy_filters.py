"""SciPy's own tests of `convolve2d`, from its installed package, with ours in its place."""

import numpy as np
import pytest

import anygemm as ag

theirs = pytest.importorskip("scipy.signal.tests.test_signaltools")
NEEDS_GIGABYTES = "test_large_array"
NAMES = [name for name in vars(theirs.TestConvolve2d) if name.startswith("test_") and name != NEEDS_GIGABYTES]
LONG_KERNELS = [(ag.convolve2d, "symm", [[37.0, 42, 44, 45]]), (ag.convolve2d, "wrap", [[43.0, 44, 42, 39]])]


@pytest.mark.parametrize("name", NAMES)
def test_convolve2d(name, monkeypatch):
    monkeypatch.setattr(theirs, "convolve2d", ag.convolve2d)
    monkeypatch.setattr(theirs.signal, "convolve2d", ag.convolve2d)
    # Our errors have their own wording.
    monkeypatch.setattr(theirs, "assert_raises", lambda *args, match=None, **rest: pytest.raises(*args, **rest))
    for arguments in LONG_KERNELS if name == "test_same_with_boundary" else [()]:
        getattr(theirs.TestConvolve2d(), name)(*arguments, xp=np)
