"""A `Target` checks what it is given."""

import numpy as np
import pytest

import anygemm as ag


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("compute_units", 0),
        ("compute_units", "4"),
        ("clock_hz", None),
        ("bandwidth", float("nan")),
        ("shared_bytes", -1),
        ("shared_bytes", "48K"),
        ("vector_bytes", 24),
        ("atomic_adds", "f32"),
        ("features", "avx2"),
        ("features", None),
        ("features", [1]),
    ],
)
def test_a_bad_value_gets_an_error_that_names_its_field(field, value):
    with pytest.raises(ag.ArgumentError, match=f"a target's {field} must be"):
        ag.Target(**{field: value})


def test_names_may_come_from_a_generator_and_numbers_from_numpy():
    target = ag.Target(compute_units=np.int64(4), features=iter(["fma", "avx2"]), atomic_adds=iter(["float32"]))
    assert target == ag.Target(compute_units=4, features=("avx2", "fma"), atomic_adds=("f32",))
