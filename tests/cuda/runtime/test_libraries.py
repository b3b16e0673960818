"""PyTorch, CuPy and raw CUDA memory, on the caller's streams."""

import gc
import time
from types import SimpleNamespace

import numpy as np
import pytest

import anygemm as ag

LONG = 200_000_000  # cycles of a kernel that holds a stream up


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_torch_result_is_a_tensor_on_the_same_device(torch, dtype):
    a, b = (torch.randint(-3, 4, shape, device="cuda").to(getattr(torch, dtype)) for shape in ((300, 64), (200, 64)))
    result = ag.gemm(a, b.T)
    assert (result.device, result.dtype) == (a.device, a.dtype)
    assert torch.equal(result, (a.double() @ b.double().T).to(a.dtype))


def test_host_arrays_beside_a_tensor_are_copied(torch):
    a, out = torch.ones(40, 8, device="cuda"), np.zeros((40, 6), np.float32)
    result = ag.gemm(a, np.ones((8, 6), np.float32), bias=[1.0] * 6)
    assert result.is_cuda
    assert (result == 9).all()
    assert ag.gemm(a, np.ones((8, 6), np.float32), out=out) is out
    assert (out == 8).all()


def test_a_tensor_is_never_moved_to_another_device(torch):
    a = torch.ones(4, 4, device="cuda")
    with pytest.raises(ag.PlacementError, match="backend='sycl'"):
        ag.gemm(a, a, backend="sycl")


@pytest.mark.parametrize("how", ["current", "object", "handle"])
def test_work_is_ordered_on_the_callers_stream(torch, how):
    a, b, side = torch.zeros(64, 64, device="cuda"), torch.ones(64, 64, device="cuda"), torch.cuda.Stream()
    ag.gemm(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
        a.fill_(2)
        if how == "current":
            result = ag.gemm(a, b)
    if how != "current":
        result = ag.gemm(a, b, stream=side if how == "object" else side.cuda_stream)
    side.synchronize()
    assert (result == 128).all()


@pytest.mark.parametrize("config", [None, ag.Config(split_k=2, repack=(True, True))], ids=["plain", "workspace"])
def test_a_graph_replays_with_new_contents(torch, config):
    a, b = (torch.ones(shape, device="cuda", dtype=torch.bfloat16) for shape in ((64, 256), (256, 64)))
    ag.gemm(a, b, config=config)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ag.gemm(a, b, config=config)
    for value in (2, 3):
        a.fill_(value)
        graph.replay()
        assert (result == 256 * value).all()


def test_a_first_call_may_be_captured(torch):
    a, graph = torch.ones(33, 33, device="cuda", dtype=torch.int16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ag.gemm(a, a, epilogue=lambda acc: acc + 4321)
    graph.replay()
    assert (result == 4354).all()


def test_a_capture_goes_on_while_a_better_kernel_is_compiled_and_loaded(torch):
    x, w = (torch.ones(rows, 520, device="cuda", dtype=torch.float16) for rows in (3000, 1000))
    graph, out = torch.cuda.CUDAGraph(), torch.zeros(700, 1000, device="cuda")

    def add_product(m):
        ag.gemm(x[:m], w.T, c=out[:m], out=out[:m], epilogue=lambda acc: acc + 5)

    for m in (1, 300):
        add_product(m)
    with torch.cuda.graph(graph):
        for _ in range(400):
            add_product(700)
            time.sleep(0.01)
    out.zero_()
    graph.replay()
    assert (out == 400 * 525).all()


def test_a_packed_operand_may_first_be_used_in_a_capture(torch):
    x, w = (torch.ones(shape, device="cuda", dtype=torch.float16) for shape in ((2048, 1001), (1001, 1001)))
    packed, graph = ag.pack(w), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ag.gemm(x, packed, config=ag.Config(repack=(True, True)))
        found = ag.nearest(x, packed)
    x.fill_(2)
    graph.replay()
    assert (result == 2002).all() and torch.allclose(found.distances.float(), torch.tensor(1001**0.5).cuda(), 1e-3)


def test_each_product_of_a_chain_sees_the_one_before(torch):
    x = expected = torch.randint(-8, 9, (2048, 2048), device="cuda").bfloat16()
    shift = torch.eye(2048, device="cuda").roll(1, 1).bfloat16()
    for step in range(30):
        x = ag.gemm(x, shift, config=ag.Config(split_k=1 + step % 2))
    assert torch.equal(x, expected.roll(30, 1))


def test_dropped_arrays_outlive_their_kernel(torch, gpu):
    a, b = (ag.to_device(np.full((256, 256), value, np.float32), gpu) for value in (1, 2))
    side = torch.cuda.Stream()
    ag.gemm(a, b).numpy()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
    result = ag.gemm(a, b, stream=side)
    del a, b
    gc.collect()
    reused = [ag.to_device(np.full((256, 256), 7, np.float32), gpu) for _ in range(4)]
    assert (result.numpy() == 512).all()
    assert (reused[0].numpy() == 7).all()


def test_our_arrays_mix_with_tensors(torch, gpu):
    weights = ag.to_device(np.arange(12, dtype=np.float32).reshape(4, 3), gpu)
    result = ag.gemm(torch.ones(2, 3, device="cuda"), weights.T)
    assert result.tolist() == [[3, 12, 21, 30]] * 2
    assert torch.from_dlpack(weights).data_ptr() == weights.address


def test_a_result_too_large_is_refused_and_the_next_call_works(torch):
    tall = torch.ones(2**20, 1, device="cuda")
    with pytest.raises(ag.OutOfMemoryError, match="GiB"):
        ag.gemm(tall, tall.T)
    assert ag.gemm(tall.T, tall).item() == 2**20


def test_cupy_arrays_on_their_own_and_a_chosen_stream(cupy):
    a = cupy.arange(12, dtype=cupy.float32).reshape(3, 4)
    expected = a.get()[::-1] @ a.get().T
    with cupy.cuda.Stream(non_blocking=True) as side:
        cupy.cuda.Device().synchronize()
        result = ag.gemm(a[::-1], a.T)
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_array_equal(result.get(), expected)
    np.testing.assert_array_equal(ag.gemm(a[::-1], a.T, stream=side).get(stream=side), expected)


def test_the_cuda_array_interface_and_raw_pointers(cupy, gpu):
    a = cupy.arange(12, dtype=cupy.float32).reshape(3, 4)
    foreign = SimpleNamespace(__cuda_array_interface__=a.__cuda_array_interface__)
    raw = ag.from_pointer(a.data.ptr, (4, 3), "f32", byte_strides=(4, 16), device=gpu, owner=a)
    np.testing.assert_array_equal(ag.gemm(foreign, raw).numpy(), a.get() @ a.get().T)


@pytest.mark.parametrize("stream", ["default", 7, -1, True])
def test_a_bad_stream_is_refused(gpu, stream):
    with pytest.raises(ag.PlacementError, match="stream"):
        ag.gemm(np.eye(2), np.eye(2), device=gpu, stream=stream)


def test_a_bound_list_keeps_the_memory_it_was_given(gpu, torch):
    a, b, out = (torch.ones(64, 64, device="cuda") for _ in range(3))
    run = ag.plan(ag.grouped_gemm, [a], [b]).bind([a], [b], out=[out])
    a.data = torch.zeros(1, device="cuda")
    reusers = [torch.zeros(64, 64, device="cuda") for _ in range(8)]
    assert (run()[0] == 64).all()
    assert not any(each.any() for each in reusers)


def test_grouped_calls_are_captured_with_offsets_read_on_the_device(gpu, torch):
    a, b = (torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in ((8, 8), (2, 8, 8)))
    offsets, rows = torch.tensor([2, 5], device="cuda"), torch.arange(8, device="cuda")
    out, total = (torch.zeros(8, 8, device="cuda") for _ in range(2))
    lists, arrays = ([a], [b[0]]), {"scatter": [rows], "out": total}
    run = ag.plan(ag.grouped_gemm, *lists, **arrays, accumulate=True).bind(*lists, **arrays)
    ag.grouped_gemm(a, b, offsets=offsets, gather=rows, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ag.grouped_gemm(a, b, offsets=offsets, gather=rows, out=out)
        run()
    offsets[1], rows[0] = 7, 99
    graph.replay()
    assert out[:, 0].tolist() == [0, 8, 8, 8, 8, 8, 8, 0]
    assert total[:, 0].tolist() == [0] + [8] * 7
