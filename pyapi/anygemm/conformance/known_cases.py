"""Inputs that have broken other GEMM libraries. Each stands for a kind of fault."""

from dataclasses import replace

import numpy as np

from anygemm.arrays import transfer
from anygemm.arrays.array import Array
from anygemm.arrays.memory import from_pointer
from anygemm.backends.protocol import Stream
from anygemm.operations.gemm import gemm
from anygemm.planning.plans import plan
from anygemm_builder.model.dtypes import BF16, F16, F32
from anygemm_builder.model.tensors import TensorSpec

from .accuracy import require_equal
from .guarded import COLUMNS, DENSE, Guarded, Layout
from .subject import Subject


def sizes(subject: Subject) -> None:
    put, room, ones = subject.put, subject.room, np.ones
    subject.expect("a batch of 65536", 8, put(ones((65536, 16, 8))), put(ones((65536, 8, 16))), room((65536, 16, 16)))
    tile = subject.config(subject.dtype, subject.dtype).tile
    n = 65537 * (tile[1] if tile else 1)
    subject.expect("over 65535 column tiles", 1, put(ones((1, 1))), put(ones((1, n), np.int8)), room((1, n)))
    poison = put(np.full((129, 129), np.nan), F32)
    subject.expect(
        "beta = 0 and C = NaN", 2, put(ones((129, 2))), put(ones((2, 129))), room((129, 129)), c=poison, beta=0
    )
    extras = {"c": put(ones((2, 3)), F32), "beta": 2, "bias": put(ones(3), F32)}
    subject.expect("K = 0", 3, put(ones((2, 0))), put(ones((0, 3))), room((2, 3)), **extras)
    for m, n in ((0, 3), (2, 0)):
        subject.expect("an empty result", 0, put(ones((m, 4))), put(ones((4, n))), room((m, n)))
    if subject.device.target.memory_bytes > 2**33:
        _offsets_past_32_bits(subject)


def _offsets_past_32_bits(subject: Subject) -> None:
    device, pitch = subject.device, 2**31
    memory = transfer.allocate(TensorSpec((3, 16), F16, byte_strides=(pitch, 2)), device, Stream())
    rows = np.repeat(np.array([[1], [2], [3]], np.float16), 8, axis=1)
    for index, row in enumerate(rows):
        device.native.copy(0, memory.address + index * pitch, row.ctypes.data, row.nbytes)

    def spread(first: int, shape: tuple[int, ...]) -> Array:
        strides = (pitch, *[2] * (len(shape) - 1))
        return from_pointer(
            memory.address + first, shape, F16, byte_strides=strides[: len(shape)], device=device, owner=memory
        )

    b = subject.put(np.ones((8, 8)), F16)
    subject.expect("a row stride of 2^30", 8 * rows, spread(0, (3, 8)), b, subject.room((3, 8), F16))
    batched = subject.put(np.ones((3, 8, 8)), F16)
    subject.expect(
        "a batch stride of 2^30", 8 * rows[:, None], spread(0, (3, 1, 8)), batched, subject.room((3, 1, 8), F16)
    )
    gemm(subject.put(rows, F16), b, out=spread(16, (3, 8)), config=subject.config(F16, F16))
    found = np.stack([spread(16 + index * pitch, (1, 8)).numpy()[0] for index in range(3)])
    require_equal(found, 8 * rows, f"{subject}, a row stride of 2^30 in out")


def layout(subject: Subject) -> None:
    put, room = subject.put, subject.room
    a, b = put(np.arange(6).reshape(2, 3), F16, DENSE), put(np.arange(12).reshape(3, 4), F16, DENSE)
    subject.expect("pitches under 16 bytes", [[20, 23, 26, 29], [56, 68, 80, 92]], a, b, room((2, 4), F16, DENSE))
    square = put([[0, 1], [2, 3]])
    subject.expect("a column-major out", [[2, 3], [6, 11]], square, square, room((2, 2), layout=COLUMNS))
    backwards = put([[3, 4], [1, 2]], layout=Layout(reversed=True))
    subject.expect("a negative stride", [[3, 4], [1, 2]], backwards, put(np.eye(2)), room((2, 2)))
    shared = from_pointer(
        square.address, (3, 2, 2), square.dtype, byte_strides=(0, *square.byte_strides), device=subject.device
    )
    scales = np.arange(1, 4)[:, None, None]
    subject.expect("a batch stride of 0", scales * [[0, 1], [2, 3]], shared, put(scales * np.eye(2)), room((3, 2, 2)))

    specs = [TensorSpec((128, 128), BF16)] * 2
    planned = plan(gemm, *specs, device=subject.device, config=subject.config(BF16, BF16))
    for offset in (0, 1):
        shifted = replace(DENSE, offset=offset)
        ones, out = put(np.ones((128, 128)), BF16, shifted), room((128, 128), BF16, shifted)
        planned(ones, ones, out=out.array)
        require_equal(out.read(str(subject)), 128, f"{subject}, one plan, {offset} elements into its buffers")

    everything = Guarded(np.ones((2, 999, 999), subject.dtype.numpy), DENSE, subject.device)
    subject.expect("one array as A, B and out", 999, everything.array, everything.array, everything)
    in_place = Guarded(np.ones((70, 70), np.float32), DENSE, subject.device)
    ones = put(np.ones((70, 70)))
    subject.expect("c as out", 72, ones, ones, in_place, c=in_place.array, beta=2)


def precision(subject: Subject) -> None:
    """Unless it is allowed to, f32 must not pass through tf32, which would round this to 1."""
    scaled, identity = (subject.put(scale * np.eye(128), F32) for scale in (1 + 2.0**-12, 1))
    for allowed in ("ieee", "tf32x3"):
        if subject.kernel(F32, F32, allowed):
            subject.expect(
                allowed, 1.000244140625 * np.eye(128), scaled, identity, subject.room((128, 128)), precision=allowed
            )
    # Left to choose, the builder must not take the faster units either.
    require_equal(gemm(scaled, identity).numpy(), 1.000244140625 * np.eye(128), f"{subject}, f32 with no config")
