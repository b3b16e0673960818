"""`quantize` and `dequantize`, which multiply nothing and so have no choice of kernels."""

import math
import struct
from dataclasses import replace

from anygemm_builder.codegen.emitter import emit
from anygemm_builder.codegen.passes import copy_pass, group_size
from anygemm_builder.codegen.schedule import Launch, Schedule
from anygemm_builder.codegen.teams import team_parts
from anygemm_builder.epilogue.graph import Graph
from anygemm_builder.model.dtypes import F32, U8, DType
from anygemm_builder.model.quantized import E2M1, PANEL, Encoding, QuantizedArgument, Storage
from anygemm_builder.model.shapes import ceil_div, power_of_two_up_to, round_up
from anygemm_builder.model.target import Target
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec
from anygemm_builder.problem.fields import Field, words
from anygemm_builder.problem.matrix import WORKSPACE, Matrix
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Copy, Problem
from anygemm_builder.problem.quantized import Codes
from anygemm_builder.problem.tiling import Cut, Tiling
from anygemm_builder.problem.workspace import Workspace

_LANES = 8
"""The elements that a work-item takes at a time: one word of 4-bit codes."""
_TILE_ELEMENTS = 4096
_SURVEY_BANDS = 512


class Conversion(Problem):
    """A problem that converts the matrices of `a` into those of its one output. This plain kind dequantises."""

    @classmethod
    def of(cls, source: Matrix, destination: Matrix, batch: tuple[int, ...]) -> "Conversion":
        copying = Graph.converting(F32, F32)
        return cls(Operand(source), Operand(source.transposed()), batch, F32, copying, (), (destination,))

    @property
    def flops(self) -> int:
        return 0

    def schedule(self, target: Target) -> Schedule:
        copy = Copy("dequantize", self.a.matrix, self.outputs[0], self.batch)
        return Schedule(() if self.empty else (copy_pass(copy, target),))


class Quantization(Conversion):
    """A conversion whose output is quantised."""

    def schedule(self, target: Target) -> Schedule:
        source, codes, workspace = self.a.matrix, self.outputs[0], Workspace()
        assert isinstance(codes, Codes)
        if self.empty:
            return Schedule(())
        launches, largest = [], None
        if codes.storage.encoding.has_global_scale:  # it comes from the whole matrix's largest magnitude
            largest = source
            for bands in (_SURVEY_BANDS, 1):
                survey, largest = _survey(largest, self.batch, bands, workspace, target)
                launches.append(survey)
        codes = replace(codes, storage=codes.storage.for_target(target))
        return Schedule((*launches, _encoding_pass(source, codes, largest, self.batch, target)), workspace.size)


def _matrices(array: ArrayArgument) -> Matrix:
    rank = max(3, len(array.spec.shape))
    *batch_strides, row_stride, col_stride = array.strides(rank)
    if isinstance(array, QuantizedArgument):
        return Codes.of(array, batch_strides)
    extents, strides = array.spec.shape[-2:], (row_stride, col_stride, tuple(batch_strides))
    return Matrix(array.position, array.spec.dtype, extents[0], extents[1], *strides, array.alignment)


def dequantization(codes: QuantizedArgument, out: int, dtype: DType) -> tuple[Problem, TensorSpec]:
    """The problem of `dequantize`, and the layout of its result, which is the argument at position `out`."""
    codes = codes.as_matrices(F32)
    result = ArrayArgument(out, TensorSpec(codes.spec.shape, dtype))
    return Conversion.of(_matrices(codes), _matrices(result), codes.spec.shape[:-2] or (1,)), result.spec


def quantization(w: ArrayArgument, out: int, encoding: Encoding) -> tuple[Problem, TensorSpec]:
    """The problem of `quantize`, and the layout of its result, which is the bytes of a `Storage`."""
    storage = Storage(encoding, w.spec.shape, in_panels=False)
    result = QuantizedArgument(out, TensorSpec(storage.nbytes, U8), storage=storage, turned=False)
    batch = w.spec.shape[:-2] or (1,)
    return Quantization.of(_matrices(w), _matrices(result.as_matrices(F32)), batch), result.spec


def _launch(
    purpose: str, mainloop: str, fields: list[Field], tiling: Tiling, team: int, target: Target, **constants: int
) -> Launch:
    """A launch of a mainloop in `passes/quantize.hpp`. `team` is how many work-items can share a line."""
    items = 1 if target.vector_bytes else group_size(128, target)
    team = min(items, power_of_two_up_to(team))
    members: dict[str, int | DType] = {"Accumulator": F32, "kTeam": team, "kLanes": _LANES, **constants}
    parts = team_parts("passes/quantize.hpp", mainloop, members, fields, tiling, items, target)
    return emit(purpose, None, parts)


def _source_field(source: Matrix, run: int, target: Target) -> Field:
    """The parameter of the matrix that is quantised. `run` is a number of columns that divides every block."""
    return source.field("source", 1 if target.vector_bytes else min(run, 16 // source.dtype.size))


def _survey(
    source: Matrix, batch: tuple[int, ...], bands: int, workspace: Workspace, target: Target
) -> tuple[Launch, Matrix]:
    """A pass that finds the largest magnitude in each band of rows, and the row of results that it writes."""
    height = ceil_div(source.rows, bands)
    like = Matrix(WORKSPACE, F32, 1, ceil_div(source.rows, height), 0, 1, (1,) * len(batch))
    largest = workspace.matrix(like, F32, batch, row_major=True)
    tiling = Tiling((source.rows, source.cols, 1), batch, Cut((height, source.cols, 1)))
    fields = [_source_field(source, _LANES, target), largest.field("largest")]
    return _launch("find the largest magnitude", "SurveyMainloop<Config>", fields, tiling, 128, target), largest


def _encoding_pass(
    source: Matrix, codes: Codes, largest: Matrix | None, batch: tuple[int, ...], target: Target
) -> Launch:
    storage, encoding = codes.storage, codes.storage.encoding
    (block_rows, block), element = encoding.block, encoding.element
    # A tile is whole blocks and whole words. A CPU's is whole panels too, so that no two cores write one line.
    cols = min(storage.padded_cols, round_up(1024, math.lcm(block, _LANES)))
    block_rows = min(block_rows, storage.padded_rows)
    rows = round_up(max(PANEL * storage.in_panels, _TILE_ELEMENTS // cols, 1), block_rows)
    tiling = Tiling((storage.padded_rows, storage.padded_cols, 1), batch, Cut((rows, cols, 1)))
    header = struct.pack("=17f12x", *(element.table or (0,) * 16), 1)
    fields = [
        _source_field(source, _LANES if block % _LANES == 0 else 1, target),
        codes.field("codes"),
        Field("header", "CodeHeader", header, alignment=16),
        Field("block_rows", "i64", words(block_rows)),
        *([largest.field("largest")] if largest else []),
    ]
    team = ceil_div(block, _LANES * (4 if block_rows == 1 else 1))
    mainloop = f"QuantizeMainloop<Config, {codes.cpp_encoding}>"
    return _launch(
        "quantize", mainloop, fields, tiling, team, target, kLargest=int(element.largest), kHasSignBit=element is E2M1
    )
