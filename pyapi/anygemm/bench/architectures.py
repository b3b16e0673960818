"""Workloads made from the sizes of published networks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from anygemm_builder.model.dtypes import DType

from .convolution import Layer
from .products import Product


class Transformer(NamedTuple):
    width: int
    attention: int
    """The columns of the query, key and value projections together."""
    hidden: int

    @property
    def weights(self) -> list[tuple[int, int]]:
        """The outputs and inputs of each linear layer in a block."""
        width = self.width
        return [(self.attention, width), (width, width), (self.hidden, width), (width, self.hidden)]


TRANSFORMERS = {
    "GPT-2 XL": Transformer(1600, 4800, 6400),
    "BERT-large": Transformer(1024, 3072, 4096),
    "Llama 3 8B": Transformer(4096, 6144, 14336),
    "Qwen2.5 1.5B": Transformer(1536, 2048, 8960),
    "Phi-3 mini": Transformer(3072, 9216, 8192),
}


def linear_layers(dtype: DType, rows: tuple[int, int], seed: int) -> Iterator[Product]:
    """Each layer's forward product and its two gradients, for a random number of tokens in the range `rows`."""
    generator = np.random.default_rng(seed)
    for model in TRANSFORMERS.values():
        for outputs, inputs in model.weights:
            tokens = round(np.exp(generator.uniform(*np.log(rows))))
            yield Product(tokens, outputs, inputs, dtype, "nt")
            yield Product(tokens, inputs, outputs, dtype, "nn")
            yield Product(outputs, inputs, tokens, dtype, "tn")


def resnet50(images: int, dtype: DType) -> Iterator[Layer]:
    """Its distinct convolutions, with the stride in each stage's first 3x3 layer."""
    yield Layer(images, 224, 3, 64, 7, dtype, stride=2)
    side, channels = 56, 64
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        yield Layer(images, side, channels, width, 1, dtype)
        if stride > 1:
            yield Layer(images, side, width, width, 3, dtype, stride)
            yield Layer(images, side, channels, 4 * width, 1, dtype, stride)
        side, channels = side // stride, 4 * width
        yield Layer(images, side, width, width, 3, dtype)
        yield Layer(images, side, width, channels, 1, dtype)
        yield Layer(images, side, channels, width, 1, dtype)


def mobilenet_v2(images: int, dtype: DType) -> Iterator[Layer]:
    """Its convolutions. Some are the same as earlier ones."""
    yield Layer(images, 224, 3, 32, 3, dtype, stride=2)
    side, channels = 112, 32
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for expansion, filters, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = expansion * channels
            if expansion > 1:
                yield Layer(images, side, channels, hidden, 1, dtype)
            yield Layer(images, side, hidden, hidden, 3, dtype, stride, groups=hidden)
            side, channels = side // stride, filters
            yield Layer(images, side, hidden, filters, 1, dtype)
    yield Layer(images, side, channels, 1280, 1, dtype)


def grouped_layers(images: int, dtype: DType) -> Iterator[Layer]:
    """The 3x3 layers of ResNeXt-50 32x4d, and the 7x7 depthwise ones of ConvNeXt-T."""
    for stage, side in enumerate((56, 28, 14, 7)):
        yield Layer(images, side, 128 << stage, 128 << stage, 3, dtype, groups=32)
        yield Layer(images, side, 96 << stage, 96 << stage, 7, dtype, groups=96 << stage)
