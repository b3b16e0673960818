"""Inputs that have broken other GEMM libraries. Each stands for a kind of fault."""

from dataclasses import replace

import numpy as np

from anygemm import Array, TensorSpec, from_pointer, gemm, plan
from anygemm.arrays import transfer
from anygemm.plugin import Stream
from anygemm_builder.model.dtypes import BF16, E4M3, F16, F32

from .accuracy import require_equal
from .guarded import COLUMNS, DENSE, Layout
from .subject import Skipped, Subject


def sizes(subject: Subject) -> None:
    put, room, expect, ones = subject.put, subject.room, subject.expect, np.ones
    expect("a batch of 65536", 8, put(ones((65536, 16, 8))), put(ones((65536, 8, 16))), room((65536, 16, 16)))
    n = 65537 * subject.config().tile[1]
    expect("over 65535 column tiles", 1, put(ones((1, 1))), put(ones((1, n), np.int8)), room((1, n)))
    poison = put(np.full((129, 129), np.nan), F32)
    expect("beta = 0 and C = NaN", 2, put(ones((129, 2))), put(ones((2, 129))), room((129, 129)), c=poison, beta=0)
    extras = {"c": put(ones((2, 3)), F32), "beta": 2, "bias": put(ones(3), F32)}
    expect("K = 0", 3, put(ones((2, 0))), put(ones((0, 3))), room((2, 3)), **extras)
    for m, n in ((0, 3), (2, 0)):  # these fail if they raise, or write in the guard bands
        expect("an empty result", 0, put(ones((m, 4))), put(ones((4, n))), room((m, n)))


def offsets_past_32_bits(subject: Subject) -> None:
    device, pitch = subject.device, 2**31
    if device.target.memory_bytes <= 2**33:
        raise Skipped("it needs a device with more than 8 GiB")
    memory = transfer.allocate(TensorSpec((3, 16), F16, byte_strides=(pitch, 2)), device, Stream())
    rows = np.repeat(np.array([[1], [2], [3]], np.float16), 8, axis=1)
    for index, row in enumerate(rows):
        device.native.copy(0, memory.address + index * pitch, row.ctypes.data, row.nbytes)

    def spread(first: int, shape: tuple[int, ...]) -> Array:
        """An array that starts `first` bytes into the memory, and whose first axis has the huge stride."""
        strides = [pitch] + [2] * (len(shape) - 1)
        return from_pointer(memory.address + first, shape, F16, byte_strides=strides, device=device, owner=memory)

    b, batched, room = subject.put(np.ones((8, 8)), F16), subject.put(np.ones((3, 8, 8)), F16), subject.room
    subject.expect("a row stride of 2^30", 8 * rows, spread(0, (3, 8)), b, room((3, 8), F16))
    subject.expect("a batch stride of 2^30", 8 * rows[:, None], spread(0, (3, 1, 8)), batched, room((3, 1, 8), F16))
    gemm(subject.put(rows, F16), b, out=spread(16, (3, 8)), config=subject.config(F16))
    found = np.stack([spread(16 + index * pitch, (1, 8)).numpy()[0] for index in range(3)])
    require_equal(found, 8 * rows, "a row stride of 2^30 in out")


def layout(subject: Subject) -> None:
    put, room, expect = subject.put, subject.room, subject.expect
    a, b = put(np.arange(6).reshape(2, 3), F16, DENSE), put(np.arange(12).reshape(3, 4), F16, DENSE)
    expect("pitches under 16 bytes", [[20, 23, 26, 29], [56, 68, 80, 92]], a, b, room((2, 4), F16, DENSE))
    square = put([[0, 1], [2, 3]])
    expect("a column-major out", [[2, 3], [6, 11]], square, square, room((2, 2), layout=COLUMNS))
    backwards = put([[3, 4], [1, 2]], layout=Layout(reversed=True))
    expect("a negative stride", [[3, 4], [1, 2]], backwards, put(np.eye(2)), room((2, 2)))
    strides, scales = (0, *square.byte_strides), np.arange(1, 4)[:, None, None]
    shared = from_pointer(square.address, (3, 2, 2), square.dtype, byte_strides=strides, device=subject.device)
    expect("a batch stride of 0", scales * [[0, 1], [2, 3]], shared, put(scales * np.eye(2)), room((3, 2, 2)))

    spec = TensorSpec((128, 128), BF16)
    planned = plan(gemm, spec, spec, device=subject.device, config=subject.config(BF16))
    for shifted in (DENSE, replace(DENSE, offset=1)):
        ones, out = put(np.ones((128, 128)), BF16, shifted), room((128, 128), BF16, shifted)
        planned(ones, ones, out=out.array)
        out.require(128, f"one plan, {shifted.offset} elements into its buffers")

    everything = subject.filled(np.ones((2, 999, 999)), subject.dtype, DENSE)
    expect("one array as A, B and out", 999, everything.array, everything.array, everything)
    ones, in_place = put(np.ones((70, 70))), subject.filled(np.ones((70, 70)), F32, DENSE)
    expect("c as out", 72, ones, ones, in_place, c=in_place.array, beta=2)


def long_fp8_sum(subject: Subject) -> None:
    """Matrix units keep so few bits of an fp8 sum that by themselves they would stop counting at 2^14."""
    a, b = subject.put(np.ones((16, 2**16)), E4M3), subject.put(np.ones((2**16, 16)), E4M3, COLUMNS)
    subject.expect("a long sum", 2**16, a, b, subject.room((16, 16)))


def precision(subject: Subject) -> None:
    """Unless a call allows it, f32 must not pass through tf32, which would round 1 + 2^-12 to 1."""
    expected = (1 + 2.0**-12) * np.eye(128)
    a, b = subject.put(expected, F32), subject.put(np.eye(128), F32)
    for allowed in ("ieee", "tf32x3"):
        if subject.takes(F32, allowed):
            subject.expect(allowed, expected, a, b, subject.room((128, 128)), precision=allowed)
            _infinities(subject, allowed)
    subject.expect("the builder's own choice", expected, a, b, subject.room((128, 128)), config=None)


def _infinities(subject: Subject, allowed: str) -> None:
    """An infinity stays one, whatever the last bits of the numbers that it meets, and if it meets another."""
    a, b = np.ones((128, 128)), np.ones((128, 128))
    a[3:6, 5] = np.inf, -np.inf, -2
    b[5, 7:11] = np.inf, -np.inf, 1 + 2.0**-12, 1 - 2.0**-12
    expected = (a[:, :, None] * b).sum(1)
    operands = subject.put(a, F32), subject.put(b, F32), subject.room((128, 128))
    subject.expect(f"infinities as {allowed}", expected, *operands, precision=allowed)
