"""From a problem and a config to launches: the steps that every operation shares."""

from dataclasses import replace

from anygemm_builder.codegen.emitter import KernelParts, emit
from anygemm_builder.codegen.passes import copy_pass, sum_parts
from anygemm_builder.codegen.schedule import Launch, Schedule
from anygemm_builder.mainloops.contract import Choice, Mainloop
from anygemm_builder.mainloops.helpers import tiling_of
from anygemm_builder.model.target import Target
from anygemm_builder.problem.matrix import KEPT, Matrix
from anygemm_builder.problem.problem import Copy, Problem
from anygemm_builder.problem.workspace import Workspace

from .reductions import combine_passes, walked


class Lowering:
    """A schedule in the making. An operation adds its launches in the order in which they run."""

    def __init__(self, mainloop: Mainloop, config: Choice, target: Target, problem: Problem) -> None:
        self.mainloop, self.config, self.target = mainloop, config, target
        self.workspace = Workspace()
        problem.room_for(1, self.workspace).reserve(problem.reserved)
        self.launches: list[Launch] = []
        self.setup: list[Launch] = []
        """The launches that read only a constant B, and so run only once for it."""
        self._main = 0
        self._partial_sums: Matrix | None = None

    def copy(self, copy: Copy) -> None:
        """Adds a copy, unless it is empty. One into kept memory goes in the setup."""
        if copy.source.rows and copy.source.cols and all(copy.batch):
            launches = self.setup if copy.destination.argument == KEPT else self.launches
            launches.append(copy_pass(copy, self.target))

    def repack(self, problem: Problem) -> Problem:
        """Adds the copies that come before the product, and returns the problem that reads them."""
        problem, copies = self.mainloop.prepared(problem, self.config.repack, self.workspace, self.target)
        for copy in (*problem.preparation, *copies):
            self.copy(copy)
        return problem

    def multiply(self, problem: Problem) -> None:
        """Adds the product. If the scheduler splits K, a second pass adds the slices and feeds the problem's sink."""
        # Groups that differ in K always take the mainloop, for which their tiles have been cut.
        if not (problem.a.cols or problem.ragged_k or problem.is_listed):
            problem = problem.unpaired()
            unread = problem.room_for_partial_sums(1, Workspace())
            self.feed_sink("epilogue of an empty sum", problem, sum_parts(problem, unread, 0, self.target))
            return
        slices = tiling_of(self.config, problem).slices
        if slices == 1:
            self._add_mainloop(problem)
            return
        # A product that runs in several waves uses the same room for each.
        room = self._partial_sums = self._partial_sums or problem.room_for_partial_sums(slices, self.workspace)
        self._add_mainloop(problem.partial_sums(room))
        purpose = f"add {slices} slices of K, then the epilogue"
        self.feed_sink(purpose, problem, sum_parts(problem, room, slices, self.target))

    def parts(self, problem: Problem) -> KernelParts:
        """The mainloop's kernel for the problem, with any workspace that its scheduler needs."""
        parts = self.mainloop.parts(self.config, problem, self.target)
        return replace(parts, tiling=parts.tiling.with_room(self.workspace))

    def add_main(self, problem: Problem, parts: KernelParts) -> None:
        """Adds the kernel that multiplies, for an operation that has prepared its sink by itself."""
        self._main = len(self.launches)
        self.launches.append(emit("multiply", problem, parts))

    def _add_mainloop(self, problem: Problem) -> None:
        self._main = len(self.launches)
        self.feed_sink("multiply", problem, self.parts(problem))

    def feed_sink(self, purpose: str, problem: Problem, parts: KernelParts) -> None:
        """Adds the kernel that runs the problem's epilogue, and the passes that end its reductions."""
        if not problem.sink.reductions:
            self.launches.append(emit(purpose, problem, parts))
            return
        if not problem.is_ragged:
            parts = replace(parts, tiling=walked(problem, parts, self.target))
        reductions = [replace(each, tile_cols=parts.tiling.cut.tile[1]) for each in problem.sink.reductions]
        states = [problem.room_for_states(each, parts.tiling, self.workspace) for each in reductions]
        outputs = (*problem.stored, *(each.partials for each in states))
        sink = replace(problem.sink, reductions=tuple(reductions))
        self.launches.append(emit(purpose, replace(problem, outputs=outputs, sink=sink), parts))
        for each in zip(reductions, states, strict=True):
            self.launches += combine_passes(problem, *each, self.workspace, self.target)

    def reduce_nothing(self, problem: Problem) -> None:
        """Adds the passes that write the reductions of an empty product. A sum over an empty axis still has a value."""
        for each in problem.sink.reductions:
            self.launches += combine_passes(problem, each, None, self.workspace, self.target)

    def schedule(self) -> Schedule:
        workspace = self.workspace
        launches, tables, setup = tuple(self.launches), bytes(workspace.tables), tuple(self.setup)
        return Schedule(launches, workspace.size, self._main, tables, setup=setup, kept_bytes=workspace.kept.size)


def lower_product(problem: Problem, lowering: Lowering) -> None:
    """The launches of a product that is written straight to its outputs: `gemm`, or a convolution."""
    if problem.aliased:
        temporaries = tuple(lowering.workspace.matrix(x, x.dtype, problem.batch, x.row_major) for x in problem.stored)
        lower_product(replace(problem.storing_to(temporaries), aliased=False), lowering)
        for temporary, out in zip(temporaries, problem.stored, strict=True):
            lowering.copy(Copy("copy to an output that overlaps an input", temporary, out, problem.batch))
    else:
        problem = lowering.repack(problem) if problem.k else problem
        lowering.multiply(problem)
        for copy in problem.completion:
            lowering.copy(copy)
