"""A list of quantised matrices as `b`. They may differ in size, but one kernel must be able to expand them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from anygemm_builder.model.errors import ArgumentTypeError, ShapeError
from anygemm_builder.model.quantized import Encoding, Storage
from anygemm_builder.problem.fields import Field, Slot, instance, words
from anygemm_builder.problem.quantized import Codes

from .tilings import Integers

CODE_ENTRY_BYTES = 80
"""The size of `ListedQuantizedTensor::Entry`."""


@dataclass(frozen=True, kw_only=True)
class ListedCodes(Codes):
    """A quantised matrix for each group, in a table at `argument` and `offset`. Its `storage` is of a typical size."""

    header = "quantized/listed.hpp"

    def field(self, name: str, widest: int = 1) -> Field:
        cpp_type = instance("ListedQuantizedTensor", self.cpp_encoding, self.turned)
        return Field(name, cpp_type, words(0), slots=(Slot(self.argument, self.offset),))


def code_entries(storages: Sequence[Storage], addresses: Integers) -> Integers:
    """A `ListedQuantizedTensor::Entry` for each group."""
    numbers = [(each.padded_rows, each.cols, each.words, each.blocks, *each.sections[:5]) for each in storages]
    return np.column_stack([addresses, np.array(numbers, np.int64)])


def common_encoding(storages: Mapping[str, Storage]) -> Encoding:
    """The encoding with which a kernel reads all of these matrices, which are given by name.

    A matrix that is smaller than its block has lost the block's size, so only the number of blocks must agree.
    """
    leader, model = min(storages.items(), key=lambda named: named[1].encoding.block[1])
    length = model.encoding.block[1]
    common = replace(model.encoding, block=(1, length))  # each stored row has its own factors
    for name, each in storages.items():
        if len(each.shape) != 2:
            raise ShapeError(f"{name} is a quantised stack, but must be a matrix; pass a stack by itself, with offsets")
        has_same_blocks = each.encoding.block[1] == length or each.cols <= length
        if not has_same_blocks or replace(each.encoding, block=common.block) != common:
            raise ArgumentTypeError(
                f"a list's matrices must be quantised alike, but {name} is {each.encoding}, "
                f"and {leader} is {model.encoding}"
            )
        if each.in_panels != model.in_panels:
            raise ArgumentTypeError(
                f"{leader} and {name} were quantised for different devices; move one with anygemm.pack"
            )
    return common
