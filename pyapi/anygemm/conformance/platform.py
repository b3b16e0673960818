"""The first stages, which test a back end's platform header and native half without multiplying."""

import math
from collections.abc import Sequence

import numpy as np

from anygemm import _core
from anygemm.arrays.array import Array as DeviceArray
from anygemm.arrays.memory import to_device
from anygemm.compilation import kernels
from anygemm_builder.codegen.emitter import KernelParts, emit
from anygemm_builder.codegen.passes import copy_pass, group_size
from anygemm_builder.codegen.schedule import Launch, Schedule
from anygemm_builder.model.dtypes import BF16, F16, F32, I64, U8, as_dtype
from anygemm_builder.problem.fields import Field, words
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.problem import Copy
from anygemm_builder.problem.tiling import Cut, Tiling

from .accuracy import Array, require_equal
from .guarded import COLUMNS, DENSE, ROWS, Layout
from .subject import Subject, sample


def _run(subject: Subject, launch: Launch, arrays: Sequence[DeviceArray]) -> None:
    views = tuple(_core.View(each.address, 0, (), (), subject.device.memory) for each in arrays)
    kernels.program(subject.device, Schedule((launch,))).run(_core.Arguments(str, views, 0, 0), 0, True)


def _probe(subject: Subject, name: str, shape: tuple[int, ...], token: int, what: str) -> Array:
    """`shape` starts with the number of groups, and of work-items in each."""
    groups, items, *_ = shape
    fields = [
        Matrix(0, I64, 1, 1, 0, 0, (0,)).field("out"),
        Field("items", "i64", words(items)),
        Field("token", "i64", words(token)),
    ]
    tiling, shared_bytes = Tiling((groups, 1, 1), (1,), Cut((1, 1, 1))), max(16, 4 * items) * ("Exchange" in name)
    out = subject.room(shape, I64, DENSE)
    _run(
        subject,
        emit(what, None, KernelParts(["passes/probes.hpp"], {}, fields, name, tiling, items, shared_bytes)),
        [out.array],
    )
    return out.read(what)


def launch(subject: Subject) -> None:
    """Every work-item of every group runs, knows which it is, and receives the parameters."""
    for items in sorted({1, group_size(64, subject.device.target)}):
        for groups in (1, 3, 300):
            what = f"{subject}, (group, count, item, parameter) in {groups} groups of {items}"
            group, item = np.indices((groups, items))
            expected = np.stack(np.broadcast_arrays(group, groups, item, 2**40 + groups), -1)
            require_equal(_probe(subject, "probes::Identify", (groups, items, 4), 2**40 + groups, what), expected, what)


def barrier(subject: Subject) -> None:
    """A group's memory is its own, and what is written before a barrier is seen after it."""
    items = group_size(256, subject.device.target)
    for groups, rounds in ((1, 1), (1, 50), (40, 50)):
        expected = np.arange(groups * items, dtype=np.uint32).reshape(groups, items)
        for step in range(rounds):
            expected = 3 * expected + expected[:, (items - 1 - np.arange(items) + step) % items]
        what = f"{subject}, {rounds} exchanges in {groups} groups of {items}"
        require_equal(_probe(subject, "probes::Exchange<Config>", (groups, items), rounds, what), expected, what)


def _matrix(position: int, array: DeviceArray) -> Matrix:
    (rows, cols), size = array.shape, array.dtype.itemsize
    down, along = (stride // size for stride in array.byte_strides)
    return Matrix(position, as_dtype(array.dtype), rows, cols, down, along, (0,), math.gcd(16, array.address))


def copies(subject: Subject) -> None:
    """To the device and back; and on it, between layouts and types."""
    generator = np.random.default_rng(13)
    for size in (1, 255, 2**20 + 3):
        data = sample(generator, (size,), U8, exact=False)
        require_equal(to_device(data, subject.device).numpy(), data, f"{subject}, {size} bytes there and back")

    odd = Layout(multiple=2, extra=1, offset=1, reversed=True)
    for source_type, source_layout, out_type in ((F32, ROWS, F32), (F16, odd, F32), (F32, COLUMNS, BF16)):
        for shape in ((2, 70), (67, 131)):
            values, what = (
                sample(generator, shape, source_type, exact=False),
                f"{subject}, {shape} from {source_type} in {source_layout} to {out_type}",
            )
            source, out = subject.put(values, source_type, source_layout), subject.room(shape, out_type)
            copy = Copy(what, _matrix(0, source), _matrix(1, out.array), (1,))
            _run(subject, copy_pass(copy, subject.device.target), [source, out.array])
            require_equal(out.read(what), values, what)
