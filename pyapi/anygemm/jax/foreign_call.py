"""A call as one custom call of XLA's, and the program that `native/xla.hpp` runs for it."""

import ast
from collections.abc import Sequence
from typing import Any

import jax

from anygemm import _core
from anygemm.arrays.arguments import stand_in
from anygemm.arrays.placement import default_device, device_named
from anygemm.autodiff.calls import FUNCTIONS, filled, from_text
from anygemm.compilation import kernels
from anygemm.planning import dispatch, limits
from anygemm.planning.blueprint import Blueprint
from anygemm.planning.request import Objects, Request
from anygemm_builder.model.dtypes import as_dtype
from anygemm_builder.model.tensors import ArrayArgument, ScalarArgument, TensorSpec

_TARGET = "anygemm"
Layout = tuple[tuple[int, ...], str, bool]
"""An array's shape, the name of its type, and whether its last two axes are swapped in memory."""


def _order(rank: int, is_turned: bool) -> tuple[int, ...]:
    """The axes from the slowest in memory to the fastest."""
    return (*range(rank - 2), rank - 1, rank - 2) if is_turned else tuple(range(rank))


def _spec(shape: tuple[int, ...], dtype: str, is_turned: bool) -> TensorSpec:
    order = _order(len(shape), is_turned)
    strides = TensorSpec([shape[axis] for axis in order], dtype).byte_strides
    return TensorSpec(shape, dtype, byte_strides=[strides[axis] for axis in order])


def _parsed(text: str, specs: Sequence[TensorSpec], device: object = None) -> tuple[Request, Objects]:
    call, numbers = from_text(text)
    keywords = call.keywords(filled(numbers, specs))
    fields, objects, _ = dispatch.PARSERS[FUNCTIONS[call.operation]](**keywords, device=device)
    request = Request(*fields).respelled()
    return request._replace(operation=request.operation.with_row_major_results()), objects


def _result_specs(text: str, layouts: Sequence[Layout]) -> Sequence[Any]:
    """Raises whatever the plain function would for these shapes and types."""
    request, objects = _parsed(text, [_spec(*each) for each in layouts])
    described = [
        ArrayArgument(at, x) if isinstance(x, TensorSpec) else None if x is None else ScalarArgument(at, type(x))
        for at, x in enumerate(objects)
    ]
    return request.operation.pose(request, described, False).results


def foreign_call(*arrays: Any, text: str, turned: tuple[int, ...]) -> list[Any]:
    layouts = [(tuple(x.shape), as_dtype(x.dtype).name, at in turned and x.ndim > 1) for at, x in enumerate(arrays)]
    specs, outs = _result_specs(text, layouts), from_text(text)[0].outs
    # Unless its 64-bit mode is on, JAX has no such integers. They then arrive as pairs of words.
    dtypes = [jax.dtypes.canonicalize_dtype(each.dtype.numpy) for each in specs]
    halved = [dtype.itemsize < spec.dtype.size for spec, dtype in zip(specs, dtypes, strict=True)]
    shapes = [(*spec.shape, *[2] * is_it) for spec, is_it in zip(specs, halved, strict=True)]
    results = jax.ffi.ffi_call(
        _TARGET,
        list(map(jax.ShapeDtypeStruct, shapes, dtypes)),
        input_layouts=[_order(len(shape), is_turned) for shape, _, is_turned in layouts],
        input_output_aliases={len(arrays) - outs + at: at for at in range(outs)},
    )(*arrays, call=repr((text, layouts)))
    return [each[..., 0] if is_it else each for each, is_it in zip(results, halved, strict=True)]


def _prepare(attribute: str, ordinal: int) -> tuple[_core.Program, list[int]]:
    """Compiles a call. Returns its program, and the place of each of that one's arguments among XLA's buffers."""
    text, layouts = ast.literal_eval(attribute)
    specs, device = (
        [_spec(*each) for each in layouts],
        default_device() if ordinal < 0 else device_named(f"cuda:{ordinal}"),
    )
    request, objects = _parsed(text, specs, device)
    arguments = request.arguments(tuple(stand_in(given, position) for position, given in enumerate(objects)))
    blueprint = Blueprint(request, arguments, None, runnable=False)
    blueprint.prove_atoms()
    limits.check_call(blueprint)
    program = kernels.program(device, blueprint.schedule)
    program.fix_numbers(arguments)
    places, first_out = {id(spec): at for at, spec in enumerate(specs)}, blueprint.output_positions[0]
    inputs = [places.get(id(each), -1) for each in objects[:first_out]]
    return program, [*inputs, *range(len(specs), len(specs) + len(blueprint.output_positions))]


for _handler, _platform in zip(_core.xla_handlers(_prepare), ("cpu", "CUDA"), strict=True):
    jax.ffi.register_ffi_target(_TARGET, _handler, platform=_platform)
