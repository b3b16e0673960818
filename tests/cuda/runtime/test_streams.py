"""Order between streams, graph capture, and device memory. Each race is provoked by holding one stream up."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import anygemm as ag

LONG = 600_000_000  # cycles of a kernel that holds a stream up
SPLIT = ag.Config(split_k=8)  # it needs workspace


def interface_of(tensor, **fields):
    return SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__ | fields, tensor=tensor)


@pytest.mark.parametrize("held_up", ["side", "current"])
@pytest.mark.parametrize("way", ["gemm", "plan", "list", "negative"])
def test_a_lazy_tensor_is_copied_on_the_calls_stream(torch, held_up, way):
    a, b = (torch.ones(64, 64, dtype=torch.complex64, device="cuda") for _ in "ab")
    side, plan, real = torch.cuda.Stream(), ag.plan(ag.gemm, a, b), torch.ones(64, 64, device="cuda")
    call = {
        "gemm": lambda: ag.gemm(a.conj(), b, stream=side).imag,
        "plan": lambda: plan(a.conj(), b, stream=side.cuda_stream).imag,
        "list": lambda: ag.grouped_gemm([a.conj()], [b], stream=side)[0].imag,
        "negative": lambda: ag.gemm(a.conj().imag, real, stream=side),
    }[way]
    a.fill_(1j)
    torch.cuda.synchronize()
    call()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    if held_up == "current":
        torch.cuda._sleep(LONG)
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG if held_up == "side" else 1)
        a.fill_(2j)
    result = call()
    torch.cuda.synchronize()
    assert (result == -128).all()


@pytest.mark.parametrize("exported_on_side", [True, False])
def test_exported_memory_outlives_a_reader_on_a_side_stream(torch, gpu, exported_on_side):
    side, copy = torch.cuda.Stream(), torch.zeros(256, 256, device="cuda")
    with torch.cuda.stream(side if exported_on_side else torch.cuda.current_stream()):
        taken = torch.from_dlpack(ag.to_device(np.ones((256, 256), np.float32), gpu).T).T
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
        copy.copy_(taken)
    del taken
    reusers = [ag.to_device(np.full((256, 256), 7, np.float32), gpu) for _ in range(4)]
    torch.cuda.synchronize()
    assert (copy == 1).all()
    assert (reusers[0].numpy() == 7).all()


def test_exported_memory_may_be_dropped_during_a_capture(torch, gpu):
    taken, graph = torch.from_dlpack(ag.to_device(np.ones(8, np.float32), gpu)), torch.cuda.CUDAGraph()
    x = torch.ones(64, 64, device="cuda")
    with torch.cuda.graph(graph):
        del taken
        result = ag.gemm(x, x, stream=torch.cuda.current_stream())
    graph.replay()
    assert (result == 64).all()


@contextmanager
def green_context(gpu):
    from anygemm_cuda.runtime.driver import bindings, checked

    cuda = bindings("driver")
    device = checked(cuda.cuDeviceGet(gpu.index))
    whole = checked(cuda.cuDeviceGetDevResource(device, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    parts, _, _ = checked(cuda.cuDevSmResourceSplitByCount(1, whole, 0, 16))
    description = checked(cuda.cuDevResourceGenerateDesc(parts[:1], 1))
    green = checked(cuda.cuGreenCtxCreate(description, device, cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM))
    checked(cuda.cuCtxPushCurrent(checked(cuda.cuCtxFromGreenCtx(green))))
    try:
        yield checked(cuda.cuGreenCtxStreamCreate(green, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    finally:
        checked(cuda.cuCtxPopCurrent())


@pytest.mark.parametrize("way", ["direct", "host operand", "green stream"])
def test_work_is_ordered_in_a_green_context(torch, gpu, way):
    a, b, out = (torch.ones(4096, 4096, device="cuda") for _ in range(3))
    seen, operand = torch.zeros(1, device="cuda"), b.cpu().numpy() if way == "host operand" else b
    torch.cuda.synchronize()
    with green_context(gpu) as green_stream:
        stream = torch.cuda.ExternalStream(int(green_stream)) if way == "green stream" else torch.cuda.current_stream()
        for value in (2, 3):  # the first round loads kernels, which waits
            with torch.cuda.stream(stream):
                torch.cuda._sleep(LONG)
                a.fill_(value)
                ag.gemm(a, operand, out=out)
                seen.copy_(out[-1, -1:])
                assert seen.item() == 4096 * value


def test_a_capture_that_would_allocate_an_array_is_refused_and_goes_on(torch, gpu):
    x = ag.to_device(np.ones((64, 512), np.float32), gpu)
    out, graph = ag.to_device(np.zeros((64, 64), np.float32), gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream()
        with pytest.raises(ag.BackendError, match="out="):
            ag.gemm(x, x.T, stream=stream)
        with pytest.raises(ag.BackendError, match="host"):
            ag.gemm(x, np.ones((512, 64), np.float32), out=out, stream=stream)
        ag.gemm(x, x.T, c=out, out=out, stream=stream, config=SPLIT)
    for replays in (1, 2, 3):
        graph.replay()
        assert (out.numpy() == 512 * replays).all()


@pytest.mark.parametrize("fields", [{"version": 2}, {"version": 3, "stream": None}, {"version": 3, "stream": 1}])
@pytest.mark.parametrize("role", ["a", "b", "out"])
def test_an_array_interface_is_captured_beside_tensors(torch, fields, role):
    if role == "a" and fields.get("stream"):
        pytest.skip("the first array's stream is the call's")
    tensors = {name: torch.ones(64, 64, device="cuda") for name in ("a", "b", "out")}
    foreign, graph = interface_of(tensors[role], **fields), torch.cuda.CUDAGraph()
    if "stream" not in fields:
        foreign.__cuda_array_interface__.pop("stream", None)
    with torch.cuda.graph(graph):
        ag.gemm(**tensors | {role: foreign})
    for value in (2, 3):
        tensors["a"].fill_(value)
        graph.replay()
        assert (tensors["out"] == 64 * value).all()


def test_an_array_interface_is_waited_for_on_the_stream_it_names(torch):
    a, b, side = torch.ones(64, 64, device="cuda"), torch.ones(64, 64, device="cuda"), torch.cuda.Stream()
    for value in (2, 3):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(LONG)
            b.fill_(value)
        assert (ag.gemm(a, interface_of(b, version=3, stream=side.cuda_stream)) == 64 * value).all()


def test_an_array_interface_that_would_be_misread_is_refused(torch):
    x = torch.ones(8, 8, device="cuda")
    odd = {"data": (x.data_ptr() + 1, False), "shape": (4, 8)}
    for cause, fields in {"byte-swapped": {"typestr": ">f4"}, "not aligned": odd, "mask": {"mask": x}}.items():
        with pytest.raises(ag.Error, match=cause):
            ag.gemm(interface_of(x, **fields), x)


@pytest.mark.parametrize("library", ["torch", "cupy", "anygemm"])
@pytest.mark.parametrize("kind", ["torch.Stream", "legacy", "per thread", "CUstream"])
def test_every_kind_of_stream_orders_the_call(torch, cupy, gpu, library, kind):
    from cuda.bindings import driver

    generic, a = torch.Stream("cuda"), torch.ones(64, 512, device="cuda")
    with generic:
        handle = torch.cuda.current_stream().cuda_stream
    given = {"torch.Stream": generic, "legacy": 1, "per thread": 2, "CUstream": driver.CUstream(handle)}[kind]
    handle = {"legacy": 0, "per thread": 2}.get(kind, handle)
    x = {"torch": a, "cupy": cupy.asarray(a), "anygemm": ag.from_pointer(a.data_ptr(), a.shape, "f32", device=gpu)}
    for value in (2, 3):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()):
            torch.cuda._sleep(LONG)
            a.fill_(value)
        result = ag.gemm(x[library], x[library].T, stream=given, config=SPLIT)
        torch.cuda.synchronize()
        assert (torch.from_dlpack(result) == 512 * value**2).all()


def test_a_stream_of_another_device_is_refused(torch):
    x = torch.ones(4, 4, device="cuda")
    with pytest.raises(ag.PlacementError, match="CUDA stream"):
        ag.gemm(x, x, stream=torch.Stream("cpu"))


@pytest.mark.parametrize("way", ["current", "chosen", "list"])
def test_workspace_comes_from_pytorchs_allocator(torch, way):
    x, out = torch.ones(64, 512, device="cuda"), torch.empty(64, 64, device="cuda")
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    if way == "list":  # an output that overlaps an input needs a temporary
        out.fill_(2)
        ag.grouped_gemm([out], [out], out=[out])
    else:
        ag.gemm(x, x.T, out=out, config=SPLIT, stream=torch.cuda.Stream() if way == "chosen" else None)
    assert torch.cuda.max_memory_allocated() >= torch.cuda.memory_allocated() + out.nbytes
    assert torch.cuda.memory_allocated() <= before
    torch.cuda.synchronize()
    assert (out == (256 if way == "list" else 512)).all()


def test_a_cupy_graph_keeps_its_workspace_out_of_the_pool(cupy):
    x, out = cupy.ones((64, 512), "f4"), cupy.zeros((64, 64), "f4")
    ag.gemm(x, x.T, out=out, config=SPLIT)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        stream.begin_capture()
        ag.gemm(x, x.T, out=out, config=SPLIT)
        graph = stream.end_capture()
        reusers = [cupy.full((8, 64, 64), 7, "f4") for _ in range(4)]
        for value in (2, 3):
            x.fill(value)
            graph.launch()
            assert (out == 512 * value**2).all()
        assert all((each == 7).all() for each in reusers)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_calls_work_while_a_library_keeps_all_free_memory_idle(request, gpu, library):
    if hasattr(request.config, "workerinput"):
        pytest.skip("it fills the GPU, which the other workers need")
    module = request.getfixturevalue(library)
    options = {"device": "cuda"} if library == "torch" else {}
    x = module.ones((4096, 4096), dtype=module.float32, **options)
    out, host = x * 0, np.ones((4096, 32768), np.float32)
    plan = ag.plan(ag.gemm, x, x, out=out, config=SPLIT)
    gc.collect()
    blocks, size = [], 2**36
    while size >= 2**21:
        try:
            blocks.append(module.empty(size, dtype=module.uint8, **options))
        except (MemoryError, RuntimeError):
            size //= 2
    blocks.clear()
    try:
        assert plan(x, x, out=out)[-1, -1] == 4096
        assert ag.gemm(x[:64], host)[-1, -1] == 4096  # the copy of the host array needs room too
    finally:
        module.cuda.empty_cache() if library == "torch" else module.get_default_memory_pool().free_all_blocks()
