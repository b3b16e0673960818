"""An epilogue function is traced again when it, or a value that it reads, has changed; and only then."""

import enum
import itertools
from functools import partial, wraps
from types import SimpleNamespace

import numpy as np
import pytest

from anygemm import epilogue as ep
from anygemm_builder.epilogue import tracing

SCALE = 2.0


class Kind(enum.Enum):
    SCALED = 1

    def apply(self, acc):
        return acc * SCALE


class Layer:
    gain = 1.0

    def apply(self, acc):
        return acc * self.gain

    __call__ = apply

    @property
    def doubled(self):
        return 2 * self.gain


@pytest.fixture
def traces(monkeypatch):
    """Has an entry for each time that a function has been traced."""
    found, trace = [], tracing.trace
    monkeypatch.setattr(tracing, "trace", lambda *arguments: found.append(1) or trace(*arguments))
    return found


def is_current(function):
    return tracing.current_trace(function, ()) == tracing.trace(function, ())


def test_a_lambda_that_is_made_anew_for_each_call_is_traced_once(traces):
    settings = SimpleNamespace(slope=0.125)
    for _ in range(3):
        tracing.current_trace(lambda acc: ep.where(acc > 0, np.tanh(acc), settings.slope * acc) * SCALE, ())
    assert len(traces) == 1


def test_numbers_that_only_compare_equal_are_told_apart():
    for value in (0.0, -0.0, 0, False, 1, 1.0, True, np.float32(1), np.float64(1), float("nan"), 1 + 0j):
        assert is_current(lambda acc: acc * value)  # noqa: B023
        assert is_current(lambda acc, by=value: acc * by)
        assert is_current(partial(lambda acc, by: acc * by, by=value))


def test_every_way_to_reach_a_value_is_followed(monkeypatch):
    layer, table, row, nested = Layer(), {"gain": 1.0}, [1.0], SimpleNamespace(inner=SimpleNamespace(gain=1.0))
    array, counter = np.ones(1), itertools.count()

    def helper(x):
        return x * SCALE

    functions = [
        layer,
        layer.apply,
        lambda acc: helper(acc),
        wraps(ep.relu)(lambda acc: acc * SCALE),
        lambda acc, kind=Kind.SCALED: kind.apply(acc),
        lambda acc: (lambda: acc * SCALE)(),
        lambda acc: acc * layer.doubled,
        lambda acc: acc * getattr(layer, "ga" + "in"),
        lambda acc: acc * table["gain"],
        lambda acc: acc * table.get("gain"),
        lambda acc: acc * sum(each for each in row),
        lambda acc: acc * nested.inner.gain,
        lambda acc: acc * float(array[0]),
        lambda acc: acc * globals()["SCALE"],
    ]
    for value in (3.0, 5.0):
        layer.gain = table["gain"] = row[0] = nested.inner.gain = array[0] = value
        monkeypatch.setitem(globals(), "SCALE", value)
        assert [is_current(each) for each in functions] == [True] * len(functions)
    assert len({tracing.current_trace(lambda acc: acc * next(counter), ()) for _ in range(3)}) == 3
