"""Bad input gets a clear error before anything is compiled or written."""

import numpy as np
import pytest

import anygemm as ag
from anygemm import _core
from anygemm.arrays import placement
from anygemm.compilation import kernels

A, B = np.ones((4, 3), np.float32), np.ones((3, 5), np.float32)
HUGE = np.broadcast_to(np.float32(1), (2**21, 1))


@pytest.fixture(autouse=True)
def nothing_is_compiled(monkeypatch):
    monkeypatch.setattr(kernels, "program", lambda *_: pytest.fail("a kernel was loaded for a call that is refused"))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": B.T}, ValueError, r"\(4, 3\).*\(5, 3\).*transpose b"),
        ({"a": np.ones((2, 4, 3)), "b": np.ones((3, 3, 5))}, ValueError, "do not broadcast"),
        ({"a": 2.0}, ValueError, "use alpha"),
        ({"a": np.array(2.0)}, ValueError, "use alpha"),
        ({"b": None}, TypeError, "b is None"),
        ({"a": "text"}, TypeError, "a cannot be used.*str"),
        ({"a": A.astype(object)}, TypeError, "a cannot be used.*object.*f32"),
        ({"b": B.astype(np.longdouble)}, TypeError, "b cannot be used.*unsupported"),
        ({"a": [[1, 2, 3], [4]]}, ValueError, "rectangular"),
        ({"a": np.ma.masked_array(A)}, TypeError, "mask"),
        ({"a": ag.TensorSpec((4, 3), "f32")}, TypeError, "plan"),
        ({"beta": 2}, ValueError, "c=out"),
        ({"alpha": np.ones(5)}, TypeError, "alpha must be a number"),
        ({"alpha": None}, TypeError, "alpha must be a number"),
        ({"alpha": 1j}, TypeError, "complex"),
        ({"c": np.ones((5, 4))}, ValueError, r"c has shape \(5, 4\).*\(4, 5\)"),
        ({"c": np.ones((5, 4)), "beta": 0}, ValueError, "c has shape"),
        ({"bias": np.ones(4)}, ValueError, r"bias.*x\[:, None\]"),
        ({"out_dtype": "f16"}, TypeError, "out is f32, but out_dtype is f16"),
        ({"out_dtype": "i8"}, TypeError, "int8"),
        ({"config": (1, [])}, TypeError, "config cannot be"),
        (
            {"a": np.broadcast_to(A, (2**40, 1, 4, 3)), "b": np.broadcast_to(B, (2**31, 3, 5))},
            MemoryError,
            "any memory",
        ),
        ({"precision": "fast"}, ValueError, "tf32x3"),
        ({"backend": "rocm"}, ValueError, "'sycl'"),
        ({"device": 99}, ValueError, "no device 99"),
        ({"device": "tpu:0"}, ValueError, "no device 'tpu:0'"),
        ({"device": 1.5}, TypeError, "device must be"),
        ({"config": {"stages": 2}}, TypeError, r"anygemm\.Config"),
        ({"config": ag.Config(mainloop="sm100")}, ValueError, "no mainloop 'sm100'"),
        ({"config": ag.Config(stages=5)}, ValueError, "stages is 5"),
        ({"config": ag.Config(tile=(8192, 8192, 256))}, ValueError, "bytes of (private|shared) memory"),
    ],
)
def test_a_refused_call_leaves_out_untouched(changes, error, message):
    out = np.full((4, 5), -7, np.float32)
    with pytest.raises(error, match=message) as raised:
        ag.gemm(**{"a": A, "b": B, "out": out} | changes)
    assert isinstance(raised.value, ag.Error)
    assert (out == -7).all()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.broadcast_to(np.float32(0), (4, 5)), "read-only"),
        ([[0.0] * 5] * 4, "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(20, np.float32), (4, 5), (8, 4)), "share memory"),
        (np.zeros((5, 4), np.float32), r"\(5, 4\).*\(4, 5\)"),
        (3, "must be an array"),
    ],
)
def test_a_bad_out(out, message):
    with pytest.raises(ag.Error, match=message):
        ag.gemm(A, B, out=out)


def test_a_result_too_large_for_memory():
    with pytest.raises(MemoryError, match=r"16,384\.0 GiB") as raised:
        ag.gemm(HUGE, HUGE.T)
    assert isinstance(raised.value, ag.Error)


def test_arrays_on_two_devices(device, monkeypatch):
    twin = ag.Device(device.plugin, 1, "a twin", device.target, (device.memory[0], 1), device.token)
    monkeypatch.setattr(placement.registry, "devices", lambda backend=None: [device, twin])
    elsewhere = ag.Array(_core.View(256, 0x220, (3, 5), (20, 4), twin.memory), twin)
    with pytest.raises(ag.PlacementError, match=r"a is on .* but b is on .*twin.*to_device"):
        ag.gemm(ag.to_device(A, device), elsewhere)


def test_a_missing_back_end_is_not_swapped_for_another():
    missing = [name for name in ("cuda", "sycl") if not ag.devices(name)]
    if not missing:
        pytest.skip("both back ends have devices")
    with pytest.raises(ag.BackendError, match=rf"{missing[0]}: .*install"):
        ag.gemm(A, B, backend=missing[0])


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((0, (2, 2), "f32"), {}, "non-null"),
        ((4098, (2, 2), "f32"), {}, "multiple of f32's 4 bytes"),
        ((4096, (2, 2), "f32"), {"byte_strides": (2, 1)}, "counted in elements"),
        ((4096, (2, -2), "f32"), {}, "extent"),
    ],
)
def test_a_bad_pointer(device, arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        ag.from_pointer(*arguments, **keywords, device=device)


def test_every_public_name_exists_and_an_optional_one_says_how_to_get_it(python):
    assert [name for name in ag.__all__ if not hasattr(ag, name)] == []
    assert "import anygemm.torch first" in python(
        "import anygemm\ntry: anygemm.torch\nexcept AttributeError as error: print(error)"
    )


def test_a_keyword_of_another_operation():
    x = np.ones((2, 2))
    for call in (lambda: ag.nearest(x, x, epilogue="relu"), lambda: ag.plan(ag.nearest, x, x, epilogue="relu")):
        with pytest.raises(ag.ArgumentTypeError, match="nearest does not take the keyword 'epilogue'; it takes x, y"):
            call()


def test_a_misplaced_pair_is_blamed_rather_than_its_epilogue():
    x = np.ones((1, 2, 2))
    with pytest.raises(ag.ArgumentTypeError, match="w is a Pair, which only b"):
        ag.conv(x, ag.Pair(x, x), epilogue=lambda g, u: g * u)
