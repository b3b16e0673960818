"""The kernel tests, as stages that run on any device and mainloop.

for subject in subjects(device):
    for stage in STAGES.values():
        stage(subject)  # raises Failure
"""

from collections.abc import Callable

from . import convolution, epilogues, grouped, known_cases, nearest, products
from .accuracy import Failure
from .subject import Subject, subjects

STAGES: dict[str, Callable[[Subject], None]] = {
    "gemm": products.layouts,
    "edges": products.edges,
    "strides": products.random_strides,
    "floats": products.floats,
    "integers": products.integers,
    "fp8": products.fp8,
    "mixed_types": products.mixed_types,
    "split_k": products.split_k,
    "candidates": products.candidates,
    "sizes": known_cases.sizes,
    "layout": known_cases.layout,
    "precision": known_cases.precision,
    "epilogue": epilogues.known_cases,
    "activations": epilogues.activations,
    "expressions": epilogues.random_expressions,
    "stacked": grouped.stacked,
    "listed": grouped.listed,
    "scatter": grouped.scatter,
    "accumulation": grouped.accumulation,
    "nearest": nearest.known_cases,
    "nearest_shapes": nearest.shapes,
    "metrics": nearest.metrics,
    "convolution": convolution.implicit,
    "stencil": convolution.stencil,
}

__all__ = ["STAGES", "Failure", "Subject", "subjects"]
