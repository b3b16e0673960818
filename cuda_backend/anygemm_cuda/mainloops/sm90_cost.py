"""The cost model of the `sm90` mainloop.

`demands` counts what a config asks of the matrix units, of TMA, of L2 and of main memory, and `cycles` turns that into
a time. The coefficients fit an H100, and tools/fit_sm90.py measures and fits them again. The constants in `demands`,
for loaders that use threads, are set by hand from the benchmark's `grouped`, `conv` and `quantized` suites.
Those for codes are multiplied by `shared_read`, so rescale them when a new fit moves it.
"""

import math
from typing import NamedTuple, cast

from anygemm import Target
from anygemm.plugin import Atom, Choice, Problem, ceil_div, round_up, slice_depth

from .atoms import SPLIT_TF32, WIDE_ATOMS, promotes, sum_bytes
from .sm90_schedules import STREAM_K, TRIANGLE, cluster_slots
from .sm90_stores import patch_width, staged_outputs

_POWER_CYCLES = 2e5
"""About how long a kernel runs before the power limit lowers the clock."""


class Coefficients(NamedTuple):
    """The fitted numbers. Each is in cycles of the nominal clock, or is a ratio."""

    launch: float = 9870
    cluster_launch: float = 154
    cluster_split: float = 434
    """The pass that adds a split K starts later behind a kernel with clusters."""
    split_overlap: float = 41.5
    """That pass starts while the multiply drains, and finds its input in L2."""
    edge_line: float = 0.336
    """For each line of a stage that lies past the end of its matrix."""
    fill: float = 1.03
    """For each line of the first slabs, which nothing hides."""
    multiply: float = 0.979
    """Under load the clock drops."""
    shared_read: float = 1.23
    wide_multiply: float = 1.01
    wide_read: float = 0.123
    """For each element that a warp of the f64 atom reads, and for each that it widens first."""
    wide_widen: float = 0.437
    wide_alone: float = 0.246
    """One warp group alone cannot keep the f64 units busy."""
    split_multiply: float = 1.61
    slab: float = 232
    """The least that a slab takes, for its barriers."""
    latency: float = 2710
    own_line: float = 0.609
    """What TMA takes to request a line, and what it adds if the line straddles two in memory."""
    own_straddle: float = 1.96
    narrow_copy: float = 20.2
    """For each cp.async instruction of a warp that moves under 16 bytes a thread."""
    copy_latency: float = 1350
    register_load: float = 1.82
    """For each 16 bits that threads load through their registers."""
    received_line: float = 0.39
    l2_line: float = 0.0135
    """The same in L2, which all multiprocessors share."""
    l2_straddle: float = 0.0254
    l2_sector: float = 0.000161
    interference: float = 0.177
    cluster_stall: float = 50.1
    power: float = 0.152
    """In a long run, power limits the clock, and traffic from L2 costs power."""
    drift: float = 4.02
    """In a long run multiprocessors also fall out of step, and L2 must then serve each one's lines separately."""
    relay: float = 8890
    relay_byte: float = 0.00788
    """What stream-K takes to hand a tile's sums over."""
    relay_drift: float = 0.345
    """Under stream-K, multiprocessors are at different points of K, and share less of what L2 holds."""
    tile: float = 240
    patch: float = 408
    small_patch: float = 0.603
    """For each column of a patch that is too narrow, or of the wrong type, for stmatrix."""
    turned_store: float = 0.0526
    element: float = 0.000383
    """For each element of a tile and each instruction of the epilogue."""
    shared_issue: float = 33.1
    contention: float = 0.0932
    """An epilogue is slower beside the other consumer's multiply."""
    store: float = 0.00228
    ragged_store: float = 0.0711
    read: float = 1.3
    """Main memory's time over its nominal time."""
    write: float = 1.01
    lone_writer: float = 0.0181
    """Fewer warps keep fewer writes in flight."""
    reread: float = 0.022
    unshared: float = 0.0222
    """For an operand that is larger than L2, each further tile that reads it by itself may miss."""
    sharpness: float = 5.14
    overlap: float = 2.21


class Demands(NamedTuple):
    """What a config asks of the hardware. Most are counts for one multiprocessor, and for one slab or one tile."""

    waves: float
    active: float
    slabs: float
    stages: float
    cluster: float
    split: float
    edge_lines: float
    pingpong: float
    consumers: float
    multiply: float
    shared_read: float
    wide: float
    wide_reads: float
    widens: float
    alone: float
    splits_floats: float
    narrow_copies: float
    register_loads: float
    relay_bytes: float
    relayed_share: float
    small_columns: float
    turned: float
    unshared_cycles: float
    own_lines: float
    own_straddles: float
    own_sectors: float
    received_lines: float
    thread_load: float
    patches: float
    elements: float
    work: float
    stored_bytes: float
    ragged: float
    read_cycles: float
    reread_cycles: float
    write_cycles: float


class Traffic(NamedTuple):
    """How A or B travels to its stage."""

    size: int
    """The bytes of an element in the stage."""
    along_k: bool
    alignment: int
    """The alignment of every line, in bytes, up to 128."""
    access: int
    """What a thread can copy at once, in bytes."""
    code_bytes: float = 0
    """For a quantised operand: the bytes that it stores for each weight, and the instructions to expand a pair."""
    expanding: int = 0


def _store_work(config: Choice, problem: Problem) -> int:
    """The instructions that the store adds for each element."""
    if config.store == "staged":
        return 6 if problem.outputs[0].access * problem.outputs[0].dtype.size < 16 else 1
    if not problem.sink.stores:  # a reduction is a long chain, and only a second strip has work to put beside it
        return 0 if config.block[0] > 64 or config.tile[1] < 64 else 1
    if config.store == "direct" and problem.a.codes and not problem.outputs[0].access:
        return 24
    return 12 if config.store == "direct" else 0


def demands(
    config: Choice, atom: Atom, problem: Problem, target: Target, operands: tuple[Traffic, ...], in_flight: int
) -> Demands:
    (rows, cols, slab), (cluster_m, cluster_n) = config.tile, config.cluster
    m, n, k, cluster = problem.m, problem.n, problem.k, cluster_m * cluster_n
    size, depth = operands[0].size, slice_depth(k, slab, config.split_k)
    slices, down, across = (
        ceil_div(k, depth),
        problem.pieces(0, m, rows * cluster_m),
        problem.pieces(1, n, cols * cluster_n),
    )
    clusters = math.ceil(problem.count * slices * down * across)
    if config.schedule == TRIANGLE:
        side = ceil_div(m, max(rows * cluster_m, cols * cluster_n))
        clusters = math.ceil(clusters * (side + 1) / (2 * side))
    slots = cluster_slots(cluster, target)
    # Where the number of tiles is only expected, so is how full the last wave is.
    waves = clusters / slots + 0.25 if any(problem.ragged) and clusters > slots else ceil_div(clusters, slots)
    relays = config.schedule in (STREAM_K, TRIANGLE) and slices == 1 and clusters > slots
    if relays:
        waves = clusters / slots

    own = straddles = sectors = received = thread_load = narrow_copies = register_loads = edge_lines = 0.0
    sides = zip(operands, config.loaders, (rows, cols), (m, n), (cluster_n, cluster_m), strict=True)
    for operand, loader, side, extent, sharers in sides:
        if loader == "codes":
            lines = side * slab * operand.code_bytes / 128
            received, own, sectors = received + lines, own + lines, sectors + 4 * lines
            thread_load += (400 + 0.65 * slab) / config.producers
            continue
        width = min(128, slab * size) if operand.along_k else math.gcd(128, side * size)
        lines = (min(side, extent) if operand.along_k else side) * slab * size / width
        received, own = received + lines, own + lines / sharers
        edge_lines += (operand.along_k and extent > side) * (-extent % side) * slab * size / width / sharers
        straddles += lines / sharers * max(0, width - operand.alignment) / 128
        sectors += lines / sharers * (width + 16 * (operand.alignment < 32)) / 32
        if loader == "realign":  # a producer waits for memory once for each round of 16-byte chunks
            spanned = slab * (side * size if operand.along_k else round_up(side * size, 128))
            thread_load += 1150 * ceil_div(spanned, 16 * 128 * in_flight) / config.producers + 0.01 * spanned
        elif loader == "cp_async" and operand.access < 16:
            narrow_copies += side * slab * size / operand.access / 32 / (1 + 0.3 * (config.producers - 1))
        elif loader == "registers":
            register_loads += side * slab * max(1, size / 2) / (1 + 0.7 * (config.producers - 1))
        elif loader != "tma":
            thread_load += side * slab * size / 48 / (1 + 0.7 * (config.producers - 1))

    out, strips, steps = problem.outputs[0], rows / 64, slab * size / 32
    consumers, products = rows // config.block[0], 2 if problem.is_paired else 1
    # A patch that is reduced takes as long as two that are stored.
    patch = patch_width(config, problem) if problem.sink.stores else min(64, cols & -cols) / 2
    stalls = 1 + 0.5 / consumers**2 if promotes(atom) else 1
    step = 16 + cols / 4
    if config.loaders[0] == "codes":  # expanding them takes the place of reading A
        each_instruction, each_column = (6.4, 0.46) if config.atom == "warp_mma" else (10.1, 0.115)
        step = each_instruction * operands[0].expanding + each_column * cols
    is_wide, is_pingpong = atom in WIDE_ATOMS, config.schedule == "pingpong"
    wide_reads = is_wide * min(4 * consumers, rows / 16) * slab / 8 * (max(64, config.block[0]) / 16 + cols / 4)
    patches = strips / consumers * ceil_div(cols // products, math.ceil(patch))
    readers = (problem.a.footprint(problem.batch), across), (problem.b.footprint(problem.batch), down)
    unshared = sum(size * (1 - 1 / max(1, count)) for size, count in readers if size > target.cache_bytes / 4)
    bytes_a_cycle = target.bandwidth / target.clock_hz
    # What does not fit in L2 is read again by each wave that needs it.
    wave_bytes = 2 * math.sqrt(target.compute_units * rows * cols) * depth * size
    return Demands(
        waves=waves,
        active=clusters * cluster / waves,
        slabs=depth / slab,
        stages=config.stages,
        cluster=cluster,
        split=slices > 1,
        edge_lines=edge_lines / math.sqrt(waves),
        pingpong=is_pingpong,
        consumers=consumers,
        multiply=rows * cols * slab / cast(float, atom.rate) * stalls,
        shared_read=0 if is_wide else strips * steps * step,
        wide=is_wide,
        wide_reads=wide_reads * size / 8,
        widens=wide_reads * size / 4 * (not problem.needs_f64),
        alone=consumers == 1,
        splits_floats=atom is SPLIT_TF32,
        narrow_copies=narrow_copies,
        register_loads=register_loads,
        relay_bytes=relays * rows * cols * sum_bytes(atom, problem),
        relayed_share=relays * (1 + waves % 1) / waves,
        small_columns=patches * patch * (config.store != "direct" and (patch < 32 or out.dtype.size != 2)),
        turned=not out.access,
        unshared_cycles=unshared / bytes_a_cycle,
        own_lines=own,
        own_straddles=straddles,
        own_sectors=sectors,
        received_lines=received,
        thread_load=thread_load,
        patches=patches * (1 + staged_outputs(problem)) / 2,
        elements=min(rows, m) * cols / products,
        work=problem.epilogue_work + _store_work(config, problem),
        stored_bytes=min(rows, m) * min(cols, n) * problem.element_bytes / products,
        ragged=out.line_alignment < 32,
        read_cycles=problem.read_bytes / bytes_a_cycle,
        reread_cycles=(problem.read_bytes > target.cache_bytes) * (waves - 1) * wave_bytes / bytes_a_cycle,
        write_cycles=problem.count * m * n * problem.element_bytes * slices / products / bytes_a_cycle,
    )


def cycles(need: Demands, c: Coefficients = Coefficients()) -> float:  # noqa: B008
    def slowest(sharpness: float, *times: float) -> float:
        """A smooth maximum: the time of several things that overlap, though never perfectly."""
        return sum(time**sharpness for time in times) ** (1 / sharpness)  # type: ignore[no-any-return]

    narrow = need.multiply * (c.multiply + (c.split_multiply - c.multiply) * need.splits_floats)
    wide = c.wide_multiply * need.multiply + c.wide_read * need.wide_reads + c.wide_widen * need.widens
    multiply = narrow + (wide * (1 + c.wide_alone * need.alone) - narrow) * need.wide
    matrix_units = slowest(8, multiply, c.shared_read * need.shared_read)
    tma = c.own_line * need.own_lines + c.own_straddle * need.own_straddles + need.thread_load
    tma += c.narrow_copy * need.narrow_copies + c.register_load * need.register_loads
    tma += c.edge_line * need.edge_lines
    l2 = need.active * (
        c.l2_line * need.own_lines + c.l2_straddle * need.own_straddles + c.l2_sector * need.own_sectors
    )
    sustained = 1 - 1 / (1 + need.waves * need.slabs * need.multiply / _POWER_CYCLES)
    lines = c.received_line * need.received_lines, c.drift * sustained**2 * need.own_lines
    latency = c.latency + c.copy_latency * (need.narrow_copies > 0)
    slab = slowest(c.sharpness, matrix_units, tma, l2, *lines, c.slab, latency / need.stages)
    traffic = (c.interference + c.relay_drift * need.relayed_share) * l2 + c.power * sustained * need.own_lines
    main = need.slabs * (slab + traffic + c.cluster_stall * (need.cluster - 1))

    issue = (
        need.elements
        * need.work
        * c.element
        * (1 / need.consumers + c.shared_issue)
        * (1 + c.contention * need.pingpong)
    )
    store = need.stored_bytes * (c.store + c.ragged_store * need.ragged + c.turned_store * need.turned)
    epilogue = c.tile + slowest(2, need.patches * c.patch + need.small_columns * c.small_patch + issue, store)
    exposed = slowest(c.sharpness, main, (main + epilogue) / 2) - main
    busy = need.waves * main + epilogue + (need.waves - 1) * (need.pingpong * exposed + (1 - need.pingpong) * epilogue)
    busy += c.relay * (need.relay_bytes > 0) + c.relay_byte * need.relay_bytes

    write = need.write_cycles * (c.write + c.lone_writer / need.consumers)
    memory = c.read * need.read_cycles + c.reread * need.reread_cycles + c.unshared * need.unshared_cycles + write
    start = (
        c.launch + (c.cluster_launch + c.cluster_split * need.split) * (need.cluster > 1) + c.fill * need.received_lines
    )
    return start - c.split_overlap * need.split + slowest(c.overlap, busy, memory)


def with_walks(plain: float, config: Choice, problem: Problem, target: Target) -> float:
    """The cycles for a sink whose walks are costly, so that it takes as few as keep the multiprocessors busy."""
    if not problem.sink.row_cycles:
        return plain
    turns = 2 if config.schedule == "pingpong" else 1
    walkers, bands = turns * target.compute_units, ceil_div(problem.m, config.tile[0])
    walks = bands * max(1, walkers // bands)
    waves, rows = ceil_div(walks, walkers), min(problem.m, config.tile[0])
    # Consumers that take turns also wait for each other's selection, as do the blocks of a cluster. That
    # of a few rows is so short that it ends under the other's multiply.
    waits = turns * turns * config.cluster[0] if rows > 8 else 1 / turns
    return plain * waves * walkers / walks + waves * rows * waits * problem.sink.row_cycles
