"""A constant B that is kept in the panels which a CPU's atoms read; see `operands/panels.hpp`."""

from dataclasses import dataclass, replace

from anygemm_builder.model.shapes import ceil_div
from anygemm_builder.model.tensors import MAX_ALIGNMENT

from .fields import Field, composite
from .matrix import Matrix
from .operands import Operand
from .problem import Copy
from .workspace import Workspace


@dataclass(frozen=True)
class Panels(Operand):
    """An operand that is stored in panels of `width` rows. The last panel is padded with rows of zeros.

    A panel holds its rows' values at one k, then at the next. The strides of `matrix` are those within a panel.
    """

    header = "operands/panels.hpp"

    @property
    def width(self) -> int:
        return self.matrix.col_stride

    @property
    def irregularity(self) -> str:
        return "it is stored in panels"

    def operand_field(self, name: str, along_k: bool, widest: int) -> Field:
        return composite(name, "PanelOperand", [self.matrix.transposed().field(name)], self.width)


def in_panels(source: Matrix, width: int, batch: tuple[int, ...], room: Workspace) -> tuple[Panels, list[Copy]]:
    """Room for the panels of a matrix, and the copies that fill it."""
    count, depth, size = ceil_div(source.rows, width), source.cols, source.dtype.size
    everything = replace(source, rows=count * depth, cols=width)
    stored = room.matrix(everything, source.dtype, batch, row_major=True, pitch=width)

    def copy(first: int, panels: int, rows: int) -> Copy:
        """The copy that fills so many panels from `first` on, each with `rows` rows. Panels are a batch axis of it."""
        skipped = first * width * source.row_stride * size
        given = replace(
            source,
            rows=rows,
            batch_strides=(*source.batch_strides, width * source.row_stride),
            offset=source.offset + skipped,
            alignment=size if skipped % MAX_ALIGNMENT else source.alignment,
        )
        strides, offset = (*stored.batch_strides, depth * width), stored.offset + first * depth * width * size
        written = replace(stored, rows=depth, batch_strides=strides, offset=offset)
        return Copy("pack B in panels", given, written.transposed(), (*batch, panels))

    whole, rest = divmod(source.rows, width)
    operand = Panels(replace(stored, rows=source.rows, cols=depth, row_stride=1, col_stride=width))
    return operand, [copy(0, whole, width), copy(whole, 1, rest)]
