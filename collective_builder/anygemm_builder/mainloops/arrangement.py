"""From an instruction's lane layouts to the reads and the sums of one block; see `universal/matrix_atom.hpp`.

A product does not care which of the block's rows and columns an instruction takes, nor in what order it goes through
K, as long as A, B and the sums agree. So all three are renumbered, bit by bit, to give each lane long runs.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from anygemm_builder.model.dtypes import F64, DType
from anygemm_builder.problem.fields import instance

from .atoms import Atom, LaneLayout, Step, doubling

_CHUNK_BYTES = 16

Renumbering = dict[int, int]
"""For each step as the instructions count it, the step in the tile."""


class Reads(NamedTuple):
    """How a lane reads its share of one operand from the stage."""

    word: str
    word_bytes: int
    woven: bool
    """Whether the stage holds the words of each two rows in turn."""
    run: int
    """The words in one load."""
    lanes: list[Step]
    loads: list[Step]
    order: list[int]
    """From the number of a word as the instructions take them, to its number as they are loaded."""
    repeats: list[int]
    """From the number of an instruction in the block, to its first row."""

    @property
    def registers(self) -> int:
        return max(1, self.word_bytes // 4) << len(self.order)


class Sums(NamedTuple):
    """Where a lane's sums are in the block. It numbers them by instruction, across and then down."""

    lanes: list[Step]
    rows: list[int]
    row_order: list[int]
    col_order: list[int]
    """From the number of one of the lane's rows, and of a column in it, to the number of that sum."""
    run: int
    pitch: int
    """The lane has runs of so many adjacent columns, which start so far apart."""


class Arrangement(NamedTuple):
    steps: int
    """How many instructions along K one read serves."""
    depth: int
    """The values of K that those instructions cover."""
    a: Reads
    b: Reads
    sums: Sums

    def declaration(self) -> str:
        lines = [f"static constexpr int kSteps = {self.steps}, kDepth = {self.depth};"]
        for name, reads in (("A", self.a), ("B", self.b)):
            types = {"Word": reads.word, "Lanes": places(reads.lanes), "Loads": places(reads.loads)}
            types |= {"Order": _steps(reads.order), "Repeats": _steps(reads.repeats)}
            lines += _struct(name, f"kRun = {reads.run}", types)
        sums = self.sums
        types = {"Lanes": places(sums.lanes), "Rows": _steps(sums.rows)}
        types |= {"RowOrder": _steps(sums.row_order), "ColOrder": _steps(sums.col_order)}
        lines += _struct("Sums", f"kRun = {sums.run}, kPitch = {sums.pitch}", types)
        usings = ["using universal::Places;", "using universal::Steps;"]
        return "\n".join([*usings, "struct Arrangement {", *(f"  {line}" for line in lines), "};"])


def _struct(name: str, constants: str, types: dict[str, str]) -> list[str]:
    usings = (f"  using {alias} = {cpp};" for alias, cpp in types.items())
    return [f"struct {name} {{", f"  static constexpr int {constants};", *usings, "};"]


def _steps(steps: Iterable[int]) -> str:
    return instance("Steps", *steps)


def places(steps: Sequence[Step]) -> str:
    """The C++ type that takes a number to the sum of the steps of its bits."""
    return instance("Places", _steps(row for row, _ in steps), _steps(col for _, col in steps))


def _rows_of(steps: Iterable[Step]) -> list[int]:
    return [row for row, _ in steps if row]


def _cols_of(steps: Iterable[Step]) -> list[int]:
    return [col for _, col in steps if col]


def _renumbered(first: Iterable[int], extent: int) -> Renumbering:
    """Gives the lowest bits to these steps, and the next ones to the other steps below `extent`."""
    order = dict.fromkeys([*first, *doubling(1, extent)])
    return {0: 0} | {step: 1 << bit for bit, step in enumerate(order)}


@lru_cache(maxsize=1024)
def arranged(atom: Atom, staged: DType, block: tuple[int, int]) -> Arrangement:
    (m, n, k), a, b, sums = atom.shape, atom.layouts["a"], atom.layouts["b"], atom.layouts["sums"]

    # Along K, a lane's own elements come first, and then those of as many more instructions as fill a chunk.
    own_a, own_b = _cols_of(a.element_steps), _cols_of(b.element_steps)
    steps = max(1, _CHUNK_BYTES // (staged.size << max(len(own_a), len(own_b))))
    later = doubling(k, steps * k)
    along_k = _renumbered([*sorted(set(own_a) & set(own_b)), *later], steps * k)

    # Neighbouring lanes read neighbouring rows of A, after any that are a lane's own.
    down, across = doubling(m, block[0]), doubling(n, block[1])
    rows = _renumbered([*_rows_of(a.element_steps), *_rows_of(a.lane_steps)], block[0])

    # A lane's columns of up to four instructions are put side by side, so that it writes them with one store.
    own_cols = _cols_of(sums.element_steps)
    in_a_run = own_cols + (across[: min(2, 3 - len(own_cols))] if len(across) >= 2 else [])
    cols = _renumbered(in_a_run, block[1])

    held = [*sums.element_steps, *((0, step) for step in across), *((step, 0) for step in down)]
    numbers = {(rows[row], cols[col]): 1 << bit for bit, (row, col) in enumerate(held)}
    lane_rows, lane_cols = sorted(_rows_of(numbers)), sorted(_cols_of(numbers))
    run = 2 ** len(in_a_run)
    return Arrangement(
        steps,
        steps * k,
        _reads(a, staged, rows, along_k, later, down),
        _reads(b, staged, cols, along_k, later, across),
        Sums(
            lanes=[(rows[row], cols[col]) for row, col in sums.lane_steps],
            rows=lane_rows,
            row_order=[numbers[row, 0] for row in lane_rows],
            col_order=[numbers[0, col] for col in lane_cols],
            run=run,
            pitch=run * sums.lanes_in_a_row,
        ),
    )


def _reads(
    layout: LaneLayout, staged: DType, rows: Renumbering, along_k: Renumbering, later: list[int], repeats: list[int]
) -> Reads:
    elements = [(rows[row], along_k[k]) for row, k in (*layout.element_steps, *((0, step) for step in later))]

    # A word is up to 32 bits of elements that are neighbours both in the lane and in the stage.
    packing = 1
    while packing * staged.size < 4 and elements[0] == (0, packing):
        packing, elements = 2 * packing, elements[1:]
    word_bytes, lanes = packing * staged.size, [(rows[row], along_k[k]) for row, k in layout.lane_steps]

    # Weaving moves the next row to where the next word was, and the second half of a chunk to the next row.
    woven = word_bytes >= 4 and elements[:1] == [(1, 0)] and _rows_of(elements) == [1]
    if woven:
        cycle = [(1, 0), *((0, step) for step in doubling(packing, _CHUNK_BYTES // staged.size))]
        moved = dict(pairwise([*cycle, (1, 0)]))
        elements, lanes = ([moved.get(each, each) for each in steps] for steps in (elements, lanes))

    in_a_load: list[Step] = []
    for step in doubling(packing, _CHUNK_BYTES // staged.size):
        if (0, step) not in elements:
            break
        in_a_load.append((0, step))
    loads = [each for each in elements if each not in in_a_load]
    return Reads(
        word="f64" if staged is F64 else f"u{8 * word_bytes}",
        word_bytes=word_bytes,
        woven=woven,
        run=2 ** len(in_a_load),
        lanes=lanes,
        loads=loads,
        order=[1 << (in_a_load + loads).index(each) for each in elements],
        repeats=[rows[step] for step in repeats],
    )
