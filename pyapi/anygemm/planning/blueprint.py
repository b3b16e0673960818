"""Checks a call, places it on a device, and chooses its kernels."""

from dataclasses import replace
from functools import lru_cache

from anygemm import _core
from anygemm.arrays import outputs, transfer
from anygemm.arrays.arguments import NOWHERE, library_for, views_of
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
from anygemm_builder.model.quantized import QuantizedArgument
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
        """A blueprint for a `target` gets no device, unless it has to be `runnable`.

        One that is `planned` gets the best kernel of all. Any other is a plain call's; see `choice`.
        `rows` is its M, if the caller would like the schedule to serve other values too.
        """
        self.request, names, objects, views = request, request.names, arguments.objects, views_of(arguments)
        self.output_positions = range(len(names) - len(request.out_dtypes), len(names))
        self._check(arguments, views)

        lists = {position: each for position, each in enumerate(objects) if isinstance(each, ArrayList)}
        memories = {at: lists[at].memories if at in lists else {names[at]: view.memory} for at, view in views.items()}
        # The entries of a list may be in both kinds of memory.
        self.on_host = [position for position, found in memories.items() if HOST in found.values()]
        self.on_device = [position for position, found in memories.items() if set(found.values()) - {HOST}]
        real = {name: memory for found in memories.values() for name, memory in found.items() if memory != NOWHERE}
        packed = objects[1] if isinstance(objects[1], Packed) else None
        quantized = [each for each in objects if isinstance(each, QuantizedArray)]
        homes = [each.device for each in (packed, *quantized) if each and each.device]
        self.device = _device_for(request, real, target, homes) if runnable or target is None else None
        reads_host = self.device is None or self.device.reads_host_memory
        self.staged = [position for position in self.on_host if not (reads_host and views[position].native)]

        if self.device is not None:
            target = replace(target, backend=self.device.backend) if target else self.device.target
        assert target is not None
        self.described = [self._describe(at, given, views.get(at), target) for at, given in enumerate(objects)]
        aliased = arguments.aliased or any(each.aliased for each in lists.values())
        arrays = [objects[at] for at in views if not isinstance(memory_of(objects[at]), _core.View)]
        all_able = all(library_for(each).allocates_channels_last for each in arrays)
        operation = request.operation if all_able else request.operation.with_row_major_results()
        self.posed = operation.pose(request, self.described, aliased)
        keeps = packed and 1 not in self.staged and not (self.posed.problem.a.codes or self.posed.problem.is_paired)
        self.problem = self.posed.problem.with_constant_b() if keeps else self.posed.problem
        if runnable:  # before the schedule, whose tables grow with the results
            room.require(self.new_results(), self.device if self.on_device else None, "compute it in blocks")

        if isinstance(self.problem, Conversion):
            self.schedule, self.provisional, self.rows = self.problem.schedule(target), False, range(0)
            return
        if arguments.twins and not (packed or self.staged):
            self.problem = self.problem.of_one_array()
        self._asked = target, planned, self.problem.m == rows and self.problem.count == 1
        self._decide()
        if runnable:
            self.prove_atoms()

    def prove_atoms(self) -> None:
        """Has any new atom prove itself on the device, and chooses again without one that fails."""
        pinned = bool(self.request.config and self.request.config.atom)
        while self.device and self.problem.flops:
            if proofs.hold(self.builder, self.problem, self.device, self.candidate, self.schedule, pinned):
                return
            self._decide()

    def _decide(self) -> None:
        (target, planned, open_rows), problem, config = self._asked, self.problem, self.request.config
        builder = self.builder = builder_for(proofs.trusted(target, self.device) if self.device else target)
        stored = tuning_store.look_up(builder.target, problem, config)
        is_free = not (planned or (config and config.given())) and problem.flops and not problem.empty
        if stored and (tuned := builder.accepts(problem, stored)):
            self.choose(tuned, tuned=True)
        elif is_free and self.device and (decision := decide(builder, problem, self.device, open_rows)):
            self.adopt(decision)
        else:
            self.choose(_best(builder, problem, config), tuned=False)

    def choose(self, candidate: Candidate, tuned: bool) -> None:
        self.adopt(Decision(candidate, self.builder.schedule(self.problem, candidate), provisional=False), tuned)

    def adopt(self, decision: Decision, tuned: bool = False) -> None:
        self.candidate, self.schedule, self.provisional, self.rows = decision
        self.tuned = tuned

    def new_results(self) -> dict[str, float]:
        """The bytes of the results that the caller has left for the call to allocate, under a description of them."""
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
            if (
                isinstance(arguments[position], QuantizedArray)
                and position not in self.request.operation.quantized_operands
            ):
                raise ArgumentTypeError(
                    f"{names[position]} is quantised, which only a and b of gemm and a stacked b of grouped_gemm "
                    "may be; pass its dequantize()"
                )
            if view.dtype not in BY_CODE:
                raise ArgumentTypeError(f"{names[position]} has the unsupported type {arguments[position].dtype}")
        for position in self.output_positions:
            if position in views:
                outputs.check_writable(names[position], views[position])
            elif arguments[position] is not None:
                raise ArgumentTypeError(f"{names[position]} must be an array, not {arguments[position]!r}")

    def _describe(self, position: int, given: object, view: _core.View | None, target: Target) -> Described:
        if given is None:
            return None
        if view is None:
            return ScalarArgument(position, next(k for k in (bool, int, float, complex) if isinstance(given, k)))
        if isinstance(given, ArrayList):
            return ListArgument.of(position, given.layouts, given.tangled)
        if isinstance(given, QuantizedArray):  # a plan that has no array to run on counts on the target's own layout
            storage = given._storage if self.device and given.device else given._storage.for_target(target)
            return QuantizedArgument(position, transfer.spec_of(view), storage=storage, turned=given._turned)
        if position in self.staged or not view.native:
            return ArrayArgument(position, transfer.dense_spec(view))
        return ArrayArgument(position, transfer.spec_of(view), view.alignment)


@lru_cache(maxsize=32)
def _best(builder: CollectiveBuilder, problem: Problem, config: Config | None) -> Candidate:
    """The builder's choice. It is cached because lists whose sizes keep changing pose the same few problems."""
    return builder.choose(problem, config)


def _device_for(request: Request, memories: dict[str, Memory], target: Target | None, homes: list[Device]) -> Device:
    """`homes` are the devices that packed or quantised operands were made for."""
    backend = target.backend if target and target.backend and request.backend == "auto" else request.backend
    is_open = request.device is None and backend == "auto" and set(memories.values()) <= {HOST}
    device = homes[0] if homes and is_open else place(memories, backend, request.device)
    if target and not _can_run(device.target, target):
        raise PlacementError(
            f"this plan is for the target {target.name}, which {device!r} cannot run; plan without target="
        )
    return device


def _can_run(own: Target, planned: Target) -> bool:
    """Kernels that use SIMD registers run on any device that has some. Others need their own architecture."""
    return own.vector_bytes > 0 if planned.vector_bytes else planned.architecture in ("", own.architecture)
