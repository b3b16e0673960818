"""Checks a call, places it on a device, and chooses its kernels."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from anygemm import _core
from anygemm.arrays import outputs, transfer
from anygemm.arrays.arguments import NOWHERE, library_for, quantized_in, views_of
from anygemm.arrays.lists import ArrayList
from anygemm.arrays.packed import Packed
from anygemm.arrays.placement import place
from anygemm.arrays.quantized import QuantizedArray, memory_of
from anygemm.arrays.untraced import untraced
from anygemm.backends import room
from anygemm.backends.protocol import HOST, Device, Memory
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import BY_CODE
from anygemm_builder.model.errors import ArgumentTypeError, PlacementError
from anygemm_builder.model.quantized import QuantizedArgument, Storage
from anygemm_builder.model.target import Target
from anygemm_builder.model.tensors import ArrayArgument, ScalarArgument, TensorSpec
from anygemm_builder.operations.conversions import Conversion
from anygemm_builder.operations.grouped.lists import ListArgument
from anygemm_builder.problem.problem import Problem
from anygemm_builder.selection.candidates import Candidate

from . import proofs, tuning_store
from .choice import Decision, decide
from .collective import CollectiveBuilder, builder_for
from .request import Described, Request


class Blueprint:
    """All that is decided about a call, for one combination of layouts. It keeps none of the caller's arrays."""

    problem: Problem

    @untraced
    def __init__(
        self,
        request: Request,
        arguments: _core.Arguments,
        target: Target | None,
        runnable: bool,
        planned: bool = True,
        rows: int = 0,
    ) -> None:
        """Checks the call, places it, poses its problem, and chooses its kernels.

        Args:
            target: What to plan for, or None for the device that the call is placed on.
            runnable: Whether the call is about to run. If it is not, a blueprint for a `target` gets no device.
            planned: Whether it is a plan's, and so gets the best kernel. A plain call may take one at hand instead.
            rows: The call's M, if the schedule should also serve other values of M where it can.
        """
        self.request, names, objects, views = request, request.names, arguments.objects, views_of(arguments)
        self.output_positions = range(len(names) - len(request.out_dtypes), len(names))
        self._check(arguments, views)

        self._place(objects, views, target, needs_device=runnable or target is None)
        if self.device is not None:
            target = replace(target, backend=self.device.backend) if target else self.device.target
        assert target is not None

        self._pose(arguments, views, target)
        if runnable:  # before the schedule, whose tables grow with the results
            room.require(self.new_results(), self.device if self.on_device else None, "compute it in blocks")

        if isinstance(self.problem, Conversion):  # `quantize` and `dequantize` have no kernels to choose from
            self.schedule, self.provisional, self.rows = self.problem.schedule(target), False, range(0)
            return
        if arguments.twins and not (isinstance(objects[1], Packed) or self.staged):
            self.problem = self.problem.of_one_array()
        open_rows = self.problem.m == rows and self.problem.count == 1
        self._asked = target, planned, open_rows
        self._decide()
        if runnable:
            self.prove_atoms()

    def _place(
        self, objects: list[Any], views: dict[int, _core.View], target: Target | None, needs_device: bool
    ) -> None:
        """Finds where each array is, the device to run on, and the host arrays that must be copied to it."""
        memories: dict[int, dict[str, Memory]] = {}
        for position, (name, given) in enumerate(zip(self.request.names, objects, strict=True)):
            if position in views:
                memories[position] = given.memories if isinstance(given, ArrayList) else {name: views[position].memory}
        # The entries of a list may be in both kinds of memory.
        self.on_host = [position for position, found in memories.items() if HOST in found.values()]
        self.on_device = [position for position, found in memories.items() if set(found.values()) - {HOST}]

        real = {name: memory for found in memories.values() for name, memory in found.items() if memory != NOWHERE}
        homes = [objects[1].device] if isinstance(objects[1], Packed) else []
        homes += [each.device for given in objects for each in quantized_in(given) if each.device]
        self.device = _device_for(self.request, real, target, homes) if needs_device else None
        reads_host = self.device is None or self.device.reads_host_memory
        self.staged = [position for position in self.on_host if not (reads_host and views[position].native)]

    def _pose(self, arguments: _core.Arguments, views: dict[int, _core.View], target: Target) -> None:
        """Describes the objects to the operation, which checks their shapes and states the problem."""
        objects, operation = arguments.objects, self.request.operation
        self.described = [self._describe(at, given, views.get(at), target) for at, given in enumerate(objects)]
        aliased = arguments.aliased or any(each.aliased for each in objects if isinstance(each, ArrayList))
        arrays = [objects[at] for at in views if not isinstance(memory_of(objects[at]), _core.View)]
        if not all(library_for(each).allocates_channels_last for each in arrays):
            operation = operation.with_row_major_results()
        self.posed = operation.pose(self.request, self.described, aliased)

        self.problem = self.posed.problem
        reads_packed_b = isinstance(objects[1], Packed) and 1 not in self.staged
        if reads_packed_b and not (self.problem.a.codes or self.problem.is_paired):
            self.problem = self.problem.with_constant_b()

    def prove_atoms(self) -> None:
        """Has any new atom prove itself on the device, and chooses again without one that fails."""
        pinned = bool(self.request.config and self.request.config.atom)
        while self.device and self.problem.flops:
            if proofs.hold(self.builder, self.problem, self.device, self.candidate, self.schedule, pinned):
                return
            self._decide()

    def _decide(self) -> None:
        """Chooses the kernels: the tuned ones if there are any, else a plain call's by `choice`, else the best."""
        (target, planned, open_rows), problem, config = self._asked, self.problem, self.request.config
        builder = self.builder = builder_for(proofs.trusted(target, self.device) if self.device else target)
        stored = tuning_store.look_up(builder.target, problem, config)
        is_plain_call = not (planned or (config and config.given())) and problem.flops and not problem.empty
        if stored and (tuned := builder.accepts(problem, stored)):
            self.choose(tuned, tuned=True)
        elif is_plain_call and self.device and (decision := decide(builder, problem, self.device, open_rows)):
            self.adopt(decision)
        else:
            self.choose(_best(builder, problem, config), tuned=False)

    def choose(self, candidate: Candidate, tuned: bool) -> None:
        """Makes a candidate the final choice. `tuned` says whether timing chose it."""
        self.adopt(Decision(candidate, self.builder.schedule(self.problem, candidate), provisional=False), tuned)

    def adopt(self, decision: Decision, tuned: bool = False) -> None:
        self.candidate, self.schedule, self.provisional, self.rows = decision
        self.tuned = tuned

    def new_results(self) -> dict[str, float]:
        """The size in bytes of the results that the call must allocate, keyed by a description for errors."""
        results = zip(self.output_positions, self.posed.results, strict=True)
        new = [result for position, result in results if self.described[position] is None]
        if len(new) == 1 and isinstance(new[0], TensorSpec):
            return {f"the result, of shape {new[0].shape} and type {new[0].dtype}": new[0].nbytes}
        return {"the results": sum(result.nbytes for result in new)}

    def _check(self, arguments: _core.Arguments, views: dict[int, _core.View]) -> None:
        config, names = self.request.config, self.request.names
        if not isinstance(config, Config | None):
            raise ArgumentTypeError(f"config must be an anygemm.Config, not {type(config).__name__}")
        for position, view in views.items():
            if quantized_in(arguments[position]) and position not in self.request.operation.quantized_operands:
                raise ArgumentTypeError(
                    f"{names[position]} is quantised, which only a and b of gemm and b of grouped_gemm may be; "
                    "pass its dequantize()"
                )
            if view.dtype not in BY_CODE:
                raise ArgumentTypeError(f"{names[position]} has the unsupported type {arguments[position].dtype}")
        for position in self.output_positions:
            if position in views:
                outputs.check_writable(names[position], views[position])
            elif arguments[position] is not None:
                raise ArgumentTypeError(f"{names[position]} must be an array, not {arguments[position]!r}")

    def _describe(self, position: int, given: object, view: _core.View | None, target: Target) -> Described:
        """One of the objects as the builder sees it. An array that will be copied is described as its copy."""
        if given is None:
            return None
        if view is None:
            return ScalarArgument(position, next(k for k in (bool, int, float, complex) if isinstance(given, k)))
        if isinstance(given, ArrayList):
            storages = tuple(self._storage_of(each, target) for each in given.quantized)
            layouts = replace(given.layouts, storages=storages) if storages else given.layouts
            return ListArgument.of(position, layouts, given.tangled)
        if isinstance(given, QuantizedArray):
            storage = self._storage_of(given, target)
            return QuantizedArgument(position, transfer.spec_of(view), storage=storage, turned=given._turned)
        if position in self.staged or not view.native:
            return ArrayArgument(position, transfer.dense_spec(view))
        return ArrayArgument(position, transfer.spec_of(view), view.alignment)

    def _storage_of(self, array: QuantizedArray, target: Target) -> Storage:
        """A plan that has no array to run on counts on the target's own layout."""
        return array._storage if self.device and array.device else array._storage.for_target(target)


@lru_cache(maxsize=32)
def _best(builder: CollectiveBuilder, problem: Problem, config: Config | None) -> Candidate:
    """The builder's choice. It is cached because lists whose sizes keep changing pose the same few problems."""
    return builder.choose(problem, config)


def _device_for(request: Request, memories: dict[str, Memory], target: Target | None, homes: list[Device]) -> Device:
    """The device that a call runs on. `homes` are the devices that its packed or quantised operands were made for.

    If nothing else names a device, the call goes to the first of those.
    """
    backend = target.backend if target and target.backend and request.backend == "auto" else request.backend
    is_open = request.device is None and backend == "auto" and set(memories.values()) <= {HOST}
    device = homes[0] if homes and is_open else place(memories, backend, request.device)
    if target and not _can_run(device.target, target):
        raise PlacementError(
            f"this plan is for the target {target.name}, which {device!r} cannot run; plan without target="
        )
    return device


def _can_run(own: Target, planned: Target) -> bool:
    """Whether a device can run kernels that were planned for a target.

    Kernels that use SIMD registers run on any device that has some. Others need their own architecture.
    """
    return own.vector_bytes > 0 if planned.vector_bytes else planned.architecture in ("", own.architecture)
