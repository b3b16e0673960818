"""The subjects that a device offers, and the stages that they go through in order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from anygemm import Device, Error
from anygemm_builder.mainloops.universal_matrix import software_mainloops

from . import (
    atoms,
    convolution,
    epilogues,
    filters,
    grouped,
    known_cases,
    nearest,
    pairs,
    platform,
    products,
    quantized,
    reductions,
    repeatability,
)
from .accuracy import Failure
from .outcome import Outcome
from .subject import Skipped, Subject

STAGES: dict[str, Sequence[Callable[..., None]]] = {
    "launch": [platform.launch],
    "barrier": [platform.barrier],
    "copies": [platform.copies],
    "atom": [atoms.one_tile],
    "gemm": [products.layouts],
    "edges": [
        products.edges,
        products.random_strides,
        products.split_k,
        products.candidates,
        products.gram,
        known_cases.sizes,
        known_cases.offsets_past_32_bits,
        known_cases.layout,
    ],
    "types": [atoms.partial_tiles, known_cases.long_fp8_sum, known_cases.precision],
    "repeatable": [
        repeatability.packed,
        repeatability.equal_orders,
        repeatability.stream_k,
        repeatability.batch_invariance,
    ],
    "epilogue": [epilogues.known_cases, epilogues.activations, epilogues.random_expressions],
    "grouped": [
        grouped.scatter,
        grouped.random_scatters,
        grouped.stacked,
        grouped.listed,
        grouped.split_k,
        grouped.accumulation,
        grouped.crowded,
    ],
    "quantized": [
        quantized.zeros_and_edges,
        quantized.formats,
        quantized.candidates,
        quantized.positions,
        quantized.both,
        quantized.stacks,
        quantized.conversions,
    ],
    "nearest": [nearest.known_cases, nearest.shapes, nearest.metrics, nearest.several],
    "convolution": [convolution.implicit, convolution.stencil, filters.borders, filters.stencil_borders],
    "reductions": [
        reductions.rows,
        reductions.columns,
        reductions.special_values,
        reductions.split_and_empty,
        reductions.groups,
        reductions.convolutions,
        reductions.stencils,
    ],
    "pairs": [pairs.layouts, pairs.with_reductions, pairs.quantized, pairs.groups],
}
"""Each stage relies only on those before it."""


def _refusal(subject: Subject) -> str | None:
    """Says why none of the subject's atoms can run on its device, or gives None if one can."""
    reasons = []
    for trial in atoms.trials(subject):
        try:
            trial.config(subject)
            return None
        except Skipped as reason:
            reasons.append(str(reason))
    return reasons[0] if reasons else None


def offered(device: Device, in_software: bool = False) -> dict[Subject, str | None]:
    """Makes a subject of each mainloop that the back end lists. With each goes the reason, if it cannot run here.

    With `in_software`, the subjects are the software forms of other devices' matrix instructions instead.
    """
    found: dict[Subject, str | None] = {}
    for mainloop in software_mainloops(device.target) if in_software else device.plugin.mainloops(device.target):
        names = tuple(mainloop.atom_names)
        is_one_of_several = mainloop.name == "universal" or any(each.mainloop.name == mainloop.name for each in found)
        subject = Subject(device, mainloop, names[0] if is_one_of_several else None, names)
        refusal = _refusal(subject)
        # `stencil` is tested once, with the first subject that can run.
        all_before_were_refused = all(found.values())
        if all_before_were_refused and not (refusal or in_software):
            subject = replace(subject, atoms=(*names, *atoms.STENCIL_ATOMS))
        found[subject] = refusal
    return found


def subjects(device: Device, in_software: bool = False) -> list[Subject]:
    return [subject for subject, refusal in offered(device, in_software).items() if not refusal]


def checks(subject: Subject, stage: str) -> Iterator[tuple[str, Callable[[], None], bool]]:
    """Yields each check's name, a function that runs it, and whether a quick run includes it."""
    for position, check in enumerate(STAGES[stage]):
        if check in (atoms.one_tile, atoms.partial_tiles):
            yield from ((str(x), partial(check, subject, x), x.is_essential) for x in atoms.trials(subject))
        else:
            yield check.__name__, partial(check, subject), position == 0


def run(subjects: Sequence[Subject], stages: Iterable[str] = STAGES, quick: bool = False) -> Iterator[Outcome]:
    """Takes every subject through one stage after another, and stops at the first failure."""
    for stage in stages:
        for subject in subjects:
            outcome = Outcome(str(subject), stage)
            for name, check, is_essential in checks(subject, stage):
                try:
                    if quick and not is_essential:
                        raise Skipped("left out by --quick")
                    check()
                    outcome.passed.append(name)
                except Skipped as reason:
                    outcome.skipped[name] = str(reason)
                except (Failure, Error) as error:
                    outcome.diagnose(subject, name, error)
                    yield outcome
                    return
            yield outcome
