"""Checks of `convolve2d`'s borders and colour images, against a padded copy."""

from dataclasses import replace
from typing import Any

import numpy as np

from anygemm import Config, convolve2d
from anygemm_builder.model.dtypes import F32, U8, DType

from .accuracy import Array, wide
from .convolution import correlate
from .guarded import DENSE, ROWS, Layout
from .subject import Skipped, Subject, sample

_NUMPY_MODES: dict[str, Any] = {"wrap": "wrap", "symm": "symmetric", "nearest": "edge", "mirror": "reflect"}


def convolved(image: Array, kernel: Array, mode: str, boundary: str = "fill", fillvalue: complex = 0) -> Array:
    """The reference for one plane, in double precision."""
    margins = [{"full": (n - 1, n - 1), "same": (n // 2, (n - 1) // 2), "valid": (0, 0)}[mode] for n in kernel.shape]
    if boundary == "fill":
        padded = np.pad(wide(image), margins, constant_values=fillvalue)
    else:
        padded = np.pad(wide(image), margins, _NUMPY_MODES[boundary])
    flipped = kernel[None, ::-1, ::-1, None]
    return correlate(padded[None, :, :, None], flipped, (1, 1), [(0, 0), (0, 0)], (1, 1))[0, :, :, 0]


def _check(
    subject: Subject, shape: tuple[int, int], types: tuple[DType, DType], layout: Layout, config: Config
) -> None:
    """Runs each boundary on a colour image."""
    generator = np.random.default_rng(13)
    image, kernel = (
        sample(generator, (*shape, 3), types[0], exact=True),
        sample(generator, (4, 7), types[1], exact=True),
    )
    operands = subject.put(image, types[0], layout), subject.put(kernel, types[1])
    for boundary in ("fill", *_NUMPY_MODES) if types[1] is F32 else _NUMPY_MODES:
        expected = np.stack([convolved(image[..., each], kernel, "full", boundary, -0.5) for each in range(3)], -1)
        out = subject.room(expected.shape, F32, layout)
        keywords = {"boundary": boundary, "fillvalue": -0.5, "channel_axis": -1, "config": config}
        subject.expect(f"{boundary} around {image.shape}", expected, *operands, out, convolve2d, **keywords)


def borders(subject: Subject) -> None:
    """Filters as a matrix product. The image is narrower than the filter, so it repeats more than once."""
    config = subject.config()
    if config.block is None:  # as for any other convolution
        config = replace(config, tile=(min(config.tile[0], 128), *config.tile[1:]))
    _check(subject, (29, 2), (subject.dtype, subject.dtype), DENSE, config)


def stencil_borders(subject: Subject) -> None:
    """Filters directly. Dense pixels are taken as one wide plane, and padded ones a channel at a time."""
    if "planes" not in subject.atoms:
        raise Skipped("it runs with a device's first mainloop, unless --atom leaves it out")
    _check(subject, (70, 190), (U8, F32), DENSE, Config(atom="planes"))
    _check(subject, (2, 3), (F32, F32), ROWS, Config(atom="planes"))
