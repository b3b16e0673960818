"""Arrays that have `__sycl_usm_array_interface__` and nothing else."""

from types import SimpleNamespace

import numpy as np
import pytest

import anygemm as ag

VALUES = np.arange(16, dtype=np.float32).reshape(4, 4)


@pytest.fixture
def memory(sycl):
    import dpctl.memory

    memory = dpctl.memory.MemoryUSMShared(128, queue=dpctl.SyclQueue(sycl.details))
    memory.copy_from_host(VALUES.view(np.uint8).ravel())
    return memory


def over(memory, shift=0, **fields):
    interface = {"version": 1, "shape": (4, 4), "typestr": "<f4", "syclobj": memory.sycl_queue}
    data = (memory.__sycl_usm_array_interface__["data"][0] + shift, False)
    return SimpleNamespace(__sycl_usm_array_interface__=interface | {"data": data} | fields)


@pytest.mark.parametrize(
    ("fields", "cause"), [({"typestr": ">f4"}, "byte-swapped"), ({"shift": 1}, "not aligned"), ({"mask": 1}, "mask")]
)
def test_what_a_kernel_would_misread_is_refused(memory, fields, cause):
    good, bad = over(memory), over(memory, **fields)
    np.testing.assert_array_equal(ag.gemm(good, good).numpy(), VALUES @ VALUES)
    for call in (
        lambda: ag.gemm(bad, good),
        lambda: ag.gemm(good, good, out=bad),
        lambda: ag.grouped_gemm([good], [bad]),
        lambda: ag.nearest(good, bad),
    ):
        with pytest.raises(ag.Error, match=cause):
            call()


@pytest.mark.parametrize("kind", ["queue capsule", "context capsule", "context", "filter", "object"])
def test_every_kind_of_syclobj_works_again_and_again(memory, kind):
    queue = memory.sycl_queue
    syclobj = {
        "queue capsule": queue._get_capsule(),
        "context capsule": queue.sycl_context._get_capsule(),
        "context": queue.sycl_context,
        "filter": queue.sycl_device.filter_string,
        "object": SimpleNamespace(_get_capsule=queue._get_capsule),
    }[kind]
    x, out = over(memory, syclobj=syclobj), over(memory, shift=64, syclobj=syclobj)
    np.testing.assert_array_equal(ag.gemm(x, x).numpy(), VALUES @ VALUES)
    ag.gemm(x, x, out=out)
    np.testing.assert_array_equal(np.frombuffer(memory, np.float32)[16:], (VALUES @ VALUES).ravel())
    assert ag.gemm(over(memory, syclobj=syclobj, shape=(0, 4)), x).shape == (0, 4)
    assert "used" not in repr(syclobj)
