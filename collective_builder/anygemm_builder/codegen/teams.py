"""Helper passes that reduce along rows. Each is a job for the portable team kernel."""

from collections.abc import Mapping, Sequence

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import ceil_div, power_of_two_up_to
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import Field
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.tiling import Cut, Tiling

from .emitter import KernelParts, emit
from .passes import group_size
from .schedule import Launch


def team_pass(
    purpose: str,
    header: str,
    job: str,
    shape: tuple[int, int],
    accumulator: DType,
    tensors: Mapping[str, Matrix],
    target: Target,
    fields: Sequence[Field] = (),
    whole_groups: bool = False,
) -> Launch:
    """Runs `job` on each of `shape[0]` rows, which are about `shape[1]` long. The first tensor is read the most.

    With `whole_groups` a team has its work-group to itself, so that its job may loop for as long as it likes.
    """
    rows, length = shape
    simd = target.vector_bytes > 0
    if simd:
        widest = target.vector_bytes // accumulator.size
        lanes = max(2, min(widest, power_of_two_up_to(length)))
        team = items = 1
        height = max(1, min(ceil_div(2**16, length + 32), ceil_div(rows, target.compute_units)))
    else:
        most_read = next(iter(tensors.values()))
        lanes = min(8, 16 // most_read.dtype.size)
        items = group_size(32 if whole_groups else 128, target)
        wanted = length // (4 * lanes) if rows > 4 * target.compute_units else length
        team = items if whole_groups else min(items, 32, power_of_two_up_to(wanted))
        height = items // team
    all_fields = [x.field(name, 1 if simd else min(lanes, 16 // x.dtype.size)) for name, x in tensors.items()]
    all_fields += fields
    constants: dict[str, int | DType] = {"Accumulator": accumulator, "kTeam": team, "kLanes": lanes}
    tiling = Tiling((rows, 1, 1), (1,), Cut((height, 1, 1)))
    parts = team_parts(header, f"TeamMainloop<Config, {job}>", constants, all_fields, tiling, items, target)
    return emit(purpose, None, parts)


def team_parts(
    header: str,
    mainloop: str,
    constants: Mapping[str, int | DType],
    fields: Sequence[Field],
    tiling: Tiling,
    items: int,
    target: Target,
) -> KernelParts:
    """A kernel whose work-items form teams. On a GPU, each has a slot of 16 bytes in which to combine values."""
    simd = target.vector_bytes > 0
    return KernelParts(
        headers=[header],
        constants=constants,
        fields=fields,
        mainloop=mainloop,
        tiling=tiling,
        items=items,
        shared_bytes=0 if simd else 16 * items + 16,
        simd=simd,
        max_groups=64 * target.compute_units,
    )
