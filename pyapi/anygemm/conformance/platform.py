"""The first stages, which test a back end's platform header and native half without multiplying."""

import math
from collections.abc import Sequence

import numpy as np

from anygemm import Array as DeviceArray
from anygemm import _core, to_device
from anygemm.compilation import kernels
from anygemm.plugin import Field, KernelParts, Matrix, as_dtype, words
from anygemm_builder.codegen.emitter import emit
from anygemm_builder.codegen.passes import copy_pass, group_size
from anygemm_builder.codegen.schedule import Launch, Schedule
from anygemm_builder.model.dtypes import BF16, F16, F32, I64, U8
from anygemm_builder.problem.problem import Copy
from anygemm_builder.problem.tiling import Cut, Tiling

from .accuracy import Array, require_equal
from .guarded import COLUMNS, DENSE, ODD, ROWS
from .subject import Subject, sample


def _run(subject: Subject, launch: Launch, arrays: Sequence[DeviceArray]) -> None:
    views = tuple(_core.View(each.address, 0, (), (), subject.device.memory) for each in arrays)
    kernels.program(subject.device, Schedule((launch,))).run(_core.Arguments(str, views, 0, 0), 0, True)


def _probe(subject: Subject, name: str, token: int, expected: Array, what: str, shared_bytes: int = 0) -> None:
    """Runs a kernel of `probes.hpp`. The first two axes of `expected` are the groups and their work-items."""
    groups, items, *_ = expected.shape
    out, tiling = subject.room(expected.shape, I64, DENSE), Tiling((groups, 1, 1), (1,), Cut((1, 1, 1)))
    numbers = Field("items", "i64", words(items)), Field("token", "i64", words(token))
    fields = [Matrix(0, I64, 1, 1, 0, 0, (0,)).field("out"), *numbers]
    parts = KernelParts(["passes/probes.hpp"], {}, fields, name, tiling, items, shared_bytes)
    _run(subject, emit(what, None, parts), [out.array])
    out.require(expected, f"{what} in {groups} groups of {items}")


def launch(subject: Subject) -> None:
    """Every work-item of every group runs, knows which it is, and receives the parameters."""
    for items in sorted({1, group_size(64, subject.device.target)}):
        for groups in (1, 3, 300):
            group, item = np.indices((groups, items))
            expected = np.stack(np.broadcast_arrays(group, groups, item, 2**40 + groups), -1)
            _probe(subject, "probes::Identify", 2**40 + groups, expected, "(group, count, item, parameter)")


def barrier(subject: Subject) -> None:
    """A group's memory is its own, and what is written before a barrier is seen after it."""
    items = group_size(256, subject.device.target)
    for groups, rounds in ((1, 1), (1, 50), (40, 50)):
        expected = np.arange(groups * items, dtype=np.uint32).reshape(groups, items)
        for step in range(rounds):
            expected = 3 * expected + expected[:, (items - 1 - np.arange(items) + step) % items]
        _probe(subject, "probes::Exchange<Config>", rounds, expected, f"{rounds} exchanges", max(16, 4 * items))


def _matrix(position: int, array: DeviceArray) -> Matrix:
    (rows, cols), size = array.shape, array.dtype.itemsize
    down, along = (stride // size for stride in array.byte_strides)
    return Matrix(position, as_dtype(array.dtype), rows, cols, down, along, (0,), math.gcd(16, array.address))


def copies(subject: Subject) -> None:
    """Copies to the device and back, and on the device between layouts and types."""
    generator = np.random.default_rng(13)
    for size in (1, 255, 2**20 + 3):
        data = sample(generator, (size,), U8, exact=False)
        require_equal(to_device(data, subject.device).numpy(), data, f"{size} bytes there and back")

    for source_type, source_layout, out_type in ((F32, ROWS, F32), (F16, ODD, F32), (F32, COLUMNS, BF16)):
        for shape in ((2, 70), (67, 131)):
            values = sample(generator, shape, source_type, exact=False)
            what = f"{shape} from {source_type} in {source_layout} to {out_type}"
            source, out = subject.put(values, source_type, source_layout), subject.room(shape, out_type)
            copy = Copy(what, _matrix(0, source), _matrix(1, out.array), (1,))
            _run(subject, copy_pass(copy, subject.device.target), [source, out.array])
            out.require(values, what)
