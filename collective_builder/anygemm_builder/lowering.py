"""From a problem and a config to the list of launches that computes it."""

from dataclasses import dataclass, replace

from .dtypes import U8
from .emitter import Launch, emit
from .graph import Graph
from .mainloop import Choice, Mainloop
from .params import ceil_div
from .passes import Workspace, copy_pass, sum_pass
from .problem import Problem
from .target import Target
from .tensors import WORKSPACE, Matrix
from .tiling import slice_count


@dataclass(frozen=True)
class Schedule:
    """Launches that run in order, sharing one workspace."""

    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    main: int = 0
    """Which launch multiplies."""


def repacked(problem: Problem, mainloop: Mainloop, repack: tuple[bool, bool], workspace: Workspace) -> Problem:
    def copy_of(operand: Matrix) -> Matrix:
        dtype, along_k = mainloop.preferred_layout(problem, operand)
        return workspace.matrix(operand, dtype, problem.batch, along_k)

    if not any(repack):
        return problem
    return replace(
        problem, a=copy_of(problem.a) if repack[0] else problem.a, b=copy_of(problem.b) if repack[1] else problem.b
    )


def partial_products(problem: Problem, slices: int, workspace: Workspace) -> Problem:
    """The first half of a split K: plain sums into the workspace, for `sum_pass` to finish."""
    partials = workspace.matrix(problem.outputs[0], problem.accumulator, problem.batch, True, slices)
    graph = Graph.converting(problem.accumulator, problem.accumulator)
    return replace(problem, epilogue=graph, inputs=(), outputs=(partials,))


def lower(problem: Problem, mainloop: Mainloop, config: Choice, target: Target) -> Schedule:
    if 0 in (problem.m, problem.n, problem.count):
        return Schedule(())
    if config.swap:
        problem = problem.transposed()
    workspace = Workspace()
    before: list[Launch] = []
    after: list[Launch] = []

    if problem.aliased:
        temporaries = tuple(workspace.matrix(out, out.dtype, problem.batch, out.row_major) for out in problem.outputs)
        for temporary, out in zip(temporaries, problem.outputs, strict=True):
            after.append(copy_pass("copy to an output that overlaps an input", temporary, out, problem.batch, target))
        problem = replace(problem, outputs=temporaries)

    if problem.k == 0:
        unread = Workspace().matrix(problem.outputs[0], problem.accumulator, problem.batch, True)
        return Schedule((sum_pass("epilogue of an empty sum", problem, unread, 0, target), *after), workspace.size)

    main = repacked(problem, mainloop, config.repack, workspace)
    for name, wanted, source, copy in zip("AB", config.repack, (problem.a, problem.b), (main.a, main.b), strict=True):
        if wanted:
            before.append(copy_pass(f"repack {name}", source, copy, problem.batch, target))

    if (slices := slice_count(problem.k, config.tile[2], config.split_k)) > 1:
        main = partial_products(main, slices, workspace)
        after.insert(
            0, sum_pass(f"add {slices} slices of K, then the epilogue", problem, main.outputs[0], slices, target)
        )

    multiply = emit("multiply", main, mainloop.parts(config, main, target))
    return Schedule((*before, multiply, *after), workspace.size, len(before))


def cache_flush(target: Target) -> Schedule:
    """A copy within the workspace that leaves nothing else in the device's cache."""
    workspace, line = Workspace(), 4096
    shape = Matrix(WORKSPACE, U8, ceil_div(2 * target.cache_bytes, line), line, line, 1, (0,))
    source, destination = (workspace.matrix(shape, U8, (1,), row_major=True) for _ in range(2))
    return Schedule((copy_pass("flush the cache", source, destination, (1,), target),), workspace.size)
