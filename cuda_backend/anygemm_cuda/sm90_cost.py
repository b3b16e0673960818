"""The cost model of the `sm90` mainloop."""

from anygemm_builder.mainloop import Choice, tiling_of
from anygemm_builder.params import ceil_div
from anygemm_builder.problem import Problem
from anygemm_builder.target import Target


def resident_clusters(size: int, target: Target) -> int:
    """A cluster cannot straddle the chip's groups of multiprocessors, which are made of pairs but not all of fours."""
    return max(1, (target.compute_units if size <= 2 else target.compute_units * 10 // 11) // size)


def seconds(config: Choice, problem: Problem, target: Target, element_size: int, access: tuple[int, int]) -> float:
    tiling = tiling_of(config, problem)
    rows, cols, slab = config.tile
    line = slab * element_size
    multiply = rows / 64 * max(cols / 2, 16 + cols / 4) * line / 32
    load = (min(rows, problem.m) / config.cluster[1] + min(cols, problem.n) / config.cluster[0]) * line / 60
    for side, loader, width in zip((rows, cols), config.loaders, access, strict=True):
        load += {"tma": 0, "cp_async": side * line / max(1, width) / 4, "registers": side * slab / 2}[loader]
    step = max(multiply, load) + 0.1 * load
    main = tiling.slice_k / slab * step
    epilogue = rows * cols * (problem.epilogue_work + (2 if config.store == "tma" else 6)) / 96 + 300
    waves = ceil_div(tiling.clusters, resident_clusters(config.cluster[0] * config.cluster[1], target))
    cycles = waves * max(main, epilogue) + epilogue * 2 if config.schedule == "pingpong" else waves * (main + epilogue)
    memory = problem.read_bytes + problem.count * problem.m * problem.n * problem.element_bytes * tiling.slices
    return 3e-6 + max(cycles / target.clock_hz, memory / (0.85 * target.bandwidth))
