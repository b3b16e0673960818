"""From a problem and a config to the list of launches that computes it."""

from dataclasses import replace
from functools import singledispatch

from anygemm_builder.codegen.emitter import emit
from anygemm_builder.codegen.passes import copy_pass, sum_pass
from anygemm_builder.codegen.schedule import Launch, Schedule
from anygemm_builder.epilogue.graph import Graph
from anygemm_builder.mainloops.contract import Choice, Mainloop
from anygemm_builder.model.shapes import round_up
from anygemm_builder.model.target import Target
from anygemm_builder.problem.problem import Copy, Problem
from anygemm_builder.problem.tiling import slice_count
from anygemm_builder.problem.workspace import Workspace


class Lowering:
    """A schedule in the making."""

    def __init__(self, mainloop: Mainloop, config: Choice, target: Target, reserved: int) -> None:
        self.mainloop, self.config, self.target = mainloop, config, target
        self.workspace = Workspace(reserved)
        self.launches: list[Launch] = []
        self._main = 0
        self._tables = bytearray()

    def table(self, contents: bytes) -> int:
        """Where the contents will be among the tables."""
        offset = len(self._tables)
        self._tables += contents.ljust(round_up(len(contents), 16), b"\0")
        return offset

    def copy(self, copy: Copy) -> None:
        if copy.source.rows and copy.source.cols and all(copy.batch):
            self.launches.append(copy_pass(copy, self.target))

    def repack(self, problem: Problem) -> Problem:
        problem, copies = repacked(problem, self.mainloop, self.config.repack, self.workspace)
        for copy in (*problem.preparation, *copies):
            self.copy(copy)
        return problem

    def multiply(self, problem: Problem) -> None:
        self._main = len(self.launches)
        self.launches.append(emit("multiply", problem, self.mainloop.parts(self.config, problem, self.target)))

    def schedule(self) -> Schedule:
        return Schedule(tuple(self.launches), self.workspace.size, self._main, bytes(self._tables))


def repacked(
    problem: Problem, mainloop: Mainloop, repack: tuple[bool, bool], workspace: Workspace
) -> tuple[Problem, list[Copy]]:
    if not any(repack):
        return problem, []
    pairs = zip(repack, (problem.a, problem.b), strict=True)
    return problem.repacked(
        [mainloop.preferred_layout(problem, x) if wanted else None for wanted, x in pairs], workspace
    )


def partial_products(problem: Problem, slices: int, workspace: Workspace) -> Problem:
    """The first half of a split K: plain sums into the workspace, for `sum_pass` to finish."""
    partials = workspace.matrix(problem.outputs[0], problem.accumulator, problem.batch, True, slices)
    graph = Graph.converting(problem.accumulator, problem.accumulator)
    return replace(problem, epilogue=graph, inputs=(), outputs=(partials,))


def lower(problem: Problem, mainloop: Mainloop, config: Choice, target: Target) -> Schedule:
    problem = mainloop.view(config, problem)
    lowering = Lowering(mainloop, config, target, problem.reserved)
    if not problem.empty:
        add_launches(problem.transposed() if config.swap else problem, lowering)
    return lowering.schedule()


@singledispatch
def add_launches(problem: Problem, lowering: Lowering) -> None:
    """An operation that needs other passes than these registers its own version."""
    config, workspace, outputs = lowering.config, lowering.workspace, problem.outputs
    if problem.aliased:
        problem = replace(
            problem, outputs=tuple(workspace.matrix(x, x.dtype, problem.batch, x.row_major) for x in outputs)
        )

    if problem.k == 0:
        unread = Workspace().matrix(problem.outputs[0], problem.accumulator, problem.batch, True)
        lowering.launches.append(sum_pass("epilogue of an empty sum", problem, unread, 0, lowering.target))
    else:
        main = lowering.repack(problem)
        slices = slice_count(main.k, config.tile[2], config.split_k)
        main = partial_products(main, slices, workspace) if slices > 1 else main
        lowering.multiply(main)
        if slices > 1:
            purpose = f"add {slices} slices of K, then the epilogue"
            lowering.launches.append(sum_pass(purpose, problem, main.outputs[0], slices, lowering.target))

    for temporary, out in zip(problem.outputs, outputs, strict=True) if problem.aliased else ():
        lowering.copy(Copy("copy to an output that overlaps an input", temporary, out, problem.batch))
