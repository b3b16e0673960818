"""Runs a call so that JAX's transformations can follow it.

A call is a primitive, and not a function with a custom gradient. Only then does `vmap` come before `grad` when it is
the inner one, so that a shared weight gets one product for its gradient, and not one for each example.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from anygemm.autodiff.batching import batched
from anygemm.autodiff.calls import Call, filled, from_text, is_number, to_text
from anygemm.autodiff.framework import Framework
from anygemm.autodiff.gradients import Tape
from anygemm_builder.model.dtypes import DType, as_dtype
from anygemm_builder.model.shapes import Shape

from .foreign_call import foreign_call


def _varying_axes(array: Any) -> frozenset[Any]:
    """The axes of `shard_map` along which an array differs."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """An array that is shared along such an axis is marked as varying, which makes JAX sum its gradient."""
    every = frozenset().union(*map(_varying_axes, arrays))
    lacking = [tuple(sorted(every - _varying_axes(each), key=str)) for each in arrays]
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, lacking, strict=True)]


class Jax(Framework):
    def run(self, call: Call, values: Sequence[Any], turned: tuple[int, ...] = ()) -> Sequence[Any]:
        text = to_text(call, [each if is_number(each) else None for each in values])
        arrays = _varying_alike([each for each in values if not is_number(each)])
        return _call.bind(*arrays, text=text, turned=turned)  # type: ignore[no-any-return]

    def dtype(self, array: Any) -> DType:
        return as_dtype(array.dtype)

    def cast(self, array: Any, dtype: DType) -> Any:
        return (array if dtype.kind == "complex" else array.real).astype(dtype.numpy)

    def full(self, like: Any, shape: Shape, dtype: DType, value: int = 0) -> Any:
        return jnp.full_like(like, value, dtype.numpy, shape)

    def broadcast(self, array: Any, shape: Shape) -> Any:
        return jnp.broadcast_to(array, shape)

    def permute(self, array: Any, axes: Sequence[int]) -> Any:
        return array.transpose(axes)

    def swap(self, array: Any, first: int = -1, second: int = -2) -> Any:
        return array.swapaxes(first, second)

    def flip(self, array: Any, axes: Sequence[int]) -> Any:
        return jnp.flip(array, tuple(axes))

    def pad(self, array: Any, shape: Shape) -> Any:
        return jnp.pad(array, [(0, wanted - extent) for wanted, extent in zip(shape, array.shape, strict=True)])

    def take_rows(self, matrix: Any, indices: Any) -> Any:
        rows = matrix.shape[0]
        return self.pad(matrix, (rows + 1, matrix.shape[1]))[
            jnp.where((indices < 0) | (indices.astype(int) > rows), rows, indices.astype(int))
        ]

    def group_masks(self, like: Any, offsets: Any, rows: int) -> Any:
        ends, row = jax.lax.cummax(offsets.astype(int)), jnp.arange(rows)
        return (row < ends[:, None]) & (row >= jnp.pad(ends, (1, 0))[:-1, None])


JAX = Jax()


def _primitive(name: str, function: Callable[..., Sequence[Any]]) -> Any:
    """A primitive that computes what a function of arrays does."""

    @lru_cache(maxsize=512)
    def jitted(**parameters: Any) -> Any:
        return jax.jit(partial(function, **parameters))

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *arrays, **parameters: jitted(**parameters)(*arrays))
    primitive.def_abstract_eval(
        lambda *avals, **parameters: jax.make_jaxpr(partial(function, **parameters))(*avals).out_avals
    )
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=True))
    return primitive


def _varying_call(*arrays: Any, text: str, turned: Any) -> list[Any]:
    return _varying_alike([arrays[0], *foreign_call(*arrays, text=text, turned=turned)])[1:]


def _map_call(arrays: Sequence[Any], axes: Sequence[int | None], *, text: str, turned: Any) -> tuple[Any, list[int]]:
    call, numbers = from_text(text)
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    mapped = [each is True for each in filled([x if x is None else 0 for x in numbers], [x is not None for x in axes])]
    values = filled(numbers, arrays)
    if (results := batched(JAX, call, values, mapped)) is None:
        shared = [None if is_it else each for each, is_it in zip(values, mapped, strict=True)]
        own = [each for each, is_it in zip(values, mapped, strict=True) if is_it]
        results = jax.lax.map(lambda each: list(JAX.run(call, filled(shared, each), turned)), own)
    return results, [0] * len(results)


class _Pullback:
    """The backward pass of one call, as a linear function from the gradients of its smooth results."""

    def __init__(self, tape: Tape, results: Sequence[Any], kept: int) -> None:
        self.tape, self.kept = tape, kept
        self.avals = [jax.typeof(x) for x, is_it in zip(results, tape.recording.smooth, strict=True) if is_it]

    def __call__(self, kept: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
        """Returns the gradient of each value that is needed. In both lists, None stands for zeros."""
        recording, rest = self.tape.recording, iter(gradients)
        found = self.tape.gradients(
            kept, [next(rest) if is_it else None for is_it in recording.smooth], recording.needed
        )
        return [each for each, is_it in zip(found, recording.needed, strict=True) if is_it]


def _push_forward(*arrays: Any, pullback: _Pullback) -> list[Any]:
    """The results' tangents, from the kept arrays and the values' tangents. It transposes the backward pass."""
    kept, tangents = arrays[: pullback.kept], list(arrays[pullback.kept :])

    def backward(gradients: Sequence[Any]) -> list[Any]:
        found = pullback(kept, gradients)
        return [jnp.zeros_like(like) if x is None else x for x, like in zip(found, tangents, strict=True)]

    zeros = [ad.zeros_like_aval(each) for each in pullback.avals]
    return jax.vjp(backward, zeros)[1](tangents)[0]  # type: ignore[no-any-return]


def _call_and_tangents(arrays: Sequence[Any], tangents: Sequence[Any], *, text: str, turned: Any) -> tuple[Any, Any]:
    call, numbers = from_text(text)
    values, given = filled(numbers, arrays), [None if type(each) is ad.Zero else each for each in tangents]
    given = [None if is_number(each) else each for each in filled(numbers, given)]
    tape = Tape(JAX, call, values, tuple(each is not None for each in given))
    results = tape.results(arrays)
    kept = tape.kept(arrays, results)
    pushed = iter(
        _tangents.bind(*kept, *(x for x in given if x is not None), pullback=_Pullback(tape, results, len(kept)))
    )
    found = [
        next(pushed) if is_smooth else ad.Zero(jax.typeof(each).to_tangent_aval())
        for each, is_smooth in zip(results, tape.recording.smooth, strict=True)
    ]
    count = len(call.out_dtypes)
    return results[:count], found[:count]


def _pull_back(gradients: Sequence[Any], *arrays: Any, pullback: _Pullback) -> list[Any]:
    found = pullback(arrays[: pullback.kept], [None if type(each) is ad.Zero else each for each in gradients])
    return [*[None] * pullback.kept, *found]


def _map_tangents(arrays: Sequence[Any], axes: Sequence[int | None], *, pullback: _Pullback) -> tuple[Any, list[int]]:
    results = jax.vmap(partial(_push_forward, pullback=pullback), tuple(axes))(*arrays)
    return results, [0] * len(results)


def _tangents_of_tangents(arrays: Sequence[Any], tangents: Sequence[Any], *, pullback: _Pullback) -> Any:
    return jax.jvp(partial(_push_forward, pullback=pullback), tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))


_call, _tangents = _primitive("anygemm", _varying_call), _primitive("anygemm_tangents", _push_forward)
_tangents.def_abstract_eval(lambda *_, pullback: pullback.avals)  # reverse mode never needs to trace it
batching.primitive_batchers[_call], batching.primitive_batchers[_tangents] = _map_call, _map_tangents
ad.primitive_jvps[_call], ad.primitive_jvps[_tangents] = _call_and_tangents, _tangents_of_tangents
ad.primitive_transposes[_tangents] = _pull_back
