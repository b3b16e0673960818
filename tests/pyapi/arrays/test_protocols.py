"""Arrays that come in, or go out, through `__array__`, `__array_interface__` or DLPack."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

import anygemm as ag

ONES = np.ones((4, 4), np.float32)
VALUES = np.arange(16, dtype=np.float32).reshape(4, 4)
MASKED = np.ma.masked_greater(VALUES, 7)


class Variable:
    """Gives its array as a netCDF variable does."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.mark.parametrize(
    "masked",
    [
        MASKED,
        Variable(MASKED),
        list(MASKED),
        [[Variable(row) for row in MASKED]],
        [[1.0, 2.0, 3.0, np.ma.masked]] * 4,
        SimpleNamespace(__array_interface__=VALUES.__array_interface__ | {"mask": ~MASKED.mask}),
    ],
    ids=["itself", "__array__", "rows", "nested", "constant", "__array_interface__"],
)
def test_a_mask_is_never_ignored(masked):
    for call in (
        lambda: ag.gemm(masked, ONES),
        lambda: ag.gemm(ONES, ONES, bias=masked),
        lambda: ag.grouped_gemm([ONES], [masked]),
        lambda: ag.nearest(ONES, masked),
        lambda: ag.convolve2d(masked, ONES),
        lambda: ag.plan(ag.gemm, masked, ONES),
    ):
        with pytest.raises(ag.ArgumentTypeError, match="masked"):
            call()


def test_host_interfaces_may_be_swapped_or_misaligned(device):
    swapped, odd = VALUES.astype(">f4"), np.zeros(65, np.uint8)[1:].view(np.float32).reshape(4, 4)
    odd[...] = VALUES
    for array in (swapped, odd):
        for given in (SimpleNamespace(__array_interface__=array.__array_interface__), Variable(array), list(array)):
            np.testing.assert_array_equal(ag.gemm(given, ONES, device=device), VALUES @ ONES)


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(ag.ArgumentError, match="rectangular"):
        ag.gemm(endless, ONES)


@pytest.mark.parametrize(
    ("code", "bits", "lanes"),
    [(1, 4, 1), (0, 1, 1), (1, 4, 2), (2, 32, 4), (2, 8, 1), (4, 32, 1), (6, 1, 1), (2, 32, 0)],
)
def test_dlpack_bits_and_lanes_are_checked(code, bits, lanes):
    def export(**_):
        capsule = ONES.__dlpack__()
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.memmove(tensor + 20, bytes([code, bits, lanes, 0]), 4)  # after the data, the device and the rank
        return capsule

    foreign = SimpleNamespace(__dlpack__=export, dtype="float32")
    for call in (lambda: ag.gemm(foreign, ONES), lambda: ag.grouped_gemm([ONES], [foreign])):
        with pytest.raises(ag.ArgumentTypeError, match="lanes"):
            call()


@pytest.mark.parametrize("copy", [True, None])
def test_numpy_takes_an_array_from_any_device(device, copy):
    array = ag.to_device(VALUES, device).T
    taken = np.from_dlpack(array, device="cpu", copy=copy)
    np.testing.assert_array_equal(taken, VALUES.T)
    if copy or device.kind != "cpu":
        taken[...] = 0
        np.testing.assert_array_equal(array.numpy(), VALUES.T)


def test_a_copy_stays_on_its_device_unless_another_is_named(device):
    from anygemm._core import View

    array = ag.to_device(VALUES, device)
    copy = View.from_dlpack(array.__dlpack__(copy=True))
    assert (copy.memory, copy.address != array.address) == (array.__dlpack_device__(), True)
    np.testing.assert_array_equal(ag.from_pointer(copy.address, (4, 4), "f32", device=device).numpy(), VALUES)
    with pytest.raises(BufferError, match="host"):
        array.__dlpack__(dl_device=(10, 0))
    if device.kind == "cpu":
        np.testing.assert_array_equal(np.from_dlpack(array, copy=True), VALUES)
    else:
        with pytest.raises(BufferError, match="copy"):
            np.from_dlpack(array, device="cpu", copy=False)


def test_exported_memory_is_freed_once_its_readers_are_known_to_have_ended(cpu, monkeypatch):
    from anygemm.arrays import inflight

    freed, answers = [], [False, False, True]
    owner = type("Owner", (), {"__del__": lambda self: freed.append(True)})()
    monkeypatch.setattr(cpu.plugin, "drain", lambda device: answers.pop(0))
    inflight.collect(block=True)
    taken = np.from_dlpack(ag.from_pointer(VALUES.ctypes.data, (4, 4), "f32", device=cpu, owner=owner).T)
    del owner
    assert len(answers) == 3
    del taken
    inflight.collect()
    assert not freed
    inflight.collect()
    assert freed
